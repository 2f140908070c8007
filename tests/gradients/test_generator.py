"""Another thread that draws from PyTorch's generator while a run has borrowed it."""

import _thread
from concurrent.futures import Future

import jax
import pytest
import torch
from torch import nn

import dlbridge as dl
from tests.gradients.kits import values

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
X = values(4, 3)


def on_another_thread(function, *args):
    """As one of XLA's, it is unknown to `threading`."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    _thread.start_new_thread(run, ())
    return future.result()


class Interrupted(nn.Linear):
    """Another thread draws `others` numbers at the end of each call."""

    def __init__(self):
        super().__init__(3, 3)
        self.others = []

    def forward(self, x):
        y = nn.functional.dropout(super().forward(x))
        on_another_thread(torch.rand, len(self.others))
        return y


def test_replay_warns_of_draws_that_it_takes_back():
    module = Interrupted()
    apply, parameters = dl.as_function(module, "jax")
    y, pullback = jax.vjp(jax.jit(jax.checkpoint(lambda p: apply(p, X))), parameters)
    jax.block_until_ready(pullback(y))
    module.others.append(1)
    with pytest.warns(RuntimeWarning, match="another thread.*Interrupted.*block_until_ready"):
        jax.block_until_ready(pullback(y))


def test_run_with_a_key_warns_of_draws_that_it_takes_back():
    module = Interrupted()
    apply, parameters, state = dl.as_function(module, "jax", stateful=True)
    step = jax.jit(apply)
    for rows in (2, 4):
        jax.block_until_ready(step(parameters, state, 0, X[:rows]))
        torch.rand(1)
        on_another_thread(apply, parameters, state, 1, X[:rows])
    module.others.append(1)
    with pytest.warns(RuntimeWarning, match="another thread.*Interrupted.*block_until_ready"):
        on_another_thread(apply, parameters, state, 0, X)


def test_function_that_draws_more_with_some_keys_is_not_taken_for_another_thread():
    class Sampled(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.rand(torch.randint(1, 100, ())).mean()

    apply, parameters, state = dl.as_function(Sampled(3, 3), "jax", stateful=True)
    found = [on_another_thread(apply, parameters, state, seed, X)[0] for seed in range(5)]
    for seed, y in enumerate(found):
        torch.rand(1)
        assert (apply(parameters, state, seed, X)[0] == y).all()
