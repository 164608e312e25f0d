"""Constants of the binary convolution."""

# With fewer points or outputs, popcounts are faster than tables.
FEWEST_POINTS, FEWEST_OUTPUTS = 8, 24
# Tables of points are used once, and need two transposes. That costs as much as so many outputs.
POINT_TABLES_OVERHEAD = 32
# Points to a tile of popcounts. Their patches stay in L1 beside one panel of filters.
POPCOUNT_TILE = 32
# Points to a tile of lookups: enough to repay building tables, with counts that stay in L2.
SHORTEST_TILE, LONGEST_TILE = 64, 512
# Runs of addresses that `binarize` reads side by side. One keeps too few reads in flight.
STREAMS = 4
