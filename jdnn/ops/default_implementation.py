"""What `implementation=None` means."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import cast

import jax

from jdnn import checks
from jdnn.typing import Implementation

IMPLEMENTATIONS = (None, "pallas", "xla")
_VARIABLE = "JDNN_IMPLEMENTATION"

# JAX keeps a user context in the keys of its caches, so a change of it traces functions again.
_chosen = jax.make_user_context(_VARIABLE)


@contextlib.contextmanager
def default_implementation(implementation: Implementation) -> Iterator[None]:
    """Sets the route of every call in a `with` block that names none, in this thread.

    A function that was jitted outside the block is traced again inside it. Outside all blocks, the
    environment variable `JDNN_IMPLEMENTATION` does the same; it is read once, by the first call.

    Args:
      implementation: "xla", "pallas", or None for the best route on each platform.

    Example:
      >>> enlarge = jax.jit(lambda x: jdnn.resample(x, scale=2))
      >>> with jdnn.default_implementation("xla"):
      ...     "jdnn_" in enlarge.lower(jnp.ones((1, 4, 4, 3))).as_text()
      False
    """
    checks.choice("implementation", implementation, IMPLEMENTATIONS)
    with _chosen(implementation):
        yield


def chosen_implementation() -> Implementation:
    return _from_environment() if _chosen.value == _VARIABLE else _chosen.value


@functools.cache
def _from_environment() -> Implementation:
    name = os.environ.get(_VARIABLE, "").lower() or None
    checks.choice(_VARIABLE, name, IMPLEMENTATIONS)
    return cast(Implementation, name)
