"""Constants of the matrix core."""

# Two multiply-add units with a latency of four cycles need this many independent sums.
SUMS_IN_FLIGHT = 8
# Each row of a microkernel needs a pointer, and x86 has about this many registers to spare.
MOST_ROWS = 10
# Steps in one turn of the microkernel's loop.
UNROLL = 4
# The same with a transposed left side, whose steps also work out an address.
TRANSPOSED_UNROLL = 2
# Filters that take more than this share of L2 come from beyond it, and are prefetched.
CACHED_FILTERS = 0.25
# From this many pixels, XLA's transposing the filters once costs less than each grid point's.
MANY_PIXELS = 16384
# A filters' gradient aims for this many grid points, whatever the number of threads.
SPLIT_K_PARTS = 32
