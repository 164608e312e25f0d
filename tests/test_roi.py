from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.guarded import GuardedCpu
from tests.support import (
    HOST,
    all_routes,
    assert_close,
    assert_matches_reference,
    both_routes,
    cpu_only,
    normal,
    random_boxes,
    step,
)

RAMP = (10 * np.arange(6)[:, None] + np.arange(6)).astype(np.float32)[None, ..., None]
MODES = {
    "align": partial(jdnn.roi_align, sampling_ratio=2),
    "adaptive": partial(jdnn.roi_align, aligned=True),
    "align max": partial(jdnn.roi_align, reduce="max"),
    "max": jdnn.roi_pool,
    "bilinear": partial(jdnn.roi_pool, method="bilinear"),
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES.keys())


def boxes(*rows):
    return np.float32(rows)


@all_routes
@every_mode
def test_image_indices_and_hostile_boxes(mode, route):
    x = np.stack([np.full((6, 6, 3), value, np.float32) for value in (1, 2)])
    x[:, 5, 5] = np.nan  # No good box reaches it.
    good, nan, inf = [0.1, 0.1, 0.6, 0.6], np.nan, np.inf
    rois = boxes(
        *([index, *good] for index in (1, 0, 1, 2, -1, nan, 1e30, -0.5)),
        [2, nan, nan, inf, 1e30],
        [0, 0, nan, 1, 1],
        [0, inf, inf, inf, inf],
        [1, 1e30, 1e30, 3e38, 3e38],
        [0, -inf, -inf, -1e30, -1e30],
    )
    y, pull_back = jax.vjp(lambda *arrays: mode(*arrays, 2, implementation=route), x, rois)
    expected = np.float32([2, 1, 2, 0, 0, 0, 0, 0, 0, nan, 0, 0, 0])[:, None, None, None]
    assert_close(y, np.broadcast_to(expected, y.shape))
    of_x, of_rois = pull_back(jnp.ones_like(y))
    assert_close(of_x.sum((1, 2, 3)), [12, 24])
    assert not np.asarray(of_rois)[3:].any()


@both_routes
@every_mode
def test_a_huge_box_among_good_ones(mode, route):
    """If its samples were all visited, this would never end."""
    x, good = normal(1, 9, 8, 2), random_boxes(3, 1, 2, 2, margin=0)
    huge = boxes([0, -1e30, -1e30, 1e30, 1e30], [0, 0, 0, 1e9, 1e9], [0, -np.inf, 0, np.inf, 3])
    run = partial(mode, x, output_size=3, implementation=route)
    y = run(np.r_[huge, good])
    assert np.isfinite(y).all()
    np.testing.assert_array_equal(y[3:], run(np.r_[good, good])[3:])


@cpu_only
@every_mode
def test_the_gradient_of_overlapping_boxes_has_the_same_bits_each_time(mode):
    x, rois = normal(1, 12, 12, 35), random_boxes(300, 1, 12, 12, margin=0)
    gradient = jax.jit(jax.grad(lambda x: jnp.sin(mode(x, rois / 4, 3)).sum()))
    assert len({np.asarray(gradient(x)).tobytes() for _ in range(20)}) == 1


@all_routes
def test_align_known_values(route):
    align = partial(jdnn.roi_align, aligned=True, implementation=route)
    assert align(RAMP, boxes([0, 1, 1, 3, 3]), 4)[0, 0, :, 0].tolist() == [8.25, 8.75, 9.25, 9.75]
    corner, whole = np.zeros((1, 4, 4, 1), np.float32), boxes([0, 0, 0, 4, 4])
    corner[0, 0, 0] = 16
    assert align(corner, whole, 1).item() == 1
    assert align(corner, whole, 1, sampling_ratio=1).item() == 0
    assert align(np.ones_like(corner), boxes([0, 0.5, 0.5, 2.5, 2.5]), 1, reduce="max").item() == 1


@all_routes
def test_align_counts_samples_exactly(route):
    """21 / 7 is 3, not a shade more; and a sample exactly at -1 or at the size is inside."""
    x = normal(1, 50, 50, 1)
    rois = boxes(*([0, 0, 0, n, n] for n in (21, 42, 49)), [0, -3, -3, 4, 4], [0, 46, 46, 53, 53])
    rois = np.r_[rois, boxes([0, 3, 3, 3, 9], [0, 9, 9, 2, 2], [0, 9, 2, 2, 9])]
    y = jdnn.roi_align(x, rois, 7, aligned=True, implementation=route)
    assert_close(y, reference.roi_align(x, rois, 7, aligned=True))
    assert not np.asarray(y)[5:].any()


@all_routes
def test_adaptive_sampling_has_no_cap(route):
    x, rois = normal(1, 70, 90, 2), boxes([0, -20.3, -7.1, 130.2, 95.4], [0, 3.2, 4.1, 5.3, 8.4])
    call = partial(jdnn.roi_align, output_size=(1, 2), implementation=route)
    assert_matches_reference(call, partial(reference.roi_align, output_size=(1, 2)), [x, rois], [0])


