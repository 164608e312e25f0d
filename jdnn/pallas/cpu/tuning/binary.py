"""Constants of the binary convolution. Figures are from Zen 5, with AVX2 for the tables."""

# With fewer points or outputs, tables are not built. A popcount takes 3.4 times as long as them
# for 8 points of 1,024 channels to 512, and 2.1 times for 4x28x28x256 to 24.
FEWEST_POINTS, FEWEST_OUTPUTS = 8, 24
# Tables of points are used once, and need two transposes. That costs as much as so many outputs.
# For 4x28x28x256 they take 0.96 times as long as tables of filters to 96, and 1.10 to 256.
POINT_TABLES_OVERHEAD = 32
# Points to a tile of popcounts, whose patches stay in L1. QuickNet 4x28x28x256: 1.05, 1.01.
POPCOUNT_TILE = 32
# Points to a tile of lookups, which bounds their scratch. QuickNet: 1.02, 0.99.
LOOKUP_TILE = 512
# Runs of addresses that `binarize` reads side by side. BinaryDenseNet 8x56x56x256: 0.99, 1.10.
STREAMS = 4
