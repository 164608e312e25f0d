import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
# Most of the suite's time is XLA's code generation. This leaves its rewrites, and jdnn's kernels,
# as they are. Tests that take the fixture `optimised` run with everything on.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")

hypothesis.settings.register_profile("jdnn", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("jdnn")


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
