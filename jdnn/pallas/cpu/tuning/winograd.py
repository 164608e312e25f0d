"""Constants of Winograd's convolution. Costs are in multiply-adds of a GEMM.

Unless a note names another layer, it is of ResNet 8x28x28x128 on two cores of Zen 5.
"""

# The most channels in a channel tile. Products leave the registers once for so many inputs, and
# the transformed filters of one point stay in L1. Forward: 1.01, 1.07.
CHANNEL_TILE = 64
# Pixels across a strip, whose rows stay in L1 while they are transformed. Forward: 1.18, 1.01.
STRIP_PIXELS = 32
# Pixels whose peaks are found together, so that they share the shuffles. Forward: 1.00, 1.00.
PEAKS_TOGETHER = 4
# Most lists of direct sums are short, so their register block has only so many vectors.
# Zen 3, with the log-normal maps of `benchmarks.sparse`: 1.12, the same code.
DIRECT_SUMS = 10

# The cost of one number of a transformed tile. Forward: 1.00, 1.09.
TILE_COST = 40
# The same where vectors are narrower than AVX-512's, so that products are slower beside the caches.
# At 40, Zen 3 takes the direct schedule for 4x112x112x16, which takes 1.43 times as long.
NARROW_TILE_COST = 16
# The cost of one number of the transformed filters. Forward: 1.09, 1.00.
FILTER_COST = 16
# The modelled gain over float32 sums at which Winograd ties with the bfloat16 dot product.
GAIN_OF_PAIRS = 1.3
# So many tiles repay a grid point's transform of the filters. Forward: 1.08, 0.98.
MOST_TILES = 100
# The most that a grid point's transformed tiles take, unless one strip needs more. They lie in L3.
# Zen 3, 8x28x28x1024 to 256: 1.17, 0.89.
TILE_BYTES = 8 << 20

# To give more threads a grid point, a plan may multiply the modelled work by this much. The model
# is cautious: SimpleBaseline 16x16x12x256 has 1.43 by it in 32 grid points, and took 1.13.
MOST_WORK = 1.5
# A split plan's cost for each number that passes from one kernel to the next. It is the time that
# the model left unexplained: 30 here, 18 in 8x14x14x256, and 21 in 8x56x56x128 at stride 2.
MEMORY_COST = 20
# Starting its two more kernels, which keeps tiny layers in one. On two Zen 3 cores a tiny kernel
# takes 1.8 µs, or a twentieth of this. The rest allows for waking many threads, and is untimed.
LAUNCH_COST = 2_000_000
# The most that it may pass. glibc maps a block of over 32 MB afresh for each call, and with 39 MB
# SimpleBaseline 16x16x12x256 took 2.5 times as long as in one kernel.
SPLIT_BYTES = 28 << 20

# The filters' gradient keeps sums for at most so many points, in all column phases, so that they
# stay in L2. Step: 1.13, 0.99.
GRADIENT_POINTS = 36
# It transforms so many tiles before it multiplies them. Step: 1.02, 0.99.
BATCH_TILES = 24
# The cost of clearing one such sum, transforming it back and adding it to the other partial sums.
# Zen 3, step of 4x14x14x256: the same code, 1.02.
SUM_COST = 80
# So many tiles repay that. The step took 0.97 with twice as many, but had half the grid points.
TILES_PER_PART = 96
# So many grid points may share a channel tile of inputs. Each repeats the reads and the guard.
MOST_SHARES = 2
