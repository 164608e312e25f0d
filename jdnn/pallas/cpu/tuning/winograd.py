"""Constants of Winograd's convolution. Costs are in multiply-adds of a GEMM."""

# The most channels in a channel tile. Products leave the registers once for so many inputs, and
# the transformed filters of one point stay in L1.
CHANNEL_TILE = 64
# Pixels across a strip of tiles, whose rows then stay in L1 while they are transformed.
STRIP_PIXELS = 32
# Vectors in one turn of a transform's loop.
UNROLL = 2
# Pixels whose peaks are found together, so that they share the shuffles.
PEAKS_TOGETHER = 4
# Most lists of direct sums are short, so their register block has only so many vectors.
DIRECT_SUMS = 10

# The cost of one number of a transformed tile, and of one of the transformed filters.
TILE_COST = 40
FILTER_COST = 16
# With fewer inputs or outputs than this, the direct schedule is taken.
FEWEST_CHANNELS = 16
# The modelled gain over float32 sums at which Winograd ties with the bfloat16 dot product.
GAIN_OF_PAIRS = 1.3
# So many tiles repay a grid point's transform of the filters.
MOST_TILES = 100
# The most that a grid point's transformed tiles take, unless one strip needs more. They lie in L3.
TILE_BYTES = 8 << 20
# A split plan's costs: to start two more kernels, and to pass a number from one to the next.
LAUNCH_COST = 2_000_000
MEMORY_COST = 20
# The most that it may pass. glibc maps a block of 32 MB afresh for each call.
SPLIT_BYTES = 28 << 20
# To give every thread a grid point, a plan may multiply the modelled work by this much.
MOST_WORK = 1.5

# The filters' gradient keeps sums for at most so many points, in all column phases. They share L2
# with a batch of so many tiles.
GRADIENT_POINTS = 36
BATCH_TILES = 24
# The cost of clearing one such sum, transforming it back and adding it to the other partial sums.
SUM_COST = 80
# So many tiles repay that.
TILES_PER_PART = 96
# So many grid points may share a channel tile of inputs. Each repeats the reads and the guard.
MOST_SHARES = 2
