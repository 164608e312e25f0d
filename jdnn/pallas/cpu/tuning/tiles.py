"""Constants of the movers of tiles."""

# How far ahead of a stream its cache lines are fetched.
AHEAD_BYTES = 2048
# Pixels that a change of layout moves at once, so that each plane is read in a long run.
COPIED_RUN = 256
