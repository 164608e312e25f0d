import re

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
# Most of the suite's time is XLA's code generation. This leaves its rewrites, and jdnn's kernels,
# as they are. `make stress` and the benchmarks run with everything on.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")

_SLOW = r"gpu\]|on_the_gpu|other_machines|aarch64|second_order.*xla|half_types|against_guard"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if re.search(_SLOW, item.name) and "values_and_gradients" not in item.name:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_programs():
    """Thousands of live executables would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
