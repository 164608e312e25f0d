"""`jax.export` of the XLA route, into a process that never imports jdnn."""

import jax
import numpy as np

import jdnn
from tests.examples import BATCHED, BOXES, EXAMPLES, MAP
from tests.support import assert_close, cpu_only, run_python

LOAD = """
import pathlib, sys, jax, numpy as np
for path in pathlib.Path(sys.argv[1]).glob("*.exported"):
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    np.save(path.with_suffix(".npy"), exported.call(*np.load(path.with_suffix(".npz")).values()))
assert "jdnn" not in sys.modules
"""


@cpu_only
def test_round_trip_with_symbolic_batch_and_box_counts(tmp_path):
    batch, boxes = jax.export.symbolic_shape("batch, boxes")
    leading = {MAP: batch, BATCHED: batch, BOXES: boxes}
    for name, example in EXAMPLES.items():
        likes = [
            jax.ShapeDtypeStruct((leading.get(kind, len(a)), *a.shape[1:]), a.dtype)
            for a, kind in zip(example.arrays, example.kinds, strict=True)
        ]
        exported = jax.export.export(jax.jit(example.on("xla")), platforms=["cpu", "cuda", "tpu"])(
            *likes
        )
        (tmp_path / f"{name}.exported").write_bytes(
            exported.serialize(vjp_order=int(name in ("deform_conv", "resample")))
        )
        np.savez(tmp_path / f"{name}.npz", *example.arrays)
    run_python(LOAD, tmp_path)
    for name, example in EXAMPLES.items():
        assert_close(np.load(tmp_path / f"{name}.npy"), example.reference(*example.arrays))


def test_blocked_arrays_take_a_symbolic_batch():
    def function(x):
        return jdnn.from_blocked(jdnn.bias_add(jdnn.to_blocked(x, "nCw8c"), np.ones(3)))

    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2, 3"), np.float32)
    assert jax.export.export(jax.jit(function))(like).call(np.ones((5, 2, 3), "f")).sum() == 60
