import jax
import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def quick_xla():
    """These tests compile hundreds of tiny programs, and run each once."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True, scope="module")
def one_torch_thread():
    """On a busy machine its threads spin for each other, and small ops take ten times longer."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
