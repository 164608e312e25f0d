"""`forms.ROI_MAX` and `forms.ROI_PICK` for one bin, with lanes along the channels."""

import functools
import itertools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiMaxOptions
from jdnn.geometry.roi_bins import bilinear, has_slope
from jdnn.geometry.roi_search import Search, Steps
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.roi.bands import BandSums, reaches, spread_bins
from jdnn.pallas.cpu.roi.pooling import Bin, Read, pool_bins
from jdnn.pallas.cpu.tuning import roi as tuning
from jdnn.pallas.loops import Carry, fold, fold_nested, within
from jdnn.typing import Arrays, Result, Results, Shaped

# No candidate has this number, nor does an argmax that names none.
_NOWHERE = np.uint32(2**32 - 1)


def _search(bin_: Bin, x: Shaped, options: RoiMaxOptions) -> Search:
    return Search(bin_.triples("runs"), x.shape[3:-1], options, accumulator_type(x))


def _terms(bin_: Bin) -> list[list[Array]] | None:
    return bin_.triples("terms") if "terms_y" in bin_.refs else None


def _fold_candidates(search: Search, step: Callable[[Steps, Carry], Carry], carry: Carry) -> Carry:
    folds = [functools.partial(fold, run[2].astype(jnp.int32)) for run in search.runs]
    return fold_nested(folds, step, carry)


def maximum(
    schedule: str, cpu: Cpu, options: RoiMaxOptions, wanted: Results, arrays: Arrays
) -> Arrays:
    """The best so far, and its argmax if that is wanted, stay in registers."""
    names = ["out", "argmax"][: 1 + ("argmax" in wanted)]

    def largest(bin_: Bin, read: Read) -> Arrays:
        search = _search(bin_, arrays["x"], options)

        def compare(steps: Steps, state: list[Array]) -> list[Array]:
            return search.advance(state, search.value(read, steps), steps)

        start = search.start(bin_.refs["initial"][*bin_.box, *bin_.numbers.values()])[: len(names)]
        found = _fold_candidates(search, compare, [jnp.full(bin_.tile.size, v) for v in start])
        return dict(zip(names, found, strict=True))

    return cpu.run(*pool_bins(cpu, schedule, largest, wanted["out"].shape, wanted, arrays))


def pick(schedule: str, cpu: Cpu, options: RoiMaxOptions, out: Result, arrays: Arrays) -> Array:
    """Visits the candidates as the search did, and each lane keeps the one that it chose."""

    def chosen(bin_: Bin, read: Read) -> Arrays:
        search, argmax = _search(bin_, arrays["x"], options), bin_.given["argmax"]

        def keep(steps: Steps, kept: Array) -> Array:
            taps = search.taps(steps, _terms(bin_))
            number = jnp.where(
                has_slope(taps[0]) & has_slope(taps[1]), search.argmax(steps), _NOWHERE
            )
            return jnp.where(argmax.astype(jnp.uint32) == number, bilinear(read, *taps), kept)

        return {"out": _fold_candidates(search, keep, jnp.zeros(bin_.tile.size, search.dtype))}

    return cpu.run(*pool_bins(cpu, schedule, chosen, out.shape, {"out": out}, arrays))["out"]


def pick_gradient(cpu: Cpu, options: RoiMaxOptions, x: Result, **arrays: Array) -> Array:
    """A small bin adds a masked vector for each candidate; a large one, a scalar for each lane."""

    # The two ways round differently, so the tiles, which follow the threads, may not decide.
    lanes = min(cpu.lanes(accumulator_type(x)), x.shape[2] * x.shape[-1])
    break_even = tuning.CANDIDATES_PER_LANE * lanes

    def scatter(bin_: Bin, band: BandSums) -> None:
        search = _search(bin_, x, options)
        by_vectors = functools.partial(_add_by_candidates, search, bin_, band)
        by_scalars = functools.partial(_add_by_channels, search, bin_, band)
        if options.max_samples and options.max_samples ** len(search.runs) <= break_even:
            return by_vectors()
        lax.cond(math.prod(run[2] for run in search.runs) <= break_even, by_vectors, by_scalars)

    arrays |= reaches(arrays, x, interpolated=options.interpolated)
    return spread_bins(cpu, scatter, x, arrays)


def _add_by_candidates(search: Search, bin_: Bin, band: BandSums) -> None:
    argmax = bin_.given["argmax"].astype(jnp.uint32)
    cotangent, terms = bin_.given["out"].astype(search.dtype), _terms(bin_)

    def add_candidate(steps: Steps, _: None) -> None:
        share = jnp.where(argmax == search.argmax(steps), cotangent, 0)
        down, across = search.taps(steps, terms)

        def add_row(row: Array, weight_y: Array) -> None:
            for column, weight_x in across:
                band.add(row, column, share * (weight_y * weight_x))

        for row, weight in down:
            pl.when(within(row, *band.rows))(functools.partial(add_row, row, weight))

    _fold_candidates(search, add_candidate, None)


def _add_by_channels(search: Search, bin_: Bin, band: BandSums) -> None:
    steps, found = search.locate(bin_.given["argmax"])
    cotangent = bin_.given["out"].astype(search.dtype)
    for (rows, down), (columns, across) in itertools.product(*search.taps(steps, _terms(bin_))):
        band.add_by_lanes(jnp.where(found, rows, -1), columns, cotangent * (down * across))
