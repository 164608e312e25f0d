"""Holds an accelerated function to the plain one, element by element, up to rounding."""

import jax
import numpy as np

from tests.accelerate.oracle import Oracle
from tests.reference import f64

# More trials can only widen a range, so they are run only while some element is outside its own.
_TRIALS = 60
# Rounding may move an element this many times as far again as the trials have.
_MARGIN = 2


class _Range:
    """What each element of one result has been in the trials: an interval, NaN or an infinity."""

    def __init__(self, got):
        self.got, self.low, self.high, self.is_matched = f64(got), np.nan, np.nan, False
        self.margin = _MARGIN * jax.numpy.issubdtype(got.dtype, np.inexact)

    def include(self, value):
        value = f64(value)
        finite = np.where(np.isfinite(value), value, np.nan)
        self.low, self.high = np.fmin(self.low, finite), np.fmax(self.high, finite)
        self.is_matched |= (value == self.got) | np.isnan(value) & np.isnan(self.got)

    def wrong(self):
        slack = self.margin * (self.high - self.low)
        return ~(self.is_matched | (self.low - slack <= self.got) & (self.got <= self.high + slack))


def _scaled(args, units):
    """Moves float32 arrays by so many units in the last place, which keeps their ties."""
    scale = np.float32(1 + units * 2.0**-23)
    return jax.tree.map(lambda a: a * scale if jax.typeof(a).dtype == np.float32 else a, args)


def kernels_in(lowered):
    """How many calls of jdnn's kernels a lowered program has."""
    return lowered.as_text().count("@jdnn_")


def assert_means_the_same(got, plain, *args):
    """`got` must have the tree, the types and, up to rounding, the values of `plain(*args)`.

    Returns whether that took XLA's own results, which count as more trials. They can be further off
    than the others, since XLA may sum in a half type, spread a NaN to other groups, or lose one.
    """
    traced = jax.jit(plain).trace(*args)
    leaves, tree = jax.tree.flatten(got)
    assert tree == jax.tree.structure(traced.out_info)
    types = [(a.shape, a.dtype, a.weak_type) for a in map(jax.typeof, leaves)]
    assert types == [(a.shape, a.dtype, a.weak_type) for a in traced.jaxpr.out_avals]
    ranges = list(map(_Range, leaves))

    def is_covered_with(results):
        for each, result in zip(ranges, results, strict=True):
            each.include(result)
        return not any(each.wrong().any() for each in ranges)

    for trial in range(_TRIALS):
        if is_covered_with(Oracle(trial).run(traced.jaxpr, *jax.tree.leaves(args))):
            return False
    compiled = traced.lower().compile()
    expected = jax.tree.leaves(compiled(*args))
    for units in range(-4, 5):
        if is_covered_with(jax.tree.leaves(compiled(*_scaled(args, units)))):
            return True
    lines = []
    for (path, _), each, wanted in zip(
        jax.tree.leaves_with_path(got), ranges, expected, strict=True
    ):
        if len(wrong := np.argwhere(each.wrong())):
            lines.append(f"{len(wrong)} of {wanted.size} in result{jax.tree_util.keystr(path)}:")
            lines += [
                f"  {at}: {each.got[at]:.7g}, not {f64(wanted)[at]:.7g}; rounding gives"
                f" {each.low[at]:.7g} to {each.high[at]:.7g}"
                for at in map(tuple, wrong[:3].tolist())
            ]
    raise AssertionError("\n".join(lines))
