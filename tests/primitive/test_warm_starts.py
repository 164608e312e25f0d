"""Kernels on disk, beside JAX's persistent cache."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jdnn
from jdnn.pallas.llvm import CUDA, cache, compiled_call, origin, registry
from jdnn.primitive.cache_key import cache_key
from tests.support import HOST, cpu_only, normal, run_python

pytestmark = cpu_only

# Two sharded programs that differ only inside a kernel, and a gradient on one device.
START = """
import json, jax, numpy as np, jdnn
from jdnn.pallas.llvm import registry
jax.config.update("jax_num_cpu_devices", 2)
hits, built, compiled = [], [], registry._start_compiling
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
registry._start_compiling = lambda name, *rest: built.append(name) or compiled(name, *rest)
x = np.arange(6, dtype="f").reshape(2, 3, 1)
mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
results = [
    jax.jit(lambda x: jdnn.resample(x, 2, method="nearest", rounding=rounding))(sharded)
    for rounding in ("floor", "ceil")
]
results.append(jax.jit(jax.grad(lambda x: jdnn.resample(x, 6).sum()))(x))
values = [np.asarray(result).ravel().tolist() for result in results]
print(json.dumps([values, sum(hits), len(built)]))
"""
VALUES = [[0, 1, 3, 4], [1, 2, 4, 5], [2] * 6]


def start(folder):
    """How many programs came from JAX's cache, and whether any kernel was built."""
    values, hits, built = json.loads(
        run_python(
            START,
            JAX_COMPILATION_CACHE_DIR=str(folder),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY="1",
        )
    )
    assert values == VALUES
    return hits, built > 0


@pytest.mark.slow
def test_a_second_process_builds_nothing_and_a_third_mends_the_damage(tmp_path):
    assert start(tmp_path) == (0, True)
    assert start(tmp_path) == (3, False)
    for entry in (tmp_path / "jdnn").glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-9])
    hits, built = start(tmp_path)
    assert built and hits < 3  # XLA cannot load a sharded program without its kernels.


# Only the main thread is pinned, once XLA's have started, as OpenMP does it.
PINNED = """
import os, sys, jax, numpy as np, jdnn
from jdnn.pallas.cpu.device import Cpu
threads, compile = set(), Cpu.compile
Cpu.compile = lambda cpu, *launch: threads.add(cpu.threads) or compile(cpu, *launch)
jax.config.update("jax_num_cpu_devices", 2)
pin = lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
if sys.argv[1] == "process":
    pin()
mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
shard = lambda array: jax.device_put(array, jax.NamedSharding(mesh, jax.P("data")))
x = shard(np.ones((2, 600, 600, 4), "f"))
grid = np.random.default_rng(0).uniform(-0.9, 0.9, (2, 64, 64, 2)).astype("f")
(x + 1).block_until_ready()
pin()
gradient = jax.jit(jax.grad(lambda x, grid: jdnn.grid_sample(x, grid).sum()))(x, shard(grid))
assert threads == {1}  # A corrupt heap does not always show.
# Each point's weights add up to 1, and their centre is the point.
columns = np.asarray(gradient, np.float64).sum(1)
np.testing.assert_allclose(columns.sum(1), 64 * 64, rtol=1e-6)
centres = (grid[..., 0].astype(np.float64) * 300 + 299.5).sum((1, 2))
np.testing.assert_allclose(columns[..., 0] @ np.arange(600), centres, rtol=1e-6)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="pins threads")
def test_kernels_stored_by_a_pinned_thread_serve_a_pinned_process(tmp_path):
    for pinned in ("thread", "process"):
        run_python(PINNED, pinned, JAX_COMPILATION_CACHE_DIR=str(tmp_path))


KEY = """
import sys
sys.path.insert(0, sys.argv[1])
from jdnn.pallas.llvm import cache
assert cache.__file__.startswith(sys.argv[1])
print(cache.key())
"""


@pytest.mark.slow
def test_the_key_follows_the_source_wherever_it_lies(tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(Path(jdnn.__file__).parent, copy / "jdnn", symlinks=True)
    (copy / "jdnn/.#checks.py").symlink_to("an editor's lock")
    assert run_python(KEY, copy).strip() == cache.key()
    (copy / "jdnn/.#checks.py").unlink()
    assert run_python(KEY, shutil.make_archive(tmp_path / "a", "zip", copy)).strip() == cache.key()
    with (copy / "jdnn/pallas/loops.py").open("a") as source:
        source.write("# Another version.\n")
    assert run_python(KEY, shutil.make_archive(tmp_path / "b", "zip", copy)).strip() != cache.key()


@pytest.fixture
def folder(tmp_path):
    """conftest.py sets the cache anew for each test."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    return tmp_path / "jdnn"


