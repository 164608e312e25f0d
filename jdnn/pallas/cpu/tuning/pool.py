"""Constants of pooling. Figures are from Zen 3."""

# Rows are reduced first where that takes at most this share of the loads.
SEPARABLE_SHARE = 0.8
# A vector holds several pixels if a block has fewer channels than so many registers hold.
PACKED_REGISTERS = 4
# The share of L2 that the columns of one strip may take.
SCRATCH_SHARE = 0.125
# Elements to a grid point, which repay waking a thread.
FEWEST_ELEMENTS = 2**14
# A loop over so many taps, or fewer, is straight-line code.
UNROLLED_TAPS = 3
