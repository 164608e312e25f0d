"""Meshes, shardings and processes beyond a batch cut along one axis."""

import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jdnn
from jdnn.pallas.cpu.device import Cpu
from tests import reference
from tests.examples import EXAMPLES
from tests.shards import check_sharded, make_mesh, modes
from tests.support import HOST, assert_close, cpu_only, normal, random_boxes, run_python

pytestmark = cpu_only


@modes
@pytest.mark.parametrize("operator", [jdnn.roi_align, jdnn.roi_pool])
@pytest.mark.slow
def test_boxes_held_per_image(operator, mode):
    x, rois = normal(4, 7, 9, 5), random_boxes(12, 1, 7, 9).reshape(4, 3, 5)
    per_image = jax.vmap(lambda image, boxes: operator(image[None], boxes, 2))
    expected = getattr(reference, operator.__name__)(x[2:3], rois[2], 2)
    assert_close(per_image(x, rois)[2], expected)
    check_sharded(per_image, [x, rois], [P("data")] * 2, (0,), mode)


@pytest.mark.parametrize("mode", ["automatic", "shard_map"])
def test_queries_sharded_over_a_replicated_value(mode):
    example = EXAMPLES["deform_attention"]
    value, *samples = example.arrays
    arrays, by_query = [value[:3], *(array.swapaxes(0, 1) for array in samples)], P(None, "data")
    check_sharded(example.call, arrays, [P(), by_query, by_query], example.wrt, mode, out=by_query)


@modes
def test_blocked_activations_and_post_ops(mode):
    def decode(x, weight, bias, slope):
        steps = [jdnn.post_ops.prelu(slope)]
        y = jdnn.conv_transpose(jdnn.to_blocked(x, "nChw4c"), weight, stride=2, post_ops=steps)
        return jdnn.sign_ste(jdnn.bias_add(y, bias)).data + y.data

    arrays = [normal(4, 3, 3, 6), normal(6, 5, 2, 2), normal(5), normal(5, seed=1)]
    # The gradients of the slope and the bias are summed as y is stored: 5 channels in 8 lanes.
    check_sharded(decode, arrays, [P("data"), P(), P(), P()], range(4), mode, padding=6)


@pytest.mark.parametrize("axes", ["model", ("model", "data")])
def test_any_axes_of_a_larger_mesh(axes):
    example, mesh = EXAMPLES["conv_transpose"], make_mesh("automatic", (2, 2), ("data", "model"))
    specs = [P(axes), P(), P()]
    check_sharded(example.call, example.arrays, specs, example.wrt, "automatic", mesh, P(axes))


@pytest.mark.parametrize("mode", ["automatic", "explicit"])
def test_other_shardings_still_give_the_right_result(mode):
    example, mesh = EXAMPLES["resample"], make_mesh(mode)
    x = normal(3, 8, 7, 4)
    for spec in (P(None, "data"), P(None, None, None, "data")):
        placed = jax.device_put(x, NamedSharding(mesh, spec))
        assert_close(example.call(placed), example.reference(x))


def test_a_batch_that_xla_cuts_unevenly():
    example, mesh = EXAMPLES["resample"], make_mesh("automatic")
    x = normal(6, 5, 7, 3)
    cut = NamedSharding(mesh, P("data"))
    run = jax.jit(lambda x: example.call(jax.lax.with_sharding_constraint(x, cut)))
    assert_close(run(x), example.reference(x))


@pytest.mark.parametrize("name", ["resample", "grid_sample", "roi_align"])
def test_float64_in_a_block_that_xlas_threads_do_not_see(name):
    example, mesh = EXAMPLES[name], make_mesh("automatic")
    arrays = [np.float64(array) for array in example.arrays]
    with jax.enable_x64():
        sharded = jax.device_put(arrays, NamedSharding(mesh, P("data")))
        lowered = jax.jit(example.call).lower(*sharded)
    compiled = lowered.compile()
    with jax.enable_x64():
        assert_close(compiled(*sharded), example.reference(*arrays), np.float64)


def test_a_shard_is_traced_with_the_settings_of_its_program():
    seen = []

    class Watched(Cpu):
        def compile(self, *launch):
            promotions = jax.numpy_dtype_promotion.value, jax.numpy_rank_promotion.value
            seen.append((jax.enable_x64.value, *promotions, jax.default_matmul_precision.value))
            return super().compile(*launch)

    example = EXAMPLES["resample"]
    x = jax.device_put(example.arrays[0], NamedSharding(make_mesh("automatic"), P("data")))
    with (
        jax.enable_x64(),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("warn"),
        jax.default_matmul_precision("high"),
    ):
        lowered = jax.jit(example.on(Watched(HOST, 2))).lower(x)
    whole, seen[:] = set(seen), []
    lowered.compile()
    assert set(seen) == whole == {(True, "standard", "warn", "high")}


TRAIN = """
import sys, jax, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P
address, processes, rank, path = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
jax.config.update("jax_num_cpu_devices", processes)
if processes > 1:
    jax.distributed.initialize(
        address, processes, rank, coordinator_bind_address=address,
        cluster_detection_method="deactivate"
    )
import jdnn
mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
rng = np.random.default_rng(0)
def place(spec, *shape):
    whole = rng.standard_normal(shape, np.float32)
    return jax.make_array_from_callback(shape, NamedSharding(mesh, spec), lambda at: whole[at])
x, offset = place(P("data"), 8, 6, 6, 5), place(P("data"), 8, 6, 6, 18)
weights = place(P(), 3, 3, 5, 7), place(P(), 2, 2, 3, 7), place(P(), 3)
def loss(weights, x, offset):
    y = jdnn.deform_conv(x, offset, weights[0], padding=1)
    return (jdnn.resample(jdnn.conv_transpose(y, *weights[1:], stride=2), 5) ** 2).mean()
step = jax.jit(jax.grad(loss)).lower(weights, x, offset).compile()
assert "jdnn_" in step.as_text() and "all-gather" not in step.as_text()
np.savez(path, *(g.addressable_data(0) for g in step(weights, x, offset)))
"""


@pytest.mark.slow
def test_two_processes_train_as_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    runs = [(1, 0), (2, 0), (2, 1)]
    paths = [tmp_path / f"{k}.npz" for k in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda run, path: run_python(TRAIN, address, *run, path), runs, paths))
    alone, *together = map(np.load, paths)
    for gradients in together:
        for name in alone:
            assert_close(gradients[name], alone[name])
