"""Signs held 32 to a word, with the unused bits clear. Kernels and XLA forms share these rules."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def used_bits(count: int) -> np.ndarray:
    """The words in which the first `count` bits are set."""
    return np.array([2 ** min(count - k, 32) - 1 for k in range(0, count, 32)], np.uint32)


def padding_sums(filters: Array, count: int) -> Array:
    """[G, K, words, O] to [G, K, O]: what each tap adds when it reads +1 in every channel."""
    ones = lax.population_count(filters).astype(jnp.int32)
    return 2 * ones.sum(2, dtype=jnp.int32) - count
