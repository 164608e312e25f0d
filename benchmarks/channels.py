"""Times the sampling operators at channel counts that fill no whole number of vectors.

Each is given in milliseconds, and over the time at the next multiple of 64 channels.
Run `python -m benchmarks.channels [operator ...]`.
"""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

import jdnn

CHANNELS = 24, 80, 96, 112, 150, 200
_ROUNDS = 15
_rng = np.random.default_rng(0)


def _normal(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32)


_corners = _rng.uniform(0, 30, (200, 2))
_ROIS = np.float32(np.c_[np.zeros(200), _corners, _corners + _rng.uniform(4, 20, (200, 2))])
_GRID = np.tanh(_normal(1, 64, 64, 2))

# Each operator, and its arguments after a 50 x 50 map of so many channels.
OPERATORS: dict[str, tuple[Callable[..., jax.Array], Callable[[int], Sequence[np.ndarray]]]] = {
    "roi_align": (partial(jdnn.roi_align, output_size=7, sampling_ratio=2), lambda _: [_ROIS]),
    "roi_pool": (partial(jdnn.roi_pool, output_size=7), lambda _: [_ROIS]),
    "resample": (partial(jdnn.resample, size=100), lambda _: []),
    "grid_sample": (jdnn.grid_sample, lambda _: [_GRID]),
    "deform_conv": (
        partial(jdnn.deform_conv, padding=1),
        lambda channels: [_normal(1, 50, 50, 18), _normal(3, 3, channels, channels)],
    ),
}


def _padded(channels: int) -> int:
    return -(-channels // 64) * 64


def milliseconds(name: str) -> dict[int, float]:
    """The best time at each count of channels, over rounds in which each takes a turn."""
    operator, other_arguments = OPERATORS[name]
    counts, run = {*CHANNELS, *map(_padded, CHANNELS)}, jax.jit(operator)
    arguments = {c: jax.device_put([_normal(1, 50, 50, c), *other_arguments(c)]) for c in counts}
    best = dict.fromkeys(counts, np.inf)
    for _ in range(_ROUNDS):
        for channels in counts:
            start = time.perf_counter()
            run(*arguments[channels]).block_until_ready()
            best[channels] = min(best[channels], 1e3 * (time.perf_counter() - start))
    return best


def main() -> None:
    print(f"{'channels':12}", *(f"{channels:>14}" for channels in CHANNELS))
    for name in sys.argv[1:] or OPERATORS:
        times = milliseconds(name)
        cells = (f"{times[c]:6.2f} ({times[c] / times[_padded(c)]:4.2f}x)" for c in CHANNELS)
        print(f"{name:12}", *cells, flush=True)


if __name__ == "__main__":
    main()
