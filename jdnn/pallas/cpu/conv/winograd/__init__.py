"""The "winograd" schedule, for 3x3 of stride 1, and 3x3, 4x4 or 6x6 of stride 2.

It needs fewer products, as it multiplies transforms of small tiles. `tiling` cuts the maps into
tiles, `forward` and `gradient` are the two passes, and each has a guard that bounds its errors.
"""

from jdnn.pallas.cpu.conv.winograd.forward import convolve
from jdnn.pallas.cpu.conv.winograd.gradient import correlate, gradient_pays
from jdnn.pallas.cpu.conv.winograd.plan import pays
from jdnn.pallas.cpu.conv.winograd.tiling import fits

__all__ = ["convolve", "correlate", "fits", "gradient_pays", "pays"]
