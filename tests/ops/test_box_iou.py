from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jdnn
from jdnn.geometry.division import divide
from jdnn.geometry.overlap import pairwise_overlap
from tests import reference
from tests.reference import crowd, rotated_crowd
from tests.shards import make_mesh
from tests.support import assert_close, assert_matches_reference, cpu_only

A, B = crowd(12, extent=10), crowd(19, extent=10)


def test_values_and_gradients():
    assert_matches_reference(jdnn.box_iou, reference.box_iou, [A, B], (0, 1))


def test_float64_and_second_derivatives(x64):
    assert jdnn.box_iou(A, B).dtype == np.float32
    a, b = A.astype(np.float64), B.astype(np.float64)
    assert_close(jdnn.box_iou(a, B), reference.box_iou(a, b), np.float64)
    gradient = jax.jit(jax.grad(lambda a: jdnn.box_iou(a, b).sum()))
    curvature = jax.jvp(gradient, (a,), (a,))[1]
    assert_close(curvature, (gradient(a + 1e-7 * a) - gradient(a - 1e-7 * a)) / 2e-7, np.float32)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int16])
def test_narrow_types_give_float32(dtype):
    a, b = (100 * A).astype(dtype), (100 * B).astype(dtype)  # Their areas overflow 16 bits.
    iou = jdnn.box_iou(a, b)
    chex.assert_type(iou, np.float32)
    assert_close(iou, reference.box_iou(a, b))


def test_empty_and_inverted_boxes_overlap_nothing():
    empty = np.float32([[0, 0, 0, 0], [2, 2, 2, 5], [5, 1, 1, 5], [1, 5, 5, 1], [5, 5, 1, 1]])
    others = np.vstack([empty, A])
    assert not jdnn.box_iou(empty, others).any()
    gradients = jax.grad(lambda *boxes: jdnn.box_iou(*boxes).sum(), (0, 1))(empty, others)
    chex.assert_tree_all_finite(gradients)


def test_a_nan_corner_spoils_only_its_own_pairs():
    a, b = A.copy(), B.copy()
    a[range(4), range(4)], b[5, 2] = np.nan, np.nan
    assert_close(jdnn.box_iou(a, b), reference.box_iou(a, b))


def test_boxes_whose_area_overflows():
    huge = np.float32([[-1e30, -1e30, 1e30, 1e30], [-np.inf, -np.inf, np.inf, np.inf]])
    assert not jdnn.box_iou(huge, A).any()
    assert np.isnan(jdnn.box_iou(huge, huge)).all()


def test_no_boxes():
    assert jdnn.box_iou([], B).shape == (0, len(B))
    assert jdnn.box_iou(A, B[:0]).shape == (len(A), 0)


def test_the_quotient_of_other_platforms_has_the_same_bits():
    parts = jax.jit(pairwise_overlap)(*[crowd(300, extent=10, whole=True)] * 2)
    assert_array_equal(jax.jit(divide)(*parts), np.divide(*map(np.asarray, parts)))


def test_vmap():
    stack = np.stack([A, A + 1])
    got = jax.vmap(jdnn.box_iou, (0, None))(stack, B)
    assert_close(got, np.stack([reference.box_iou(a, B) for a in stack]))


@cpu_only
@pytest.mark.parametrize("mode", ["automatic", "explicit"])
def test_the_result_is_sharded_as_the_first_boxes_are(mode):
    rows = NamedSharding(make_mesh(mode), P("data"))
    iou = jdnn.box_iou(jax.device_put(A, rows), B)
    assert iou.sharding.is_equivalent_to(rows, 2)
    assert_close(iou, reference.box_iou(A, B))


@pytest.mark.parametrize("fmt", ["xywh", "cxcywh"])
def test_other_formats(fmt):
    iou, expected = (partial(module.box_iou, fmt=fmt) for module in (jdnn, reference))
    assert_matches_reference(iou, expected, [A, B], (0, 1))
    assert_array_equal(jdnn.box_iou(A, B, fmt=fmt.upper()), iou(A, B))


def test_volumes():
    a, b = (np.c_[boxes[:, :2], boxes[::-1, 0], boxes[:, 2:], boxes[::-1, 2]] for boxes in (A, B))
    a[0] = 9, 9, 0, 0, 0, 9  # Inverted along two axes.
    assert_matches_reference(jdnn.box_iou, reference.box_iou, [a, b], (0, 1))
    assert jdnn.box_iou([[0, 0, 0, 2, 2, 2]], [[1, 1, 1, 2, 2, 2]]) == 1 / 8
    assert jdnn.box_iou([], b).shape == jdnn.box_iou(b, []).T.shape == (0, len(b))


@pytest.mark.parametrize(("fmt", "draw"), [("xyxy", crowd), ("cxcywhr", rotated_crowd)])
def test_batch_axes_broadcast(fmt, draw):
    a, b = draw(8, extent=9).reshape(2, 1, 4, -1), draw(15, extent=9).reshape(3, 5, -1)
    stacks = (np.broadcast_to(boxes, (2, 3, *boxes.shape[-2:])) for boxes in (a, b))
    assert_close(jdnn.box_iou(a, b, fmt=fmt), reference.box_iou(*stacks, fmt=fmt))


@pytest.mark.parametrize(
    ("a", "b", "fmt", "message"),
    [
        ((4,), (2, 4), "xyxy", r"a has shape \(4,\)"),
        ((2, 3), (2, 4), "xyxy", "N, 4.*N, 6"),
        ((2, 4), (2, 5), "xyxy", 'b has shape.*rotated boxes need fmt="cxcywhr"'),
        ((2, 4), (2, 6), "xyxy", "b has shape.*columns of a"),
        ((2, 1, 4), (3, 1, 4), "xyxy", "b has shape.*broadcast"),
        ((2, 6), (2, 6), "xywh", "N, 4]: x1, y1, w, h(?!;)"),
        ((2, 4), (2, 4), "cxcywhr", "N, 5]: cx, cy, w, h, degrees"),
        ((2, 5), (2, 5), "xywhr", "fmt is 'xywhr', but must be one of"),
    ],
)
def test_errors(a, b, fmt, message):
    with pytest.raises(ValueError, match=message):
        jdnn.box_iou(np.ones(a), np.ones(b), fmt=fmt)
