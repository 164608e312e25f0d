"""A quick way to trace kernels, for this backend alone.

JAX takes about 100 µs to trace `a + b`, and more than 1 ms for a loop, and a kernel is mostly such
things. So while the backend traces a kernel, the bodies of `inlined` and `fold` run under a trace
that only lists equations. An operator on its tracers is traced once for each set of types, and is
then looked up. The rest of JAX works as ever, around such a body and inside it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray, Trace, Tracer
from jax.extend import source_info_util
from jax.extend.core import DropVar, Literal, Primitive, Var, find_top_trace, set_current_trace

Carry = TypeVar("Carry")
Result = TypeVar("Result")
Atom = Var | Literal

# Whether the backend is tracing. JAX's caches tell the two apart, so the interpreter never meets
# the primitives below.
for_backend = jax.make_user_context(False)
_NUMBERS_OF_TRACES = itertools.count()


class Equation(NamedTuple):
    """What the rules read of a `JaxprEqn`."""

    primitive: Primitive
    invars: Sequence[Atom]
    outvars: Sequence[Var]
    params: dict[str, Any]
    effects: object = None
    source_info: object = None


@dataclasses.dataclass(eq=False)
class Program:
    """What the rules read of a `Jaxpr`. The `constvars` stand for tracers that it closes over."""

    constvars: list[Var]
    invars: list[Var]
    eqns: list[Equation]
    outvars: list[Atom]


class _Staged(Tracer):
    __slots__ = ("atom", "owner")

    def __init__(self, owner: "_Staging", atom: Atom):
        super().__init__(owner, atom.aval)
        self.owner, self.atom = owner, atom


class _Staging(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.number = next(_NUMBERS_OF_TRACES)
        self.eqns: list[Equation] = []
        # By their `id`, the tracers of outer traces that have been used.
        self.captured: dict[int, tuple[Tracer, Var]] = {}

    def atom(self, x: Any) -> Atom:
        if type(x) is _Staged and (x.owner is self or type(x.atom) is Literal):
            return x.atom
        if not isinstance(x, Tracer):
            return Literal(x, jax.typeof(x))
        if id(x) not in self.captured:
            self.captured[id(x)] = x, Var(x.aval)
        return self.captured[id(x)][1]

    def stage_value(self, val: Any) -> Tracer:
        return _Staged(self, self.atom(val))

    def process_primitive(self, primitive: Primitive, tracers: Any, params: Any, /) -> Any:
        invars = [self.atom(x) for x in tracers]
        types = tuple([x.aval for x in invars])
        if primitive.name in _OFTEN_ALIKE:
            avals, effects = _abstract_eval(primitive, types, **params)
        else:
            avals, effects = primitive.abstract_eval(*types, **params)
        outvars = [Var(aval) for aval in (avals if primitive.multiple_results else [avals])]
        # Only the rules for refs and their indices ask where an equation came from.
        source = source_info_util.current() if effects or primitive.multiple_results else None
        self.eqns.append(Equation(primitive, invars, outvars, params, effects, source))
        results = [_Staged(self, var) for var in outvars]
        return results if primitive.multiple_results else results[0]

    def process_custom_jvp_call(self, _: Any, fun: Any, jvp: Any, args: Any, /, **__: Any) -> Any:
        """Nothing differentiates a program, so a function with custom derivatives is only run."""
        with set_current_trace(self):
            return fun.call_wrapped(*args)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **_: Any
    ) -> Any:
        return self.process_custom_jvp_call(primitive, fun, None, args)


# Primitives that are slow to find their types, and whose parameters hold no jaxpr to keep alive.
_OFTEN_ALIKE = {"get", "swap", "broadcast_in_dim", "convert_element_type", "slice", "squeeze"}


@functools.lru_cache(maxsize=256)
def _abstract_eval(primitive: Primitive, avals: tuple[AbstractValue, ...], **params: Any) -> Any:
    return primitive.abstract_eval(*avals, **params)


def _stage(
    function: Callable[..., Any], avals: Sequence[AbstractValue]
) -> tuple[Program, list[Tracer], Any]:
    """A function's program, the tracers that it closes over, and the structure of its results."""
    trace, invars = _Staging(), [Var(aval) for aval in avals]
    with set_current_trace(trace):
        results, tree = jax.tree.flatten(function(*[_Staged(trace, var) for var in invars]))
    outvars = [trace.atom(result) for result in results]
    trace.invalidate()
    captured = trace.captured.values()
    program = Program([var for _, var in captured], invars, _needed(trace.eqns, outvars), outvars)
    return program, [tracer for tracer, _ in captured], tree


def _needed(eqns: list[Equation], outvars: list[Atom]) -> list[Equation]:
    """Drops what has no effect and is not used, as JAX's tracing does."""
    used, kept = set(map(id, outvars)), []
    for eqn in reversed(eqns):
        if not used.isdisjoint(map(id, eqn.outvars)):
            kept.append(eqn)
        elif eqn.effects:
            kept.append(eqn._replace(outvars=[DropVar(var.aval) for var in eqn.outvars]))
        else:
            continue
        used.update(map(id, eqn.invars))
    return kept[::-1]


@functools.cache
def some_effect() -> Any:
    """Effects that loops, branches and Pallas allow. JAX never drops an equation that has them."""
    return jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


def _running_a_program(name: str) -> Primitive:
    def result_types(*_: object, jaxpr: Program, **__: object) -> tuple[object, object]:
        return [var.aval for var in jaxpr.outvars], some_effect()

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(result_types)
    return primitive


