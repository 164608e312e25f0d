import importlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jdnn
from tests import reference
from tests.ops.instance_support import every_machine, on_both_routes
from tests.reference import crowd
from tests.shards import make_mesh
from tests.support import both_routes, cpu_only, normal

COUNT = 150
BOXES, SCORES = crowd(COUNT), normal(COUNT)


def assert_matches(route, boxes, scores, threshold, **options):
    got = jdnn.nms(boxes, scores, threshold, implementation=route, **options)
    assert_array_equal(got, reference.nms(boxes, scores, threshold, **options), strict=True)
    return np.asarray(got)


def hostile_call(seed):
    """Whole corners, and thresholds that float32 holds, so that float64 decides ties alike."""
    rng = np.random.default_rng(seed)
    boxes = crowd(COUNT, seed, extent=rng.choice([3, 15, 200]), whole=True)
    scores = normal(COUNT, seed=seed).round(rng.choice([0, 1, 7]))
    boxes.flat[rng.integers(boxes.size, size=12)] = rng.choice([np.nan, 0, 1e6, -1e6], 12)
    scores[rng.integers(COUNT, size=12)] = rng.choice([np.nan, np.inf, -np.inf, -0.0, 3e38], 12)
    labels = [[7], [0, 1, 2], [-128, 0, 128, 2**31 - 1], range(1000)][seed % 4]
    options = {"classes": rng.choice(labels, COUNT).astype(np.int32)}
    options["score_threshold"] = rng.choice(
        [-np.inf, -np.inf, 0, 1, np.inf], p=[0.3, 0.3, 0.2, 0.15, 0.05]
    )
    return (boxes, scores, rng.choice([-0.5, 0, 0.125, 0.25, 0.5, 0.75, 1])), options


@every_machine
def test_hostile_draws_against_the_reference(route):
    for seed in range(40):
        arguments, options = hostile_call(seed)
        assert_matches(route, *arguments, max_output=COUNT + 3, **options)


@on_both_routes
def test_the_search_stops_at_max_output(route):
    for seed in range(10):
        arguments, options = hostile_call(seed)
        assert_matches(route, *arguments, max_output=17, **options)


@both_routes
def test_several_tiles_and_long_chains(route):
    count, rng = 2600, np.random.default_rng(0)
    boxes, classes = crowd(count, extent=25), rng.integers(0, 20, count)
    kept = assert_matches(route, boxes, normal(count), 0.25, max_output=1500, classes=classes)
    assert 1024 < (kept >= 0).sum() < 1500
    # Each box overlaps only its neighbours, so its fate depends on all of those before it.
    steps = np.arange(count, dtype=np.float32)
    chain = steps[:, None] * np.float32([1, 0, 1, 0]) + np.float32([0, 0, 2, 1])
    scores = np.where(steps < 600, -steps, np.nan)
    kept = jdnn.nms(chain, scores, 0.25, max_output=1500, classes=0 * classes, implementation=route)
    assert_array_equal(kept, [*range(0, 600, 2), *[-1] * 1200])


@on_both_routes
def test_an_iou_at_the_threshold(route):
    def keeps_both(part, threshold):
        boxes = np.float32([[0, 0, 10, 1], [0, 0, part, 1]])
        return jdnn.nms(boxes, [2.0, 1.0], threshold, max_output=2, implementation=route)[1] == 1

    for part in range(1, 11):
        rounded = np.float32(part / 10)
        assert keeps_both(part, rounded)
        assert not keeps_both(part, np.nextafter(rounded, np.float32(0)))
        assert keeps_both(part, part / 10) == (float(rounded) <= part / 10)


@on_both_routes
def test_infinite_boxes_suppress_nothing(route):
    boxes = np.float32([[-np.inf, 0, np.inf, 1], [-1e30, -1e30, 1e30, 1e30], [0, 0, 1, 1]] * 2)
    kept = jdnn.nms(boxes, np.ones(6), 0.0, max_output=6, implementation=route)
    assert_array_equal(kept, [0, 1, 2, 3, 4, -1])


@on_both_routes
def test_volumes_and_other_formats(route):
    volumes = np.c_[BOXES[:, :2], BOXES[::-1, 0] / 4, BOXES[:, 2:], BOXES[::-1, 2] / 4 + 4]
    for boxes, fmt in ((volumes, "xyxy"), (BOXES, "xywh"), (BOXES, "cxcywh")):
        kept = assert_matches(route, boxes, SCORES, 0.1, max_output=COUNT, fmt=fmt)
        assert 5 < (kept >= 0).sum() < COUNT - 5


@both_routes
def test_nothing_to_keep(route):
    nms = partial(jdnn.nms, iou_threshold=0.5, implementation=route)
    assert_array_equal(nms([], [], max_output=3, classes=[]), np.int32([-1] * 3), strict=True)
    assert_array_equal(nms(BOXES, SCORES, max_output=0), np.int32([]), strict=True)
    batch = jax.vmap(partial(nms, max_output=2))(np.zeros((3, 0, 4)), np.zeros((3, 0)))
    assert_array_equal(batch, np.full((3, 2), -1))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.uint8])
