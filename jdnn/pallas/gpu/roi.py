"""`forms.ROI_SUM`, `forms.ROI_MAX` and `forms.ROI_PICK`."""

from jdnn.typing import Kernels

SUM_KERNELS: Kernels = {}
MAX_KERNELS: Kernels = {}
PICK_KERNELS: Kernels = {}