_call_p, _fold_p = map(_running_a_program, ("jdnn_call", "jdnn_fold"))


def inlined(function: Callable[..., None], arrays: tuple[Any, ...]) -> None:
    """Calls `function(arrays)`, where the arrays have become tracers of the quick kind."""
    if not for_backend.value:
        return function(arrays)
    program, captured, _ = _stage(lambda *own: function(own), [jax.typeof(x) for x in arrays])
    _call_p.bind(*captured, *arrays, jaxpr=program)


def fold(count: Any, step: Callable[[Any, Carry], Carry], carry: Carry, unroll: int) -> Carry:
    """`lax.fori_loop` from 0 to an int32, while the backend traces."""
    leaves, tree = jax.tree.flatten(carry)
    avals = [jax.typeof(leaf) for leaf in leaves]
    program, captured, returned = _stage(
        lambda index, *own: step(index, jax.tree.unflatten(tree, own)),
        [ShapedArray((), np.int32), *avals],
    )
    before, after = ([(x.shape, x.dtype) for x in side] for side in (avals, _avals(program)))
    if returned == tree and before == after:
        results = _fold_p.bind(count, *captured, *leaves, jaxpr=program, unroll=unroll)
        return jax.tree.unflatten(tree, results)
    if returned != tree or not any(aval.weak_type for aval in avals):
        raise TypeError(f"a loop's step must keep its carry's types, but {before} became {after}")
    # As in JAX's loops, a Python number takes the type that the step gives it.
    pairs = zip(leaves, avals, after, strict=True)
    typed = [jax.numpy.asarray(x, new[1] if old.weak_type else None) for x, old, new in pairs]
    return fold(count, step, jax.tree.unflatten(tree, typed), unroll)


def _avals(program: Program) -> list[Any]:
    return [var.aval for var in program.outvars]


@functools.lru_cache(maxsize=4096)
def _as_one_equation(program: Program) -> list[int] | None:
    """Which arguments the last equation takes, if those before it only drop weak types."""
    *first, last = program.eqns
    positions = {id(var): k for k, var in enumerate(program.invars)}
    for eqn in first:
        before, after = (cast(ShapedArray, side[0].aval) for side in (eqn.invars, eqn.outvars))
        is_idle = eqn.primitive.name == "convert_element_type" and before.dtype == after.dtype
        if not is_idle or id(eqn.invars[0]) not in positions:
            return None
        positions[id(eqn.outvars[0])] = positions[id(eqn.invars[0])]
    ids = [id(atom) for atom in last.invars]
    return [positions[each] for each in ids] if positions.keys() >= set(ids) else None


def _owner(args: Sequence[Any]) -> _Staging | None:
    """The innermost trace that holds these operands, if all are scalars of the quick kind.

    Arithmetic on them inside one of JAX's branches can then be listed just before that branch.
    """
    tracers = [x for x in args if isinstance(x, Tracer)]
    owners = [x.owner for x in tracers if type(x) is _Staged and not x.shape]
    if not owners or len(owners) < len(tracers) or not all(each.is_valid() for each in owners):
        return None
    return max(owners, key=lambda owner: owner.number)


def remembered(function: Callable[..., Result]) -> Callable[..., Result]:
    """Makes a function quick to trace, by tracing it only once for each set of types.

    It must take arrays, numbers and dtypes, give one array, and have no loop.
    """

    @functools.lru_cache(maxsize=1024)
    def program_for(settings: object, *types: Any) -> Program:
        def on_arrays(*arrays: Tracer) -> Any:
            rest = iter(arrays)
            return function(*[next(rest) if isinstance(t, AbstractValue) else t for t in types])

        with jax.disable_jit():  # Which spares JAX's own tracing of `jnp`'s functions.
            return _stage(on_arrays, [t for t in types if isinstance(t, AbstractValue)])[0]

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        current = find_top_trace(())
        trace = current if type(current) is _Staging else _owner(args)
        if trace is None or options:
            return function(*args, **options)
        invars: list[Atom] = []
        types: list[object] = []
        for x in args:
            if isinstance(x, _NUMBERS):
                invars.append(trace.atom(x))
                types.append(invars[-1].aval)
            elif isinstance(x, _DTYPES):
                types.append(x)
            else:
                return function(*args)
        program = program_for(tuple([setting.value for setting in _SETTINGS]), *types)
        if not program.eqns and program.outvars[0] is program.invars[0]:
            return _Staged(trace, invars[0])
        result, last = Var(program.outvars[0].aval), program.eqns[-1]
        if order := _as_one_equation(program):
            trace.eqns.append(
                Equation(last.primitive, [invars[k] for k in order], [result], last.params)
            )
        else:
            trace.eqns.append(Equation(_call_p, invars, [result], {"jaxpr": program}))
        return _Staged(trace, result)

    return call


_NUMBERS, _DTYPES = (Tracer, int, float, np.number), (np.dtype, type)
_SETTINGS = jax.enable_x64, jax.numpy_dtype_promotion, jax.numpy_rank_promotion
_ARITHMETIC = "add sub mul truediv floordiv mod and or xor lshift rshift"
_OPERATORS = f"eq ne lt le gt ge neg invert {_ARITHMETIC} r{_ARITHMETIC.replace(' ', ' r')}"
for _name in ("astype", *(f"__{name}__" for name in _OPERATORS.split())):
    setattr(_Staged, _name, remembered(getattr(Tracer, _name)))
