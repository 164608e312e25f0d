"""Constants of the deformable convolution."""

# Points to a tile: enough to repay fetching a panel of filters, and few enough to stay in L2.
TILE = 96
# Columns to a stage: enough to repay loading and storing the sums.
DEPTH = 320
# A gradient halves that depth until it can have so many grid points, but not below the least.
GRID_POINTS, LEAST_DEPTH = 32, 64
# Cycles to sample a vector of channels, and to copy a vector of filters to a panel.
CYCLES_TO_MOVE = 5
# Blocks of x are read where they lie if a load then takes this many channels, or a whole piece.
SHORTEST_LOAD = 8
# Rows of x to a band. Points near its edge are multiplied twice.
THINNEST_BAND = 4
