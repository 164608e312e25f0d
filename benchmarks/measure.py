"""Times the contenders on one workload, in one run, after checking that they agree."""

import copy
import dataclasses
import functools
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.peers import Runner, to_numpy, torch_runner
from benchmarks.workload import Workload, normal

JDNN, CHANNELS_FIRST, XLA, BUILTIN = "jdnn", "jdnn, channels-first", "jdnn, XLA", "JAX's own"
# Long enough for the last library's threads to stop spinning.
_PAUSE_SECONDS = 0.04


@dataclasses.dataclass
class Timing:
    seconds: float
    faults: float


@dataclasses.dataclass
class Result:
    timings: dict[str, Timing]
    first_call: float
    temporary_bytes: int
    floor: float

    @property
    def peers(self) -> dict[str, float]:
        ours = JDNN, CHANNELS_FIRST, XLA, BUILTIN
        return {name: t.seconds for name, t in self.timings.items() if name not in ours}


class JaxRunner:
    """A jitted function of the workload's arrays, forward or as a step."""

    def __init__(self, work: Workload, call: Callable[..., Any], step: bool, *, last: bool = True):
        def place(array: np.ndarray, kind: Any) -> jax.Array:
            return jax.device_put(
                np.ascontiguousarray(np.moveaxis(array, *kind) if last else array)
            )

        self.wanted = list(work.gradients) if step else []
        self.kinds = [work.result_kind, *(work.kinds[k] for k in self.wanted)] if last else None
        self.function = self._jit(call)
        arrays = list(map(place, work.arrays, work.kinds))
        self.args = arrays, place(cotangent(work), work.result_kind) if step else None

    def _jit(self, call: Callable[..., Any]) -> Any:
        def run(arrays: list[jax.Array], seed: Any) -> list[jax.Array]:
            def of_wanted(*values: jax.Array) -> jax.Array:
                moved = dict(zip(self.wanted, values, strict=True))
                return call(*(moved.get(k, array) for k, array in enumerate(arrays)))

            if seed is None:
                return [of_wanted()]
            y, pull_back = jax.vjp(of_wanted, *(arrays[k] for k in self.wanted))
            return [y, *pull_back(seed)]

        return jax.jit(run)

    def calling(self, call: Callable[..., Any]) -> "JaxRunner":
        """Another function of the same arrays."""
        other = copy.copy(self)
        other.function = self._jit(call)
        return other

    def __call__(self) -> list[Any]:
        return jax.block_until_ready(self.function(*self.args))

    def channels_first(self) -> list[np.ndarray]:
        results = list(map(to_numpy, self()))
        if self.kinds is None:
            return results
        return [np.moveaxis(r, *kind[::-1]) for r, kind in zip(results, self.kinds, strict=True)]

    def temporary_bytes(self) -> int:
        return self.function.lower(*self.args).compile().memory_analysis().temp_size_in_bytes


def cotangent(work: Workload) -> np.ndarray:
    result = jax.eval_shape(functools.partial(work.call, layout="channels_first"), *work.arrays)
    return normal(*result.shape, seed=9, dtype=result.dtype)


def check_agreement(name: str, runner: Runner, expected: list[np.ndarray], limit: float) -> None:
    results = runner.channels_first() if isinstance(runner, JaxRunner) else map(to_numpy, runner())
    for got, want in zip(results, expected, strict=True):
        error = np.linalg.norm(got.astype(np.float32) - want) / np.linalg.norm(want)
        if not error <= limit:
            raise AssertionError(f"{name} differs from jdnn by {error:.1e}")


def alternate(
    runners: Sequence[tuple[str, Runner]], rounds: int = 7, turn_seconds: float = 0.1
) -> dict[str, Timing]:
    """Medians over rounds in which each takes a turn. The fastest variant stands for a name."""
    samples: list[list[tuple[float, int]]] = [[] for _ in runners]

    def once(runner: Runner) -> tuple[float, int]:
        faults, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
        runner()
        seconds = time.perf_counter() - start
        return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults

    for round_ in range(rounds):
        for (_, runner), taken in zip(runners, samples, strict=True):
            if round_ >= 3 and taken[0][0] > 5 * turn_seconds:
                continue
            time.sleep(_PAUSE_SECONDS)
            turn, end = [once(runner)], time.perf_counter() + turn_seconds
            while turn[0][0] < turn_seconds and time.perf_counter() < end:
                turn.append(once(runner))
            taken += turn[1:] or turn  # The first call of a turn warms the caches.
    best: dict[str, Timing] = {}
    for (name, _), taken in zip(runners, samples, strict=True):
        timing = Timing(*map(statistics.median, zip(*taken, strict=True)))
        if name not in best or timing.seconds < best[name].seconds:
            best[name] = timing
    return best


@functools.cache
def machine_rates() -> tuple[float, float]:
    """FLOPs a second in a large product, and bytes a second read and written in a large copy."""
    import torch

    square, source, target = torch.randn(1536, 1536), torch.ones(2**24), torch.zeros(2**24)
    on_device = jax.device_put(square.numpy())
    timings = alternate(
        [
            ("product", lambda: [square @ square]),
            ("product", lambda: [(on_device @ on_device).block_until_ready()]),
            ("copy", lambda: [target.copy_(source)]),
        ]
    )
    return 2 * 1536**3 / timings["product"].seconds, 2 * target.nbytes / timings["copy"].seconds


def measure(work: Workload, *, step: bool, brief: bool) -> Result:
    """`brief` leaves out the columns that are neither jdnn's default nor a peer."""
    ours = JaxRunner(work, work.call, step)
    start = time.perf_counter()
    ours()
    first_call = time.perf_counter() - start
    expected = ours.channels_first()

    runners: list[tuple[str, Runner]] = [(JDNN, ours)]
    if not brief:
        first = functools.partial(work.call, layout="channels_first")
        runners.append((CHANNELS_FIRST, JaxRunner(work, first, step, last=False)))
        runners.append((XLA, ours.calling(functools.partial(work.call, implementation="xla"))))
        if work.builtin:
            runners.append((BUILTIN, ours.calling(work.builtin)))
    if work.torch:
        backward = {"gradients": work.gradients, "cotangent": cotangent(work)} if step else {}
        for last in (False, True):
            runner = torch_runner(work.torch, work.arrays, channels_last=last, **backward)
            runners.append(("PyTorch", runner))
    if not step:
        runners += [(name, make()) for name, make in work.peers]
    for name, runner in runners[1:]:
        check_agreement(name, runner, expected, work.tolerance)

    flops, bandwidth = machine_rates()
    moved = sum(array.nbytes for array in jax.tree.leaves((ours.args, ours())))
    floor = max(work.flops * (3 if step else 1) / flops, moved / bandwidth)
    return Result(alternate(runners), first_call, ours.temporary_bytes(), floor)
