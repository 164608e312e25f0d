"""What each pass of a pool makes of the vectors under a target. The kernels only bring them.

Each reduction is separable: it can take the rows under a target first, and then the columns of
what that gave. Between the two it holds a list of vectors, its state.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jdnn.geometry.pool import NOWHERE, Pooling, lowest
from jdnn.pallas.loops import Fold

# A position along some of the three axes, by axis. It is one for all lanes, or one for each.
Place = dict[int, Array]
COLUMNS = 2
# A float32 sum of so many terms is off by at most 1.5e-5 of them. A longer one is compensated.
_LONGEST_PLAIN_SUM = 256


class Term(NamedTuple):
    """One source: its vector from each array, or of the rows' state, and where it is."""

    vectors: list[Array]
    place: Place


class Terms(NamedTuple):
    """A loop over a target's sources, of which there are at `most` so many."""

    fold: Fold[Term, Any]
    lanes: int
    most: int


@dataclasses.dataclass(frozen=True)
class Reduction:
    """`pooling` has three axes. A `transposed` reduction reads windows, and writes pixels."""

    pooling: Pooling
    dtype: np.dtype
    transposed: ClassVar[bool] = False

    @property
    def blanks(self) -> list[np.number]:
        """For each vector of the state, the value that adds nothing."""
        return [self.dtype.type(0)]

    def reduce(self, terms: Terms, target: Place) -> list[Array]:
        """The state. `target` has the axes that the terms run along."""
        raise NotImplementedError

    def finish(self, state: list[Array], target: Place) -> list[Array]:
        """The results, from the state of all three axes."""
        return state

    def _start(self, terms: Terms) -> list[Array]:
        return [jnp.full(terms.lanes, blank) for blank in self.blanks]

    def _number(self, place: Place) -> Array:
        """The place's share of a pixel's number."""
        strides = pl.strides_from_shape(self.pooling.sizes)
        return jnp.asarray(sum(at * strides[k] for k, at in place.items())).astype(jnp.uint32)


class Maximum(Reduction):
    """The largest pixel, or NaN if there is one."""

    @property
    def blanks(self) -> list[np.number]:
        return [lowest(self.dtype)]

    def reduce(self, terms: Terms, target: Place) -> list[Array]:
        blank = self._start(terms)[0]
        return [terms.fold(lambda term, top: jnp.maximum(top, term.vectors[0]), blank)]


class FirstMaximum(Maximum):
    """The maximum, and the lowest number of a pixel that equals it."""

    @property
    def blanks(self) -> list[np.number]:
        return [*super().blanks, NOWHERE]

    def reduce(self, terms: Terms, target: Place) -> list[Array]:
        if list(target) == [COLUMNS]:
            return self._merge_columns(terms, target)

        def overtake(term: Term, state: list[Array]) -> list[Array]:
            (top, place, first), (value,), number = state, term.vectors, self._number(term.place)
            wins = ~(value <= top) & (top == top)
            top, place = jnp.where(wins, value, top), jnp.where(wins, number, place)
            return [top, place, jnp.minimum(first, number)]

        # If no pixel beats the blank, they all equal it, and the first wins.
        top, place, first = terms.fold(overtake, [*self._start(terms), jnp.asarray(NOWHERE)])
        return [top, jnp.where(place == NOWHERE, first, place)]

    def _merge_columns(self, terms: Terms, target: Place) -> list[Array]:
        """The columns' winners are in no order, so a second loop finds the first of the best."""
        (top,) = super().reduce(terms, target)

        def earlier(term: Term, first: Array) -> Array:
            (value, row), place = term
            number = jnp.maximum(row + self._number(place), row)  # NOWHERE does not wrap around.
            is_top = (value == top) | (value != value)
            return jnp.minimum(first, jnp.where(is_top, number, NOWHERE))

        return [top, terms.fold(earlier, self._start(terms)[1])]


class Spread(Reduction):
    """The gradient of a maximum: the sum of the cotangents of the windows that chose a pixel.

    The windows that chose a pixel of one row, in the same columns, all chose the same pixel. So
    the rows reduce to one sum and one column.
    """

    transposed = True

    @property
    def blanks(self) -> list[np.number]:
        return [*super().blanks, NOWHERE]

    def reduce(self, terms: Terms, target: Place) -> list[Array]:
        start, span = self._number(target), 1 if COLUMNS in target else self.pooling.sizes[COLUMNS]

        def add(term: Term, state: list[Array]) -> list[Array]:
            (total, chosen), (cotangent, argmax) = state, term.vectors
            column = argmax - start  # It wraps around to a large number if it is negative.
            return [total + jnp.where(column < span, cotangent, 0), jnp.minimum(chosen, column)]

        return terms.fold(add, self._start(terms))


class Mean(Reduction):
    """The sum of the pixels, which is divided once at the end."""

    def reduce(self, terms: Terms, target: Place) -> list[Array]:
        (zeros,) = self._start(terms)
        if terms.most <= _LONGEST_PLAIN_SUM:
            return [terms.fold(lambda term, total: total + self._addend(term), zeros)]

        def add(term: Term, state: list[Array]) -> list[Array]:
            """Kahan's sum. An infinite total would make its error NaN."""
            total, error = state
            addend = self._addend(term) - error
            error = (total + addend) - total - addend
            return [total + addend, jnp.where(abs(error) < np.inf, error, 0)]

        return terms.fold(add, [zeros, zeros])[:1]

    def finish(self, state: list[Array], target: Place) -> list[Array]:
        return [state[0] / self._divisor(target)]

    def _addend(self, term: Term) -> Array:
        return term.vectors[0]

    def _divisor(self, window: Place) -> Array:
        counts = (self.pooling.axes[k].divisor(at) for k, at in window.items())
        return jnp.asarray(math.prod(jnp.asarray(count, self.dtype) for count in counts))


class Share(Mean):
    """The gradient of a mean: each window's cotangent is divided before it is added."""

    transposed = True

    def finish(self, state: list[Array], target: Place) -> list[Array]:
        return state

    def _addend(self, term: Term) -> Array:
        return term.vectors[0] * (1 / self._divisor(term.place))
