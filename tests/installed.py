"""Run by install.sh, in an environment that holds only jdnn and what it needs."""

import importlib.resources
import shutil
from functools import partial

import jax
import numpy as np

import jdnn

assert "site-packages" in jdnn.__file__
assert importlib.resources.files("jdnn").joinpath("py.typed").is_file()
assert not any(map(shutil.which, ("cc", "gcc", "clang", "ld")))

rng = np.random.default_rng(0)


def data(*shape):
    return rng.random(shape, np.float32)


x, rois, bits = (
    data(1, 6, 6, 11),
    np.float32([[0, 0.2, 0.1, 4, 5]]),
    np.uint8(255 * data(1, 6, 6, 2)),
)
for call in [
    partial(jdnn.deform_conv, x, data(1, 4, 4, 18), data(3, 3, 11, 5)),
    partial(jdnn.roi_align, x, rois, 2),
    partial(jdnn.multiscale_roi_align, [x, x[:, ::2, ::2]], rois, 2, spatial_scales=(1, 0.5)),
    partial(jdnn.nms, data(9, 4).cumsum(1), data(9), 0.3, max_output=4),
    partial(jdnn.box_iou, 1 + data(2, 5), 1 + data(3, 5), fmt="cxcywhr"),
    partial(jdnn.correlation, x, x, 1),
    partial(jdnn.paste_masks, data(1, 4, 4), rois[:, 1:], 8),
    partial(jdnn.resize_image, bits, 4),
    partial(jdnn.roi_pool, x, rois, 2),
    partial(jdnn.conv, x, data(3, 2, 11, 5)),
    partial(jdnn.conv_transpose, x, data(3, 3, 5, 11), stride=2),
    partial(jdnn.max_pool, x, 2),
    partial(jdnn.avg_pool, x, 2),
    partial(jdnn.resample, x, 9),
    partial(jdnn.grid_sample, x, data(1, 3, 3, 2)),
    partial(
        jdnn.deform_attention,
        data(1, 4, 2, 3),
        [(2, 2)],
        data(1, 3, 2, 1, 2, 2),
        data(1, 3, 2, 1, 2),
    ),
    partial(jdnn.binarize, x, 0.5),
    partial(jdnn.binary_conv, bits, bits.reshape(3, 3, 2, 4), channels=11),
]:
    assert "@jdnn_" in jax.jit(call).lower().as_text(), call.func
    np.testing.assert_allclose(call(), call(implementation="xla"), rtol=1e-5)
