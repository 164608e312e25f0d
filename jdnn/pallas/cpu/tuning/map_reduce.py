"""Constants of the map-reduce kernel. Figures are from Zen 3."""

# Elements that a grid point owns, unless its sums ask for more.
TILE = 8192
# A last axis shorter than this takes in the axis before it, where that is cheap.
SHORT_LANES = 64
# The most elements that this may give the last axis.
WIDEST_LANES = 8192
# An array that is broadcast for it stays this many times smaller than the domain.
SPARE_SHARE = 16
# Elements of a tile that is added up along its rows.
SUMMED_TILE = 1 << 16
