"""Constants of the movers of tiles. Figures are from Zen 5."""

# How far ahead of a stream its cache lines are fetched. DeepLab's resample: 1.02, 1.01.
AHEAD_BYTES = 2048
# Pixels that a change of layout moves at once. Channels-first DCNv2 1x100x152x128: 1.01, 1.01.
COPIED_RUN = 256
