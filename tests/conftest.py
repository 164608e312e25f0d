import gc
import math

import hypothesis
import jax
import pytest

from tests.forcing import forced_schedules_must_run

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
if jax.default_backend() == "gpu":  # Its default is TF32, which no float32 tolerance allows.
    jax.config.update("jax_default_matmul_precision", "highest")
# Most of the suite's time is XLA's code generation. This leaves its rewrites, and jdnn's kernels,
# as they are. Tests that take the fixture `optimised` run with everything on.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
# Tracing makes millions of objects that live long, and Python's default would scan them often.
gc.set_threshold(100_000, 20, 100)

hypothesis.settings.register_profile("jdnn", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("jdnn")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with forced_schedules_must_run():
        return (yield)


@pytest.fixture(scope="module")
def optimised():
    """XLA's optimisations as users have them. JAX's caches do not tell the two settings apart."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_programs():
    """Thousands of live executables would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _share_kernels(request, tmp_path_factory):
    """Many tests call the same kernels, so one run's tests and workers share them on disk.

    A test that patches a constant builds its own, since the cache's key cannot see that.
    """
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if hasattr(request.config, "workerinput") else own
    jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)  # Kernels only.
    jax.config.update("jax_compilation_cache_dir", str(shared / "cache"))
    jax.config.update("jax_enable_compilation_cache", "monkeypatch" not in request.fixturenames)
