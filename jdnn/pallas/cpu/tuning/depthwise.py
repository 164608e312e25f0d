"""Constants of the depthwise convolution."""

# A group with more channels fills a GEMM's registers.
NARROW_GROUP = 32
# A channel tile this wide is read in runs long enough for the processor to fetch ahead.
TILE_CHANNELS = 256
# The share of L2 in which source rows are kept.
SCRATCH_SHARE = 0.25
# Pixels to a strip. It leaves a long row several strips for the threads.
LONGEST_STRIP = 256
# A block of pixels is unrolled, so it has at most so many sums and products.
MOST_SUMS, MOST_PRODUCTS = 16, 128
# Pixels to a band, to repay copying its weights.
FEWEST_PIXELS = 128