def remembered(name, content):
    return cache.remembered(cache.entry("group", name), lambda: content)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"old", b"odd")),
        lambda path: shutil.copy(path.with_name("other"), path),
    ],
    ids=["empty", "half-written", "changed", "foreign"],
)
def test_a_bad_entry_is_rebuilt(folder, spoil):
    remembered("other", b"other"), remembered("name", b"old")
    assert remembered("name", b"unused") == b"old"
    spoil(folder / "group/name")
    assert cache.entries("group") == [b"other"]
    assert remembered("name", b"new") == remembered("name", b"unused") == b"new"


def test_many_writers_at_once(folder):
    content = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(remembered, "aaaabbbb" * 4, [content] * 32)) == {content}
    assert sorted(path.name for path in folder.glob("*/*")) == ["a", "b"]


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.touch()  # Permissions would not stop root.
    assert [remembered("name", b"first"), remembered("name", b"second")] == [b"first", b"second"]
    assert cache.entries("group") == []


@pytest.mark.parametrize(
    ("setting", "off"),
    [("jax_enable_compilation_cache", False), ("jax_compilation_cache_max_size", 0)],
)
def test_nothing_is_written_with_the_cache_off(folder, setting, off):
    before = jax.config.values[setting]
    jax.config.update(setting, off)
    try:
        assert remembered("name", b"content") == b"content"
    finally:
        jax.config.update(setting, before)
    assert not folder.exists()


@pytest.mark.parametrize("target", [HOST, CUDA], ids=["host", "cuda"])
def test_a_stored_kernel_serves_only_the_launch_that_it_was_built_for(folder, target):
    """All of these claim to be the same call."""
    traced = []

    def kernel(x, y):
        traced.append(None)
        y[0] = x[0].astype(y.dtype)

    def is_built(grid=(1,), argument=(4,), result=(4,), dtype=np.float32):
        launch = compiled_call(
            kernel, jax.ShapeDtypeStruct(result, dtype), grid=grid, target=target, name="copy"
        )
        traced.clear()
        jax.clear_caches()
        with origin.building_for("title", "group", "variant"):
            jax.eval_shape(launch, jax.ShapeDtypeStruct(argument, np.float32))
        registry.wait()
        return bool(traced)

    assert is_built() and not is_built()
    assert is_built(grid=(2,)) and is_built(argument=(2,))
    assert is_built(result=(2,)) and is_built(dtype=np.int32)
    assert not is_built(grid=(2,))


def test_the_key_sees_inside_a_rule():
    def key(height=4, **options):
        jax.clear_caches()
        traced = jax.make_jaxpr(lambda x, grid: jdnn.grid_sample(x, grid, **options))(
            normal(1, height, 12 // height, 2), normal(1, 2, 2, 2)
        )
        (call,) = _contractions(traced.jaxpr)
        return cache_key(call.params["call"], [v.aval for v in call.invars], "cpu", False)

    assert key() == key()
    others = key(height=3), key(align_corners=True), key(padding_mode="border")
    assert len({key(), *others}) == 4


def _contractions(jaxpr):
    yield from (eqn for eqn in jaxpr.eqns if "call" in eqn.params)
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from _contractions(inner)
