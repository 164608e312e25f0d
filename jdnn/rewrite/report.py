"""Tells the "jdnn" logger what `accelerate` took, and what it left to XLA."""

import collections
import logging
from collections.abc import Collection, Sequence

from jdnn.rewrite.builder import Rule
from jdnn.rewrite.graph import Node, Value, ordered

log = logging.getLogger("jdnn")

_KERNELS = "convolution", "convolution with an epilogue", "filter gradient", "pool", "map-reduce"


class RefusedError(Exception):
    """Says why a node is left to XLA."""


def unless_refused(names: Collection[str], replace: Rule) -> Rule:
    """A rule that replaces the nodes of these names, or else reports why not."""

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        try:
            return replace(node, inputs) if node.name in names else None
        except RefusedError as error:
            left(node, str(error))
            return None

    return rule


def left(node: Node, reason: str) -> None:
    types = ", ".join(value.aval.str_short() for value in node.inputs)
    log.info("accelerate left %s of %s to XLA: %s", node.name, types, reason)


def taken(outputs: Sequence[Value]) -> None:
    counts = collections.Counter(node.name for node in ordered(outputs))
    kernels = ", ".join(f"{counts[name]} x {name}" for name in _KERNELS if counts[name])
    log.info("accelerate took %s", kernels or "nothing")