def test_narrow_types(dtype):
    boxes, scores = (BOXES + 2).round().astype(dtype), (9 * abs(SCORES)).astype(dtype)
    assert_matches(
        None, boxes, scores, 0.25, max_output=COUNT, classes=(abs(SCORES[::-1])).astype(dtype)
    )


@on_both_routes
def test_x64(route, x64):
    # Neither the boxes, the scores nor the classes are distinct in 32 bits.
    boxes, scores = BOXES.astype(np.float64) + 1e9, 1 + 1e-12 * SCORES.astype(np.float64)
    assert_matches(route, boxes, scores, 0.3, max_output=COUNT, classes=np.arange(COUNT) % 2 << 40)
    tie = np.float32([[0, 0, 10, 1], [0, 0, 3, 1]])
    kept = jdnn.nms(tie, np.float32([2, 1]), 0.3, max_output=2, implementation=route)
    assert_array_equal(kept, np.int32([0, -1]), strict=True)


@on_both_routes
def test_vmap_of_images_and_of_traced_thresholds(route):
    def call(module, boxes, iou, floor, **options):
        return module.nms(boxes, SCORES, iou, max_output=90, score_threshold=floor, **options)

    stacks = np.stack([BOXES, BOXES[::-1]]), np.float32([0.1, 0.6]), np.float32([0, -1])
    got = jax.jit(jax.vmap(partial(call, jdnn, implementation=route)))(*stacks)
    assert_array_equal(got, list(map(partial(call, reference), *stacks)))


def test_gradients_pass_through_the_chosen_boxes():
    def loss(boxes, scores, threshold):
        return scores[jdnn.nms(boxes, scores, threshold, max_output=17)].sum()

    boxes, scores, threshold = jax.jit(jax.grad(loss, range(3)))(BOXES, SCORES, 0.25)
    assert not boxes.any()
    assert not threshold
    assert set(np.flatnonzero(scores)) == set(reference.nms(BOXES, SCORES, 0.25, max_output=17))


@cpu_only
@pytest.mark.parametrize("mode", ["automatic", "explicit"])
def test_boxes_that_are_spread_over_devices(mode):
    spread = NamedSharding(make_mesh(mode), P("data"))
    assert_matches(None, *jax.device_put([BOXES[:40], SCORES[:40]], spread), 0.25, max_output=17)


@both_routes
def test_memory_is_linear(route):
    count = 100_000
    nms = jax.jit(partial(jdnn.nms, iou_threshold=0.5, max_output=count, implementation=route))
    arrays = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((count, 4), (count,)))
    assert nms.lower(*arrays).compile().memory_analysis().temp_size_in_bytes < 400 * count


@pytest.mark.exhaustive
def test_export_for_any_number_of_boxes():
    (count,) = jax.export.symbolic_shape("count")
    nms = jax.jit(partial(jdnn.nms, iou_threshold=0.25, max_output=50, implementation="xla"))
    arrays = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((count, 4), (count,)))
    exported = jax.export.export(nms, platforms=["cpu", "cuda"])(*arrays)
    expected = reference.nms(BOXES[:30], SCORES[:30], 0.25, max_output=50)
    assert_array_equal(exported.call(BOXES[:30], SCORES[:30]), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"boxes": BOXES[None]}, ValueError, "boxes has shape.*vmap"),
        ({"scores": SCORES[1:]}, ValueError, "scores has shape"),
        ({"classes": [0]}, ValueError, "classes has shape"),
        ({"iou_threshold": np.nan}, ValueError, "iou_threshold.*finite"),
        ({"iou_threshold": [0.5]}, ValueError, "iou_threshold.*scalar"),
        ({"score_threshold": SCORES}, ValueError, "score_threshold.*scalar"),
        ({"max_output": -1}, ValueError, "max_output.*at least 0"),
        ({"max_output": None}, TypeError, "max_output.*integer"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        jdnn.nms(
            **{"boxes": BOXES, "scores": SCORES, "iou_threshold": 0.5, "max_output": 5} | change
        )


@on_both_routes
def test_onnx_conformance(route, subtests):
    """ONNX has a score for each class and box, a limit for each class, and corners in any order."""
    nodes = "onnx.backend.test.case.node"
    importlib.import_module(f"{nodes}.nonmaxsuppression")
    cases = [c for c in importlib.import_module(nodes)._NodeTestCases if "nonmaxsupp" in c.name]
    assert len(cases) >= 9
    for case in cases:
        (boxes, scores, *scalars), (expected,) = case.data_sets[0]
        limit, iou, floor = (scalar.ravel()[0] for scalar in scalars)
        first, second = np.split(boxes, 2, axis=-1)
        if any(attribute.i for attribute in case.model.graph.node[0].attribute):  # Centre and size.
            first, second = first - second / 2, first + second / 2
        boxes = np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)
        nms = partial(jdnn.nms, max_output=limit, score_threshold=floor, implementation=route)
        got = [
            [image, label, index]
            for image, label in np.ndindex(scores.shape[:2])
            for index in nms(boxes[image], scores[image, label], iou).tolist()
            if index >= 0
        ]
        with subtests.test(case.name):
            assert got == expected.tolist()
