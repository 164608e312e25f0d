"""What a region and its arguments must keep, beyond the values that `tests/accelerate` checks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jdnn import accelerate
from jdnn.rewrite.jaxprs import structure
from tests.rounding import assert_close
from tests.support import cpu_only, normal

pytestmark = cpu_only
X, W = normal(2, 8, 24, 24), normal(8, 8, 3, 3, seed=1)


def conv(x):
    return lax.conv(x, W, (1, 1), "SAME")


def test_a_mean_along_an_outer_vmap_stays_unbatched():
    def centred(image):
        y = conv(image[None])
        mean = lax.pmean(y.mean((2, 3), keepdims=True), "batch")
        return y - mean, mean

    found, expected = (
        jax.jit(jax.vmap(f, axis_name="batch", out_axes=(0, None)))(X)
        for f in (accelerate(centred), centred)
    )
    jax.tree.map(lambda a, b: assert_close(a, b, terms=8), found, expected)


def test_a_result_that_does_not_move_has_no_tangent():
    """One of 0 would meet the infinite slope of the root, and give NaN."""

    def slope(x):
        y, zero = accelerate(lambda x, b: (conv(x), 0 * b))(x, jnp.float32(1))
        return y.mean() + jnp.sqrt(zero)

    assert np.isfinite(jax.jvp(slope, (X,), (X,))[1])


def test_an_export_has_no_kernel_and_takes_any_batch():
    like = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *X.shape[1:]), X.dtype)
    exported = jax.export.export(jax.jit(accelerate(conv)))(like)
    assert "jdnn_" not in exported.mlir_module().replace("jdnn_accelerate", "")
    assert_close(exported.call(X), conv(X))


def test_programs_are_the_same_only_if_their_constants_are():
    def traced(scale):
        return structure(jax.make_jaxpr(lambda x: jax.nn.relu(x * scale))(X))

    assert traced(0.0) == traced(0.0) != traced(-0.0)
    assert traced(np.nan) == traced(np.nan)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Counter:
    count: jax.Array


def test_changes_in_place_reach_the_caller_and_shared_nodes_stay_shared():
    def bump(state):
        state["first"].count += 1
        state["second"].count *= 10
        state["log"].append(state["first"].count)
        return state

    counter = Counter(jnp.int32(1))
    state = {"second": counter, "first": counter, "log": []}
    with jax.checking_leaks():
        assert accelerate(bump)(state) is state
    assert list(state) == ["second", "first", "log"]
    assert state["first"] is state["second"] is counter
    assert (counter.count, state["log"]) == (20, [20])


def test_only_a_function_can_be_accelerated():
    with pytest.raises(TypeError, match="fun is a dict"):
        accelerate({})


@pytest.mark.parametrize("mask", [X > 0, X[:1] > 0], ids=["whole", "broadcast"])
def test_a_mask_hides_nan_where_it_does_under_jit(mask):
    def masked(x, mask):
        return jnp.log(conv(x)) * mask.astype(x.dtype)

    found, expected = (jax.jit(f)(X, mask) for f in (accelerate(masked), masked))
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
