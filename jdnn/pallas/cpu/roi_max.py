"""`forms.ROI_MAX` and `forms.ROI_PICK` for one bin, with lanes along the channels."""

import functools
import itertools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiMaxOptions
from jdnn.geometry.roi_bins import bilinear, has_slope
from jdnn.geometry.roi_search import Search
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.roi_bands import Band, reaches, spread_bins
from jdnn.pallas.cpu.roi_lists import runs_of, triple
from jdnn.pallas.cpu.roi_pooling import Bin, Read, pool_bins
from jdnn.pallas.loops import Carry, fold, within
from jdnn.typing import Arrays, Index, Result, Results, Shaped

# No candidate has this number, nor does an argmax that names none.
_NOWHERE = np.uint32(2**32 - 1)


def _search(bin_: Bin, x: Shaped, options: RoiMaxOptions) -> Search:
    runs = runs_of(bin_.refs, bin_.box, bin_.i, bin_.j)
    return Search(runs, x.shape[3:5], options, accumulator_type(x))


def _terms(bin_: Bin) -> list[list[Array]] | None:
    if "terms_y" not in bin_.refs:
        return None
    return [
        triple(bin_.refs[f"terms_{a}"], *bin_.box, k) for a, k in (("y", bin_.i), ("x", bin_.j))
    ]


def _fold_candidates(
    search: Search, step: Callable[[Index, Index, Carry], Carry], carry: Carry
) -> Carry:
    count_y, count_x = (run[2].astype(jnp.int32) for run in search.runs)
    return fold(count_y, lambda t, c: fold(count_x, functools.partial(step, t), c), carry)


def maximum(
    cpu: Cpu, schedule: str, options: RoiMaxOptions, wanted: Results, arrays: Arrays
) -> Arrays:
    """The best so far, and its argmax if that is wanted, stay in registers."""
    names = ["out", "argmax"][: 1 + ("argmax" in wanted)]

    def largest(bin_: Bin, read: Read) -> Arrays:
        search = _search(bin_, arrays["x"], options)

        def compare(t: Index, s: Index, state: list[Array]) -> list[Array]:
            value = search.value(read, t, s)
            if "argmax" in wanted:
                return search.advance(state, value, t, s)
            return [jnp.maximum(state[0], value)]

        start = search.start(bin_.refs["initial"][*bin_.box, bin_.i, bin_.j])[: len(names)]
        found = _fold_candidates(search, compare, [jnp.full(bin_.tile.size, v) for v in start])
        return dict(zip(names, found, strict=True))

    return cpu.run(*pool_bins(cpu, schedule, largest, wanted["out"].shape, wanted, arrays))


def pick(cpu: Cpu, schedule: str, options: RoiMaxOptions, out: Result, arrays: Arrays) -> Array:
    """Visits the candidates as the search did, and each lane keeps the one that it chose."""

    def chosen(bin_: Bin, read: Read) -> Arrays:
        search, argmax = _search(bin_, arrays["x"], options), bin_.given["argmax"]

        def keep(t: Index, s: Index, kept: Array) -> Array:
            taps = search.taps(t, s, _terms(bin_))
            number = jnp.where(
                has_slope(taps[0]) & has_slope(taps[1]), search.argmax(t, s), _NOWHERE
            )
            return jnp.where(argmax.astype(jnp.uint32) == number, bilinear(read, *taps), kept)

        return {"out": _fold_candidates(search, keep, jnp.zeros(bin_.tile.size, search.dtype))}

    return cpu.run(*pool_bins(cpu, schedule, chosen, out.shape, {"out": out}, arrays))["out"]


def pick_gradient(cpu: Cpu, options: RoiMaxOptions, x: Result, **arrays: Array) -> Array:
    """A small bin adds a masked vector for each candidate; a large one, a scalar for each lane."""

    def scatter(bin_: Bin, band: Band) -> None:
        search = _search(bin_, x, options)
        by_vectors = functools.partial(_add_by_candidates, search, bin_, band)
        by_scalars = functools.partial(_add_by_channels, search, bin_, band)
        break_even = 2 * min(cpu.lanes(search.dtype), bin_.tile.size)
        if options.max_samples and options.max_samples**2 <= break_even:
            return by_vectors()
        lax.cond(search.runs[0][2] * search.runs[1][2] <= break_even, by_vectors, by_scalars)

    rows = reaches(arrays, x.shape[3], interpolated=options.interpolated)
    return spread_bins(cpu, scatter, x, arrays | rows)


def _add_by_candidates(search: Search, bin_: Bin, band: Band) -> None:
    argmax = bin_.given["argmax"].astype(jnp.uint32)
    cotangent, terms = bin_.given["out"].astype(search.dtype), _terms(bin_)

    def add_candidate(t: Index, s: Index, _: None) -> None:
        share = jnp.where(argmax == search.argmax(t, s), cotangent, 0)
        down, across = search.taps(t, s, terms)

        def add_row(row: Array, weight_y: Array) -> None:
            for column, weight_x in across:
                band.add(row, column, share * (weight_y * weight_x))

        for row, weight in down:
            pl.when(within(row, *band.rows))(functools.partial(add_row, row, weight))

    _fold_candidates(search, add_candidate, None)


def _add_by_channels(search: Search, bin_: Bin, band: Band) -> None:
    t, s, found = search.locate(bin_.given["argmax"])
    cotangent = bin_.given["out"].astype(search.dtype)
    for (rows, down), (columns, across) in itertools.product(*search.taps(t, s, _terms(bin_))):
        band.add_by_lanes(jnp.where(found, rows, -1), columns, cotangent * (down * across))
