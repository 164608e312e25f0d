"""What all operators have in common: they are jitted, and take arguments as people write them."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple, ParamSpec, Protocol, cast, overload

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from jdnn import checks
from jdnn.layouts import Blocked, from_blocked, tags, to_blocked
from jdnn.ops import _hints
from jdnn.ops.default_implementation import IMPLEMENTATIONS, chosen_implementation
from jdnn.post_ops.chain import read_chain
from jdnn.primitive.form import Device, current_operator

Parameters = ParamSpec("Parameters")
Output = Array | Blocked | tuple[Array | Blocked, ...]
Body = Callable[..., Output]


class Role(NamedTuple):
    """How an operator takes a traced argument."""

    # From the argument's name and what the user passed, to any pytree of arrays.
    read: Callable[[str, object], object] = checks.traceable
    # Whether a `Blocked` in it must have a tag for weights, not for activations.
    is_weights: bool = False
    # Whether the operator gets a `Blocked` as it is, not as a plain array in the call's layout.
    stays_blocked: bool = False


ARRAY = Role()
IN_PLACE = Role(stays_blocked=True)  # For `layouts.storage.as_blocks`.
WEIGHTS = Role(is_weights=True, stays_blocked=True)
POST_OPS = Role(read_chain)
FUSED_POST_OPS = Role(read_chain, stays_blocked=True)  # For `ops._epilogue.with_epilogue`.


class Operator(Protocol[Parameters]):
    """Gives a `Blocked` for a `Blocked`, and a pair if asked for indices."""

    @overload
    def __call__(self, *args: object, return_indices: Literal[True], **kwargs: object) -> Any: ...
    @overload
    def __call__(self, x: Blocked, /, *args: object, **kwargs: object) -> Blocked: ...
    @overload
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Array: ...


def operator(
    *, batch_like: str | None = "x", warn: Callable[..., None] | None = None, **roles: Role
) -> Callable[[Callable[Parameters, Output]], Operator[Parameters]]:
    """Jits a function. The arguments that have `roles` are traced, and all others are static.

    If the first is `Blocked` the result is too, and the others are channels-first. With explicit
    mesh axes, the result's first axis is sharded as that of `batch_like`. Pass None for a
    function that calls no kernel, whose shardings JAX works out itself. `warn` gets the arguments
    of every call before `jit` hides their values.
    """

    def decorate(function: Callable[Parameters, Output]) -> Operator[Parameters]:
        signature = inspect.signature(function)
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        body = _with_automatic_axes(function, roles, batch_like) if batch_like else function

        @functools.wraps(function)
        def traced(**arguments: object) -> Output:
            if "implementation" in defaults and arguments.get("implementation") is None:
                arguments["implementation"] = chosen_implementation()
            context = contextvars.copy_context()
            context.run(current_operator.set, function.__name__)
            return context.run(_in_any_layout, body, arguments, roles, "layout" in defaults)

        jitted = jax.jit(traced, static_argnames=[name for name in defaults if name not in roles])

        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> Output:
            try:
                given = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(_hints.for_call(function, args, kwargs, error)) from None
            arguments = {
                name: (roles[name].read if name in roles else _static)(name, value)
                for name, value in given.items()
                if value is not defaults[name]
            }
            if warn:
                warn(**arguments)
            # Step by step, `debug_nans` would stop at the NaN that is kept ready for a bad box.
            with jax.disable_jit(False):
                return jitted(**arguments)

        return cast(Operator[Parameters], call)

    return decorate


def _static(name: str, value: object) -> Hashable:
    """Makes an option hashable. Arrays of any library become Python's numbers."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but must be static: name it in jit's static_argnames")
    if isinstance(value, lax.DotAlgorithm):  # A tuple, whose type is its meaning.
        return cast(Hashable, value)
    if hasattr(value, "tolist") and not isinstance(value, type):  # np.int32 has it too.
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_static(name, entry) for entry in value)
    if not isinstance(value, Hashable):
        raise TypeError(f"{name} is a {type(value).__name__}, which no option of jdnn's takes")
    return value


def _with_automatic_axes(function: Body, roles: Mapping[str, Role], batch_like: str) -> Body:
    """Leaves the shardings inside an operator to XLA, so that no operator need spell them out."""

    def body(**arguments: object) -> Output:
        arrays = {name: arguments[name] for name in roles if name in arguments}
        meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays)]
        mesh = next(
            (m for m in (jax.sharding.get_abstract_mesh(), *meshes) if m.explicit_axes), None
        )
        if mesh is None:
            return function(**arguments)
        leader, *_ = jax.tree.leaves(arrays[batch_like])
        batch = PartitionSpec(*jax.typeof(leader).sharding.spec[:1])
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(
                lambda arrays: function(**arguments | arrays),
                axes=mesh.explicit_axes,
                out_sharding=batch,
            )(arrays)

    return body


def _is_blocked(node: object) -> bool:
    return isinstance(node, Blocked)


def _in_any_layout(
    function: Body, arguments: dict[str, Any], roles: Mapping[str, Role], has_layout: bool
) -> Output:
    """Calls the function with each `Blocked` as its role asks, and blocks the result in turn."""
    layout, first = arguments.get("layout", "channels_last"), next(iter(roles))
    checks.choice("layout", layout, checks.LAYOUTS)
    if not isinstance(route := arguments.get("implementation"), Device):
        checks.choice("implementation", route, IMPLEMENTATIONS)
    leaves = jax.tree.leaves(arguments[first], _is_blocked)
    tag = next((leaf.tag for leaf in leaves if isinstance(leaf, Blocked)), None)
    if tag and has_layout:
        layout = arguments["layout"] = "channels_first"

    def unblock(name: str, leaf: object) -> object:
        if not isinstance(leaf, Blocked):
            return leaf
        if has_layout and tags.parse(leaf.tag).is_weights != roles[name].is_weights:
            kind = "weights" if roles[name].is_weights else "activations"
            raise ValueError(f"{name} has the tag {leaf.tag!r}, but must have one for {kind}")
        return leaf if roles[name].stays_blocked else from_blocked(leaf, layout=layout)

    for name in roles.keys() & arguments.keys():
        each_leaf = functools.partial(unblock, name)
        arguments[name] = jax.tree.map(each_leaf, arguments[name], is_leaf=_is_blocked)
    try:
        result = function(**arguments)
    except checks.ShapeError as error:
        if tag and has_layout:
            hint = f". Plain arrays beside a Blocked {first} must be channels-first"
        else:
            activations = [name for name, role in roles.items() if not role.is_weights]
            hint = _hints.for_shapes(function, arguments, activations, has_layout)
        raise ValueError(f"{error}{hint}") from None
    except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
        if refusal := _hints.for_symbolic_sizes(current_operator.get(), arguments, roles, error):
            raise ValueError(refusal) from error
        raise
    if tag is None or isinstance(result, Blocked | tuple):
        return result
    return to_blocked(result, tag, layout=layout)
