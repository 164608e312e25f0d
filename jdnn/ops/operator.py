"""What all operators have in common: they are jitted, and they take any layout."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jdnn import checks, tags
from jdnn.chain import PostOp
from jdnn.layouts import Blocked, from_blocked, to_blocked
from jdnn.pallas.machine import Machine

# A JAX or NumPy array, or a `Blocked`. An operator's body sees only JAX arrays and blocked weights.
Tensor: TypeAlias = Any
Parameters = ParamSpec("Parameters")
_WEIGHTS = ("weight", "weight_bits")


def operator(
    *traced: str, batch_like: str | None = "x"
) -> Callable[[Callable[Parameters, Array]], Callable[Parameters, Tensor]]:
    """Jits a function. The named arguments are traced, and all others are static.

    If the first is `Blocked` the result is too, and the others are channels-first. With explicit
    mesh axes, the result's first axis is sharded as that of `batch_like`. Pass None for a
    function that calls no kernel, whose shardings JAX works out itself.
    """

    def decorate(function: Callable[Parameters, Array]) -> Callable[Parameters, Tensor]:
        signature = inspect.signature(function)
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        body = _with_automatic_axes(function, traced, batch_like) if batch_like else function

        @functools.wraps(function)
        def plain(**arguments: Any) -> Tensor:
            return _on_plain_arrays(body, arguments, traced[0], "layout" in defaults)

        jitted = jax.jit(plain, static_argnames=[name for name in defaults if name not in traced])

        @functools.wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Tensor:
            return jitted(
                **{
                    name: (_traced if name in traced else _static)(name, value)
                    for name, value in signature.bind(*args, **kwargs).arguments.items()
                    if value is not defaults[name]
                }
            )

        return call

    return decorate


def _static(name: str, value: Any) -> Any:
    """Makes an option hashable."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but must be static: name it in jit's static_argnames")
    if isinstance(value, np.ndarray | np.generic | Array):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_static(name, entry) for entry in value)
    if type(value).__hash__ is None:
        raise TypeError(f"{name} is a {type(value).__name__}, which no option of jdnn's takes")
    return value


def _traced(name: str, value: Any) -> Any:
    if name != "post_ops":
        return value if isinstance(value, Blocked | float) else checks.array(name, value)
    if not isinstance(value, list | tuple) or not all(isinstance(v, PostOp) for v in value):
        raise TypeError(f"post_ops is {value!r}, but must be a list of steps from jdnn.post_ops")
    return tuple(value)


def _with_automatic_axes(
    function: Callable[..., Array], traced: tuple[str, ...], batch_like: str
) -> Callable[..., Array]:
    """Leaves the shardings inside an operator to XLA, so that no plan need spell them out."""

    def body(**arguments: Any) -> Array:
        arrays = {name: arguments[name] for name in traced if name in arguments}
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays)]
        mesh = next(
            (m for m in (jax.sharding.get_abstract_mesh(), *meshes) if m.explicit_axes), None
        )
        if mesh is None:
            return function(**arguments)
        batch = PartitionSpec(*jax.typeof(arrays[batch_like]).sharding.spec[:1])
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(
                lambda arrays: function(**arguments | arrays),
                axes=mesh.explicit_axes,
                out_sharding=batch,
            )(arrays)

    return body


def _on_plain_arrays(
    function: Callable[..., Array], arguments: dict[str, Any], first: str, has_layout: bool
) -> Tensor:
    layout = arguments.get("layout", "channels_last")
    implementation = arguments.get("implementation")
    checks.choice("layout", layout, checks.LAYOUTS)
    if not isinstance(implementation, Machine):
        checks.choice("implementation", implementation, (None, "pallas", "xla"))
    tag = arguments[first].tag if isinstance(arguments[first], Blocked) else None
    if tag and has_layout:
        layout = arguments["layout"] = "channels_first"

    def unblock(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, Blocked):
            return leaf
        if has_layout and tags.parse(leaf.tag).is_weights != (name in _WEIGHTS):
            kind = "weights" if name in _WEIGHTS else "activations"
            raise ValueError(f"{name} has the tag {leaf.tag!r}, but must have one for {kind}")
        return leaf if name in _WEIGHTS else from_blocked(leaf, layout=layout)

    for name, value in arguments.items():
        arguments[name] = jax.tree.map(
            functools.partial(unblock, name), value, is_leaf=lambda v: isinstance(v, Blocked)
        )
    try:
        result = function(**arguments)
    except checks.ShapeError as error:
        hint = ""
        if has_layout:
            blocked_hint = f". Plain arrays beside a Blocked {first} must be channels-first"
            hint = blocked_hint if tag else _layout_hint(function, arguments, layout)
        raise ValueError(f"{error}{hint}") from None
    return to_blocked(result, tag, layout=layout) if tag else result


def _layout_hint(function: Callable[..., Array], arguments: dict[str, Any], layout: str) -> str:
    (other,) = set(checks.LAYOUTS) - {layout}
    try:
        function(**arguments | {"layout": other})
    except (TypeError, ValueError):
        return ""
    return f'. The arrays would fit layout="{other}"'
