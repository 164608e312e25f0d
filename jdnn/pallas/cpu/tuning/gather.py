"""The numbers of `grid_sample` and `deform_attention`, measured on Zen 5."""

# The most channels in a block for which lanes go along the points. Against lanes along the
# channels, 1x256x256x4 then takes 0.93, and 1x256x256x8 would take 1.37.
FEW_CHANNELS = 4
# Samples in a tile, whose taps stay in L1. EG3D 2x128x128x64: 1.04, 1.06.
TILE_SAMPLES = 128
# The most in a tile of several planes: the lines of a plane that two tiles share have left the
# cache by the time of the second. BasicVSR 1x180x320x64, step: 1.09, same code.
PLANES_TILE_SAMPLES = 4096
# Such tiles are shortened until there are so many, or one for each thread. Likewise: 1.04, 1.09.
FEWEST_TILES = 16
# A warp prefetches so many rows of x ahead, as its points stray. FlowNet2 1x436x1024x3: 1.03, 1.03.
LINES_AHEAD = 4

# From so many channels a scatter adds in place, and saves its scratch. The step of 2x256x256x32
# takes 0.98 with scratch, and that of 2x256x256x16 takes 0.93 without: either serves near here.
# So does a sparse one: on Zen 3, RAFT's step takes 1.18 with scratch.
MANY_CHANNELS = 32
# Blocks in a scatter's tile, each a stream of its own. BasicVSR, step: 0.97, 1.05.
MOST_BLOCKS = 8
# A head's samples are prefetched so many vectors ahead. Deformable DETR encoder, step: 1.02, 1.05.
VECTORS_AHEAD = 2
# Scratch of more than so many L2 caches is cut into bands that fit one. FlowNet2, step: same code,
# 1.01; with no bands at all, 1.51.
WHOLE_CACHES = 4
# Bands that are cut for threads give at least so many grid points, since samples may crowd into
# one. VoxelMorph 1x96x96x96x1, step: 0.98, 1.04.
FEWEST_POINTS = 4
# The lowest band, in spans of a sample's taps: one on an edge is visited twice. VoxelMorph's step
# for 32 threads takes 0.84 of the processor time at twice this, but has only 16 grid points.
FEWEST_REACHES = 3
