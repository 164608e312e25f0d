"""`jax.export` of the XLA route, into a process that never imports jdnn."""

import jax
import numpy as np

from tests.examples import BATCHED, BOXES, EXAMPLES, MAP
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
def test_values_and_gradients_with_symbolic_batch_and_box_counts(tmp_path, subtests):
    batch, boxes = jax.export.symbolic_shape("batch, boxes")
    leading, cotangents = {MAP: batch, BATCHED: batch, BOXES: boxes}, {}
    for name, example in EXAMPLES.items():
        likes = [
            jax.ShapeDtypeStruct((leading.get(kind, len(a)), *a.shape[1:]), a.dtype)
            for a, kind in zip(example.arrays, example.kinds, strict=True)
        ]
        export = jax.export.export(jax.jit(example.on("xla")), platforms=["cpu", "cuda", "tpu"])
        stored = export(*likes).serialize(vjp_order=1 if example.wrt else 0)
        (tmp_path / f"{name}.exported").write_bytes(stored)
        cotangents[name] = normal(*jax.eval_shape(example.call, *example.arrays).shape)
        np.savez(tmp_path / f"{name}.npz", cotangents[name], *example.arrays)
    run_python(LOAD, tmp_path)
    for name, example in EXAMPLES.items():
        with subtests.test(name):
            y, *gradients = np.load(tmp_path / f"{name}.results.npz").values()
            assert_close(y, example.reference(*example.arrays))
            wanted = [gradients[k] for k in example.wrt]
            assert_gradients_match(
                wanted, cotangents[name], example.reference, example.arrays, example.wrt
            )
