"""The ROI operators under `jax.export`, with every size of the maps symbolic but the channels."""

from functools import partial

import jax
import pytest

import jdnn
from tests import reference
from tests.roi_support import exhaustive, random_volume_boxes
from tests.support import assert_close, assert_gradients_match, normal, random_boxes


def check(function, expected, shapes, draws):
    """The boxes are the last array."""

    def with_gradients(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, pull_back(y)

    likes = jax.export.symbolic_args_specs(draws[0], shapes)
    exported = jax.export.export(jax.jit(with_gradients))(*likes)
    for arrays in draws:
        y, gradients = exported.call(*arrays)
        assert_close(y, expected(*arrays))
        assert_gradients_match(gradients, y, expected, arrays, range(len(arrays)))


@pytest.mark.parametrize(
    "options",
    [
        {"reduce": "max"},
        exhaustive({}),
        exhaustive({"sampling_ratio": 2}),
        exhaustive({"sampling_ratio": 2, "reduce": "max"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_images(options):
    options = options | {"output_size": (2, 3), "aligned": True}
    draws = [
        (normal(n, *size, 2), random_boxes(3 * n, n, *size)) for n, *size in ((1, 5, 19), (2, 9, 4))
    ]
    function = partial(jdnn.roi_align, implementation="xla", **options)
    check(function, partial(reference.roi_align, **options), ("n, h, w, _", "r, _"), draws)


@pytest.mark.exhaustive
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_volumes(reduce):
    options, sizes = {"output_size": 2, "reduce": reduce}, (5, 3, 7)
    draws = [(normal(2, *sizes, 2), random_volume_boxes(4, 2, sizes))]
    function = partial(jdnn.roi_align, implementation="xla", **options)
    check(function, partial(reference.roi_align, **options), ("n, d, h, w, _", "r, _"), draws)


@pytest.mark.exhaustive
def test_pyramids():
    def call(module, fine, coarse, rois, **route):
        options = {"spatial_scales": (1, 0.5), "canonical_size": 4, "canonical_level": 1}
        return module.multiscale_roi_align([fine, coarse], rois, 2, **options, **route)

    draws = [(normal(2, 11, 9, 2), normal(2, 6, 5, 2), random_boxes(8, 2, 11, 9))]
    shapes = "n, h, w, _", "n, a, b, _", "r, _"
    check(partial(call, jdnn, implementation="xla"), partial(call, reference), shapes, draws)
