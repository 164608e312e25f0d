"""Lets a traced function see, change and return pytrees as it does when it is called directly.

JAX's transformations copy their arguments and sort dictionaries. That loses a change made in place,
which is how Flax NNX trains, and makes two nodes of one that was shared.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array

Tree = TypeVar("Tree")
Returned = TypeVar("Returned")
Thunk = Callable[[], list[Array]]


@dataclasses.dataclass(eq=False)
class _Node:
    """One level of a pytree. `kind` is a dictionary's keys in order, or else JAX's definition."""

    kind: Any
    children: list[Any]

    def filled(self, children: Sequence[object]) -> Any:
        if isinstance(self.kind, tuple):
            return dict(zip(self.kind, children, strict=True))
        return self.kind.unflatten(children)

    def is_same(self, other: "_Node") -> bool:
        return self.kind == other.kind and all(map(operator.is_, self.children, other.children))


class _Slot(NamedTuple):
    """Stands for one of the traced arrays."""

    position: int


def _opened(tree: object) -> _Node | None:
    """The top level of a pytree, unless it is a leaf."""
    if type(tree) is dict:
        return _Node(tuple(tree), list(tree.values()))
    children, kind = jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
    return None if children and children[0] is tree else _Node(kind, children)


class _Outline:
    """Describes pytrees without their tracers. A node that is met again has one description."""

    def __init__(self, known: dict[_Node, Any]):
        self.objects = dict(known)
        self.tracers: list[Array] = []
        self._nodes = {id(tree): node for node, tree in known.items()}

    def of(self, tree: Any) -> object:
        if isinstance(tree, jax.core.Tracer):
            self.tracers.append(tree)
            return _Slot(len(self.tracers) - 1)
        if id(tree) not in self._nodes and (level := _opened(tree)):
            node = self._nodes[id(tree)] = self.of_level(level)
            self.objects[node] = tree
        return self._nodes.get(id(tree), tree)

    def of_level(self, level: _Node) -> _Node:
        return _Node(level.kind, list(map(self.of, level.children)))


def _build(outline: object, arrays: Sequence[Array], built: dict[_Node, Any]) -> Any:
    if isinstance(outline, _Slot):
        return arrays[outline.position]
    if not isinstance(outline, _Node):
        return outline
    if outline not in built:
        built[outline] = outline.filled([_build(c, arrays, built) for c in outline.children])
    return built[outline]


def call_through(
    run: Callable[[Thunk], Sequence[Array]], function: Callable[[Tree], Returned], tree: Tree
) -> Returned:
    """`function(tree)`, whose arrays come from `run`. That traces the thunk which it gets, once.

    The function works on a copy, because NNX lets only the trace that made a node change it.
    """
    given, returned = _Outline({}), []
    outline = given.of(tree)
    changes: dict[_Node, _Node] = {}

    def thunk() -> list[Array]:
        copies: dict[_Node, Any] = {}
        copy = _build(outline, given.tracers, copies)
        before = {node: _opened(each) for node, each in copies.items()}
        result, found = function(copy), _Outline(copies)
        returned.append(found.of(result))
        for node, old in before.items():
            if old and (new := _opened(copies[node])) and not new.is_same(old):
                changes[node] = found.of_level(new)
        return found.tracers

    arrays, originals = run(thunk), given.objects
    for node, change in changes.items():
        _assign(originals[node], _build(change, arrays, originals))
    return _build(returned[0], arrays, originals)


def _assign(target: Any, source: Any) -> None:
    """Gives an object the contents of another of its class."""
    if isinstance(target, dict | list):
        target.clear()
        (target.update if isinstance(target, dict) else target.extend)(source)
        return
    getattr(target, "__dict__", {}).clear()
    state: Any = object.__getstate__(source)  # Its dictionary, or that and its slots.
    for attributes in state if isinstance(state, tuple) else [state]:
        for name, value in (attributes or {}).items():
            object.__setattr__(target, name, value)
