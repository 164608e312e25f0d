"""A few of the random programs that `make stress` runs by the thousand, and their judge."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jdnn
from tests.accelerate.fuzz import check_program
from tests.accelerate.judge import assert_means_the_same
from tests.support import cpu_only, normal

pytestmark = cpu_only


@pytest.mark.parametrize(
    "seeds", [range(10, 17), pytest.param(range(28, 40), marks=pytest.mark.slow)], ids=str
)
def test_random_programs(seeds):
    reached = [check_program(seed)["reached jdnn's kernels"] for seed in seeds]
    assert sum(reached) > len(seeds) / 2


def gradients(x, weight):
    def loss(x, weight):
        y = jax.nn.relu(lax.conv(x, weight, (1, 1), "SAME"))
        return (y * jnp.flip(x)).sum()

    return jax.grad(loss, (0, 1))(x, weight)


@pytest.mark.parametrize("error", [1e-3, np.nan])
def test_the_judge_finds_one_wrong_element(error):
    args = normal(1, 4, 12, 12), normal(4, 4, 3, 3)
    dx, dw = jax.jit(gradients)(*args)
    assert not assert_means_the_same((dx, dw), gradients, *args)
    with pytest.raises(AssertionError, match=r"1 of 576 in result\[0\]"):
        assert_means_the_same((dx.at[0, 1, 2, 3].add(error), dw), gradients, *args)


def test_the_judge_lets_rounding_tip_a_tie_but_not_break_one_in_the_data():
    def chosen(x):
        return jax.grad(
            lambda x: lax.reduce_window(x, -np.inf, lax.max, (2,), (2,), "VALID").sum()
        )(x)

    def doubled(x):
        return chosen(2 * x)

    second = np.float32([0, 1])
    assert_means_the_same(second, doubled, np.float32([1 + 2e-7, 1]))
    with pytest.raises(AssertionError, match="2 of 2"):
        assert_means_the_same(second, doubled, np.float32([1, 1]))


def test_a_max_pools_gradient_takes_laxs_pixel_beside_nan():
    """On an array of this size and type, XLA's `min` does not tell that there is one."""
    x = jnp.asarray(normal(4, 8, 8, 14, 32, dtype=np.float16)).at[3, 3, 6, 0, 27].set(np.nan)

    def gradient(x):
        window = (1, 2, 2, 2, 1), (1,) * 5, "VALID"
        return jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, *window).sum())(x)

    np.testing.assert_array_equal(jax.jit(jdnn.accelerate(gradient))(x), jax.jit(gradient)(x))


def test_a_tie_in_a_max_pool_goes_to_the_same_pixel_in_any_layout():
    """The convolution has its spatial axes exchanged, and the pool's gradient must not follow."""
    x, weight = np.round(normal(2, 8, 24, 24)), normal(8, 8, 3, 3)

    def loss(x):
        y = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 1, 1), "SAME")
        y = lax.conv_general_dilated(
            y, weight, (1, 1), "SAME", None, None, ("NCWH", "OIHW", "NCWH")
        )
        return (y * y).sum()

    assert_means_the_same(jax.jit(jdnn.accelerate(jax.grad(loss)))(x), jax.grad(loss), x)