@cpu_only
@pytest.mark.parametrize(("channels", "ratio"), [(1, 1), (3, 0), (4, 2)])
def test_few_channels_on_a_wide_map(channels, ratio):
    """A line is then several blocks, of which a box skips some and a mirrored one runs back."""
    x = normal(2, 9, 75, channels)
    rois = np.r_[random_boxes(6, 2, 9, 75), boxes([1, 73.7, 7.2, 1.4, 0.6], [0, 60, 1, 80, 5])]
    options = {"output_size": (3, 4), "sampling_ratio": ratio, "aligned": True}
    call = partial(jdnn.roi_align, **options)
    assert_matches_reference(call, partial(reference.roi_align, **options), [x, rois], [0])
    machines = None, GuardedCpu(HOST, threads=5)
    chex.assert_trees_all_equal(
        *(step(partial(call, implementation=m), [x, rois], [0]) for m in machines)
    )


@both_routes
def test_a_nan_beside_a_box_stays_out_of_it(route):
    x = np.ones((1, 4, 40, 3), np.float32)
    x[:, :, :9] = x[:, :, 14:] = np.nan
    y = jdnn.roi_align(x, boxes([0, 10, 1, 12, 2]), 2, implementation=route)
    assert_close(y, np.ones((1, 2, 2, 3)))


@all_routes
def test_a_clamped_sample_has_no_slope_even_on_an_infinite_pixel(route):
    x = np.full((1, 1, 3, 1), np.inf, np.float32)
    align = partial(jdnn.roi_align, x, output_size=1, implementation=route)
    gradient = jax.grad(lambda rois: align(rois).sum())(boxes([0, 0, 0, 1, 1]))
    assert gradient[0, 2::2].tolist() == [0, 0]


def test_the_gradient_reaches_the_scale():
    def centre(scale):
        return jdnn.roi_align(RAMP, boxes([0, 2, 2, 6, 6]), 1, spatial_scale=scale).sum()

    assert_close(jax.grad(centre)(0.5), np.float32(44))


@all_routes
def test_bin_edges(route):
    x = np.zeros((1, 60, 1, 1), np.float32)
    x[0, 57] = 9
    pool = partial(jdnn.roi_pool, x, boxes([0, 0, 0, 0, 56]), (7, 1), implementation=route)
    assert pool()[0, -1].item() == 0
    assert pool(bin_edges="float32")[0, -1].item() == 9


@pytest.mark.parametrize("bin_edges", ["exact", "float32"])
def test_bin_edges_for_every_length(bin_edges):
    x = np.stack([np.arange(200), -np.arange(200)], -1).astype(np.float32)[None, :, None]
    rois = boxes(*([0, 0, -2.5, 0, end + 0.5] for end in range(-5, 190)))
    options = {"output_size": (7, 1), "bin_edges": bin_edges}
    np.testing.assert_array_equal(
        jdnn.roi_pool(x, rois, **options), reference.roi_pool(x, rois, **options)
    )


@all_routes
def test_the_first_maximum_takes_the_gradient_and_nan_spreads(route):
    x = np.float32(
        [[[-1, -np.inf, 0], [5, -np.inf, 1]], [[5, -np.inf, np.nan], [5, -np.inf, np.nan]]]
    )[None]
    pool = partial(jdnn.roi_pool, rois=boxes([0, 0, 0, 1, 1]), output_size=1, implementation=route)
    y, cotangent, (gradient,) = step(pool, [x], [0])
    np.testing.assert_array_equal(y.ravel(), [5, -np.inf, np.nan])
    expected = np.zeros((4, 3), np.float32)
    expected[[1, 0, 2], [0, 1, 2]] = cotangent.ravel()
    np.testing.assert_array_equal(gradient.reshape(4, 3), expected)


@pytest.mark.parametrize("method", ["max", "bilinear"])
def test_end_marker(method):
    rois = np.int32([[index, 0, 0, 1, 1] for index in (0, 5, 0, -1, 0)])
    pool = partial(jdnn.roi_pool, np.ones((1, 3, 3, 1), np.uint8), rois, 1, method=method)
    assert pool().ravel().tolist() == [1, 0, 1, 0, 1]
    assert pool(end_marker=True).ravel().tolist() == [1, 0, 1, 0, 0]


@all_routes
def test_bilinear_pins_the_last_sample_and_mirrors(route):
    x = np.arange(8, dtype=np.float32).reshape(1, 1, 8, 1)
    rois = boxes([0, 0, 0, 1, 1], [0, 1, 0, 0, 1])
    y = jdnn.roi_pool(x, rois, (1, 14), method="bilinear", spatial_scale=0.1, implementation=route)
    assert_close(y[:, 0, :, 0], [np.linspace(0, 7, 14), np.linspace(7, 0, 14)])


@pytest.mark.large
def test_a_result_of_more_than_2_to_the_31_elements():
    x, rois = normal(1, 40, 40, 256), random_boxes(172_000, 1, 12, 12, margin=0)
    call = partial(jdnn.roi_align, x, output_size=7, sampling_ratio=2)
    np.testing.assert_array_equal(np.asarray(call(rois))[-1:], call(rois[-1:]))
