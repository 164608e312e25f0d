"""Races one program, plain and accelerated, against its peers."""

import dataclasses
import statistics
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

import jdnn
from benchmarks import measure
from benchmarks.peers import Runner
from benchmarks.whole.program import Program
from benchmarks.workload import normal

PLAIN, JDNN, TORCH, OPENVINO, COMPILED = "Plain JAX", "jdnn", "PyTorch", "OpenVINO", "torch.compile"


class JaxRunner:
    """Compiles on its first call, and keeps the executable. A step donates its state."""

    def __init__(self, function: Callable[..., Any], program: Program):
        self.jitted = jax.jit(function, donate_argnums=(0,) if program.trains else ())
        self.trains, self.compiled = program.trains, None
        self.start(program.args)

    def start(self, args: tuple[Any, ...]) -> None:
        """Takes copies of these arguments for the next call."""
        self.args = jax.block_until_ready(jax.device_put(jax.tree.map(np.array, args)))

    def __call__(self) -> Any:
        self.compiled = self.compiled or self.jitted.lower(*self.args).compile()
        results = jax.block_until_ready(self.compiled(*self.args))
        if self.trains:
            self.args = results[0], *self.args[1:]
        return results


@dataclasses.dataclass
class Result:
    """Each contender's seconds to its first result, and its timing in each run."""

    first: dict[str, float]
    runs: list[dict[str, measure.Timing]]

    @property
    def medians(self) -> dict[str, measure.Timing]:
        return {
            name: measure.median([run[name] for run in self.runs if name in run])
            for name in self.runs[0]
        }

    def ratio(self, peers: Collection[str]) -> float | None:
        """The fastest peer's time over jdnn's, if both ran."""
        ran = self.runs[-1].keys() & peers
        if not ran or JDNN not in self.first:
            return None
        return statistics.median(
            min(run[name].seconds for name in ran) / run[JDNN].seconds for run in self.runs
        )


def first_result(runner: Runner) -> tuple[float, Any]:
    """The seconds of a first call that finds nothing traced or compiled, and its results."""
    jax.clear_caches()
    timing, results = measure.once(runner)
    return timing.seconds, results


def race(program: Program, contenders: Collection[str], runs: int, turn_seconds: float) -> Result:
    first, ours, results = {}, {}, {}
    for name in (PLAIN, JDNN):
        if name in contenders:
            function = jdnn.accelerate(program.function) if name == JDNN else program.function
            ours[name] = JaxRunner(function, program)
            first[name], returned = first_result(ours[name])
            results[name] = _parts(program, returned)
    if len(ours) == 2:
        _check(results[JDNN], results[PLAIN], _parts(program, _nudged(program, ours[PLAIN])))

    peers = [(peer.name, peer.make()) for peer in program.peers if peer.name in contenders]
    for name, runner in peers:
        if name == COMPILED:
            first[name] = first_result(runner)[0]
        else:
            runner()
    racing, timings = [*ours.items(), *peers], []
    for _ in range(runs):
        timings.append(measure.alternate(racing, turn_seconds=turn_seconds))
        if peers:  # Plain JAX is then in no ratio, and slow, so one run has to do.
            racing = [(name, runner) for name, runner in racing if name != PLAIN]
    return Result(first, timings)


def _parts(program: Program, results: Any) -> list[np.ndarray]:
    """The results as a few vectors. Of a state, it is each part's change that counts."""

    def vector(tree: Any) -> np.ndarray:
        return np.concatenate([np.ravel(a).astype(np.float32) for a in jax.tree.leaves(tree)])

    if not program.trains:
        return list(map(vector, jax.tree.leaves(results)))
    state, loss = results
    pairs = zip(state, program.args[0], strict=True)
    return [
        vector(loss),
        *(vector(new) - vector(old) for new, old in pairs if jax.tree.leaves(new)),
    ]


def _nudged(program: Program, runner: JaxRunner) -> Any:
    """The results if x moves by a few units in the last place, as rounding might move it."""
    weights, x, *rest = program.args
    runner.start((weights, x * (1 + np.float32(1e-6) * normal(*x.shape, seed=5)), *rest))
    return runner()


def _check(results: list[np.ndarray], plain: list[np.ndarray], nudged: list[np.ndarray]) -> None:
    """An untrained network magnifies rounding, so the error is judged beside a nudge's effect."""

    def norm(vector: np.ndarray) -> float:
        return np.sqrt(np.square(vector).sum(dtype=np.float64))

    for k, (got, want, moved) in enumerate(zip(results, plain, nudged, strict=True)):
        error, allowed = norm(got - want), 1e-3 * norm(want) + 5 * norm(moved - want)
        if not error <= allowed:
            raise AssertionError(
                f"part {k} of the results, of norm {norm(want):.1e}, differs from plain JAX's by"
                f" {error:.1e}, where {allowed:.1e} is allowed"
            )
