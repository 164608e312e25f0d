"""Constants of the direct and overlap-add convolutions, and of how work is shared among threads."""

# Rows of a panel. Sums leave the registers once for so many steps.
DEPTH = 576
# With few pixels the filters' fetching counts, and a grid point's first panel is not prefetched.
FEW_PIXELS = 128
SHALLOW_DEPTH = 128
# With fewer channels than this, neighbouring taps are multiplied in one run, not one at a time.
SHORT_RUN = 32
# The share of L2 that a window may take, and the sums too, so that both stay there beside a panel.
BUFFER_SHARE = 0.25
# The most cache lines of the next window that one block fetches. More would stall it.
MOST_PREFETCHES = 32
# Estimates in cycles: to copy a vector into scratch, and to start a grid point.
COPY_CYCLES = 6
START_CYCLES = 1000
# A way of filling idle lanes is taken if its estimate is under this share of the plain way's.
REQUIRED_GAIN = 0.875

# A grid point's share of the filters' gradient: so many taps times inputs, by so many outputs.
GRADIENT_ROWS = 512
GRADIENT_COLUMNS = 128
# Its sums leave the registers once for so many pixels.
GRADIENT_BOX_PIXELS = 128
# Each partial sum costs a pass over the gradient, which it takes this many pixels to repay.
PIXELS_PER_PART = 1024

# The share of L2 that overlap-add's canvas may take, and of L1 that a row's products may.
CANVAS_SHARE = 0.375
PRODUCTS_SHARE = 0.67
# The fewest pixels in a row of a tile, which fill several blocks of the microkernel.
SHORTEST_ROW = 64
# Tiles are halved until there are so many, whatever the number of threads.
TILES = 64
# Or until this many tiles would multiply a source pixel, on average.
MOST_OVERLAP = 1.15
# Cycles to add a vector of products to the canvas.
ADD_CYCLES = 4

# Smaller grid points keep more threads busy, but may multiply the work by only this much.
MOST_WORK = 1.25
# Threads seldom finish together: the last is late by about this much of a grid point.
STRAGGLING = 0.3
