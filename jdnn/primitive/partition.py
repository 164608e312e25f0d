"""Runs a call on each device's shard when XLA shards a program automatically.

XLA cannot see into a kernel, and would gather its operands whole. A kernel is also compiled for
one shape, which is known only once XLA has chosen the shardings. `custom_partitioning` solves
both, given a form's subscripts.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jdnn.primitive.settings import Settings
from jdnn.typing import Shape

# For each axis of an array, the letter along which it can be cut, if any.
Letters = Sequence[str | None]
# An array's subscripts and shape.
Subscripted = tuple[str, Shape]


def with_devices(ctx: mlir.LoweringRuleContext, platform: str) -> mlir.LoweringRuleContext | None:
    """A context in which `custom_partitioning` lowers, or None if this program is not sharded.

    JAX hands devices only to its own primitives. Shardings refer to devices by position, so any
    list of the right length serves.
    """
    module = ctx.module_context
    axes = module.axis_context
    if not isinstance(axes, mlir.ShardingContext) or axes.num_devices == 1:
        return None
    try:
        devices = tuple(jax.devices(platform)[: axes.num_devices])
    except RuntimeError:  # Lowering ahead of time, for a platform that is not here.
        return None
    if len(devices) < axes.num_devices or module.lowering_parameters.for_export:
        return None
    axes = mlir.ShardingContext(axes.num_devices, devices)
    return ctx.replace(module_context=module.replace(axis_context=axes))


def partitioned(
    ctx: Any,
    compute: Callable[..., list[Array]],
    operands: Sequence[Subscripted],
    results: Sequence[Subscripted],
    key: str,
) -> Callable[..., list[Array]]:
    """`compute(shapes, *operands)` gives results of any shard's shapes. `key` names it."""
    devices, count = ctx.module_context.axis_context.device_assignment, len(operands)
    arrays, shapes = [*operands, *results], [shape for _, shape in results]
    sizes: dict[str, set[int]] = {}
    for subscripts, shape in arrays:
        for letter, size in zip(subscripts, shape, strict=False):
            sizes.setdefault(letter, set()).add(size)
    cuttable = [letter for letter, seen in sizes.items() if letter != "." and len(seen) == 1]
    letters = [
        [letter if letter in cuttable else None for letter in subscripts.ljust(len(shape), ".")]
        for subscripts, shape in arrays
    ]
    # A result that lacks a letter is a sum along it, and each shard holds a part of that sum.
    summed = [[letter for letter in cuttable if letter not in each] for each in letters[count:]]
    settings, dtypes = Settings.of_this_thread(), [aval.dtype for aval in ctx.avals_out]

    def partition(_: Mesh, proposed: Sequence[Any], returned: Sequence[Any]) -> tuple[object, ...]:
        mesh, axes = _recover_mesh(devices, [*proposed, *returned], letters)
        shardings = [NamedSharding(mesh, PartitionSpec(*map(axes.get, each))) for each in letters]
        shards = list(map(NamedSharding.shard_shape, shardings[count:], shapes))
        sums = [sum((axes.get(letter, ()) for letter in each), ()) for each in summed]

        def on_shard(*args: Array) -> list[Array]:
            return list(map(lax.psum, compute(shards, *args), sums))

        avals = list(map(jax.core.ShapedArray, shards, dtypes))
        settled = functools.partial(settings.call, on_shard, avals)
        return mesh, settled, shardings[count:], tuple(shardings[:count])

    terms = [
        " ".join(letter or f"whole{n}_{k}" for k, letter in enumerate(each))
        for n, each in enumerate(letters)
    ]
    function: Any = custom_partitioning(lambda *args: compute(shapes, *args))
    function.def_partition(
        partition,
        decode_shardings=False,
        sharding_rule=f"{', '.join(terms[:count])} -> {', '.join(terms[count:])}",
        reduction_factors=tuple(c for c in cuttable if all(c in each for each in summed)),
    )
    # Otherwise only a pointer tells calls apart, which JAX's cache can be told to leave out.
    return set_xla_metadata(jdnn_call=key)(function)


def _recover_mesh(
    devices: Sequence[Any], arrays: Sequence[Any], letters: Sequence[Letters]
) -> tuple[Mesh, Mapping[Any, tuple[str, ...]]]:
    """A mesh, and each letter's axes in it, that express the shardings which XLA proposes.

    The program's own mesh is not passed on, but it is some grouping of one of these meshes.
    """
    shard_numbers: dict[str, np.ndarray] = {}
    for array, each in zip(arrays, letters, strict=True):
        # A length that any number of shards divides. Axes that they do not divide stay whole.
        slices = array.sharding.devices_indices_map((len(devices),) * len(array.shape))
        for k, letter in enumerate(each):
            starts = [slices[device][k].start or 0 for device in devices] if letter else [0]
            if letter and any(starts) and array.shape[k] % len(set(starts)) == 0:
                shard_numbers.setdefault(letter, np.unique(starts, return_inverse=True)[1])

    def express(shape: tuple[int, ...]) -> dict[str, tuple[str, ...]]:
        found: dict[str, tuple[str, ...]] = {}
        coordinates = np.indices(shape).reshape(len(shape), -1)
        for letter, numbers in shard_numbers.items():
            strides = numbers[[math.prod(shape[k + 1 :]) for k in range(len(shape))]]
            used = [k for k in np.argsort(-strides) if strides[k]]
            names, lengths = tuple(map(str, used)), [shape[k] for k in used]
            unshared = all(set(names).isdisjoint(other) for other in found.values())
            if (
                used
                and unshared
                and (np.ravel_multi_index(coordinates[used], lengths) == numbers).all()
            ):
                found[letter] = names
        return found

    shape = max(_factorings(len(devices)), key=lambda shape: len(express(shape)))
    mesh = Mesh(np.array(devices).reshape(shape), tuple(map(str, range(len(shape)))))
    return mesh, express(shape)


def _factorings(count: int) -> Iterator[tuple[int, ...]]:
    """Every ordered way to write a number as a product of primes."""
    if count == 1:
        yield ()
    for prime in range(2, count + 1):
        if count % prime == 0 and all(prime % k for k in range(2, prime)):
            yield from ((prime, *rest) for rest in _factorings(count // prime))
