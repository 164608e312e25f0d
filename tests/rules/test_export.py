"""`jax.export` of the XLA route, into a process that never imports jdnn."""

import pickle

import jax
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize

import jdnn
from tests.examples import BATCHED, BOXES, EXAMPLES, MAP, ONE_OF_EACH
from tests.support import assert_close, assert_gradients_match, cpu_only, normal, run_python

LOAD = """
import pathlib, sys, jax, numpy as np
jax.config.update("jax_disable_most_optimizations", True)
for path in pathlib.Path(sys.argv[1]).glob("*.exported"):
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    cotangent, *arrays = np.load(path.with_suffix(".npz")).values()
    if exported.has_vjp():
        y, pull_back = jax.vjp(exported.call, *arrays)
        np.savez(path.with_suffix(".results.npz"), y, *pull_back(cotangent))
    else:
        np.savez(path.with_suffix(".results.npz"), exported.call(*arrays))
assert "jdnn" not in sys.modules
"""


@cpu_only
@pytest.mark.parametrize(
    ("examples", "platforms"),
    [
        pytest.param(ONE_OF_EACH, ["cpu"], marks=pytest.mark.slow, id="cpu"),
        pytest.param(EXAMPLES, ["cpu", "cuda", "tpu"], marks=pytest.mark.exhaustive, id="all"),
    ],
)
def test_values_and_gradients_with_symbolic_batch_and_box_counts(
    examples, platforms, tmp_path, subtests
):
    batch, boxes = jax.export.symbolic_shape("batch, boxes")
    leading, cotangents = {MAP: batch, BATCHED: batch, BOXES: boxes}, {}
    for name, example in examples.items():
        likes = [
            jax.ShapeDtypeStruct((leading.get(kind, len(a)), *a.shape[1:]), a.dtype)
            for a, kind in zip(example.arrays, example.kinds, strict=True)
        ]
        export = jax.export.export(jax.jit(example.on("xla")), platforms=platforms)
        stored = export(*likes).serialize(vjp_order=1 if example.wrt else 0)
        (tmp_path / f"{name}.exported").write_bytes(stored)
        cotangents[name] = normal(*jax.eval_shape(example.call, *example.arrays).shape)
        np.savez(tmp_path / f"{name}.npz", cotangents[name], *example.arrays)
    run_python(LOAD, tmp_path)
    for name, example in examples.items():
        with subtests.test(name):
            y, *gradients = np.load(tmp_path / f"{name}.results.npz").values()
            assert_close(y, example.reference(*example.arrays))
            wanted = [gradients[k] for k in example.wrt]
            assert_gradients_match(
                wanted, cotangents[name], example.reference, example.arrays, example.wrt
            )


@cpu_only
@pytest.mark.parametrize("batch", ["4", "batch"])
def test_a_kernel_is_refused_with_the_switch_to_use(batch):
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 5, 7, 11"), np.float32)
    export = jax.export.export(jax.jit(EXAMPLES["resample"].call))
    with pytest.raises(ValueError, match=r'resample would call a kernel.*implementation\("xla"\)'):
        export(like)
    with jdnn.default_implementation("xla"):
        assert export(like).out_avals[0].shape[1:] == (8, 4, 11)


@cpu_only
def test_a_serialised_executable_names_the_switch_where_it_is_loaded(tmp_path):
    example, path = EXAMPLES["resample"], tmp_path / "executable"
    path.write_bytes(
        pickle.dumps(serialize(jax.jit(example.call).lower(*example.arrays).compile()))
    )
    code = """
import pickle, sys, jax
from jax.experimental.serialize_executable import deserialize_and_load
try:
    deserialize_and_load(*pickle.load(open(sys.argv[1], "rb")))
except jax.errors.JaxRuntimeError as error:
    print(error)
"""
    assert "to_ship_use_implementation_xla" in run_python(code, path)


@pytest.mark.parametrize(
    ("call", "shape", "message"),
    [
        (
            lambda x: jdnn.conv(x, normal(3, 3, 2, 4)),
            "b, h, 8, 2",
            "axis 1 of x .* size h, but conv",
        ),
        (lambda x: jdnn.conv(x, normal(3, 3, 2, 4)), "b, 8, 8, c", "x's c channels"),
        (lambda x: jdnn.conv(normal(1, 8, 8, 2), x), "k, 3, 2, 4", "axis 0 of weight .* size k"),
        (lambda x: jdnn.roi_align(x, normal(2, 5), x.shape[0]), "b, 8, 8, 2", "output_size has"),
    ],
)
def test_other_symbolic_sizes_are_refused_by_name(call, shape, message):
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    with jdnn.default_implementation("xla"), pytest.raises((TypeError, ValueError), match=message):
        jax.export.export(jax.jit(call))(like)
