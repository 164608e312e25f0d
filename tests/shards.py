"""Runs a function on a mesh, and checks its results and its compiled program."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import assert_close, moving

MODES = "automatic", "explicit", "shard_map"
modes = pytest.mark.parametrize("mode", MODES)


def make_mesh(mode, shape=(4,), names=("data",)):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def with_gradients(function, wrt):
    def run(*arrays):
        if not wrt:
            return [function(*arrays)]
        y, pull_back = jax.vjp(moving(function, arrays, wrt), *(arrays[k] for k in wrt))
        return [y, *pull_back(jnp.sin(y))]

    return jax.jit(run)


@functools.lru_cache(maxsize=1)
def unsharded(function, wrt):
    """The modes of a test run one after another, and share this program."""
    return with_gradients(function, wrt)


def check_sharded(function, arrays, specs, wrt, mode, mesh=None, out=None, padding=0):
    """`padding` counts the lanes that blocking adds to replicated arrays."""
    mesh, out = mesh or make_mesh(mode), out or P("data")
    expected = unsharded(function, wrt)(*arrays)
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=tuple(specs), out_specs=out)
    placed = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]
    with jax.set_mesh(mesh if mode == "explicit" else None):
        compiled = with_gradients(function, wrt).lower(*placed).compile()
        results = compiled(*placed)
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want)
    assert results[0].sharding.is_equivalent_to(NamedSharding(mesh, out), results[0].ndim)
    text = compiled.as_text()
    assert "jdnn_" in text
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    # Nor may an all-reduce stand in for a gather: it sums only what is replicated.
    replicated = sum(arrays[k].size for k in wrt if specs[k] == P()) + padding
    summed = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(r"= (.*) all-reduce\(", text)))
    assert sum(np.prod([int(n) for n in s.split(",") if n]) for s in summed) <= replicated
