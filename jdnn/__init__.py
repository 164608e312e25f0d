"""Fast, differentiable vision operators for JAX."""

from jdnn.ops.deform_conv import deform_conv
from jdnn.ops.roi_align import roi_align
from jdnn.ops.roi_pool import roi_pool

__all__ = ["deform_conv", "roi_align", "roi_pool"]
