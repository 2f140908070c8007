import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_xla():
    """These tests compile hundreds of tiny programs, and run each once."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
