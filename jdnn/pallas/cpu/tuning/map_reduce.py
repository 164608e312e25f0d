"""Constants of the map-reduce kernel. Figures are from Zen 3, for steps of norms of 8x56x56x96."""

# Elements that a grid point owns. Batch norm: 1.11, 1.20. Layer norm: 1.10, 0.93.
TILE = 8192
# Likewise, if it adds them up along its rows. Batch norm: 1.05, 0.98.
SUMMED_TILE = 1 << 16
# With fewer lanes than this, eight AVX2 vectors, a row's loop and its sum across lanes would show.
SHORT_LANES = 64
# Rows are laid end to end for at most so many lanes, whose operands then stay in L2, and only if
# what is broadcast for it stays so many times smaller than the domain. Without it, group norm in
# groups of three channels takes 10.6 times as long.
WIDEST_LANES, SPARE_SHARE = 8192, 16
