import gzip
import json

import jax

import jdnn
from tests.support import cpu_only, normal


@cpu_only
def test_a_kernel_is_named_for_its_operator_pass_and_schedule(tmp_path):
    def loss(x):
        steps = [jdnn.post_ops.eltwise("relu")]  # With these, JAX traces the derivative later.
        return jdnn.conv(x, normal(1, 2, 64), post_ops=steps).sum()

    step, x = jax.jit(jax.value_and_grad(loss)), normal(1, 4, 2)
    step(x)
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        jax.block_until_ready(step(x))
    (trace,) = tmp_path.rglob("perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    names = {event.get("name", "").split(".")[0] for event in events}
    assert "conv-forward-conv_direct" in names
    assert any(name.startswith("conv-grad_x-") for name in names)
