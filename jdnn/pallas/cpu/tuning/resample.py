"""The numbers of `resample` and `resize_image`, measured on Zen 5."""

# Grid points to a thread. Cityscapes 1x128x256x19, 8x: 2.23, 1.23.
POINTS_PER_THREAD = 8
# The longest segment of a line. Long runs stream best from memory. Cityscapes: 1.18, 2.00.
SEGMENT_BYTES = 1 << 16
# The part of L2 that a rolling window may fill. Zen 3, 1x64x4096x3, cubic 4x: 0.84, 1.01.
WINDOW_CACHE = 1 / 4
# A thread fills this much of the result before it moves on, so that each fresh page has one writer.
# 1x256x256x128, nearest 2x: 1.11, 1.08.
BAND_BYTES = 1 << 20
# Work that neighbouring tiles both do is about one part in so many at most. Cityscapes: 1.35, 1.01.
SHARED_PART = 8
# Taps in one step of a filter with lanes along the pixels. SR3 8x64x64x3, bicubic: 1.05, same code.
UNROLLED_TAPS = 4

# Estimated cycles, by which a schedule is chosen. These figures are from Zen 3, for the shrinking
# of 2x720x1280 to 224x224. To start a pixel or one of its taps. Three channels: same code, 0.94.
PIXEL_CYCLES = 2.0
# To start a vector along the pixels, and to load one from L1. The choice is the same at both.
VECTOR_CYCLES, LOAD_CYCLES = 3.0, 0.5
# To permute each register of a window. One channel: 1.28, same code.
PERMUTE_CYCLES = 1.5
# To gather each lane with a load of its own. One channel: same code, 1.23.
LANE_CYCLES = 1.5

# The part of L1 for the sums of `resample_long`. 8x400000x1 to 600001: 1.16, 0.94.
LONG_TILE_CACHE = 1 / 3
# Rows that share the work of finding its taps. Likewise: 0.97, same code.
LONG_ROWS = 8
# The elements of a line that it takes at once. 1x70000x8x64 to 100001x8: 0.89, 0.84.
LONG_DEPTH = 256

# The most channels for fixed point. Without it 375x500x8 takes 2.64. With 16 channels, runs
# disagree on the winner.
UINT8_CHANNELS = 8
# Lines that are filtered at once, to share loads of the tables. DeiT 600x800, cubic: 1.22, 0.97.
UINT8_LINES_AT_ONCE = 4
# Each is prefetched so far ahead. Likewise: 0.99, 1.02.
UINT8_AHEAD_BYTES = 256
# A band reads about so many lines side by side. 375x500 to 600x800: 1.00, 0.92.
UINT8_BAND_LINES = 16

# The tallest band of `resize_image`. Neighbours may both filter the rows between them.
# 1500x2000x3 to 600x800: 0.91, 1.04.
IMAGE_BAND_ROWS = 64
# So a small image's bands are few for each thread. 600x800x3 to 224x224: same code, 1.04.
IMAGE_POINTS_PER_THREAD = 2
