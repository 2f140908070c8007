"""A jitted step whose argument is still being computed cannot race with its caller."""

import time

import jax
import jax.numpy as jnp
import pytest
import torch

import dlbridge as dl

late = jax.jit(lambda x: (x @ x @ x)[:2, :3] * 0 + 1)
LARGE = jnp.ones((600, 600))


class Slow(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.02)
        return torch.nn.functional.dropout(super().forward(x), training=self.training)


def scanned(apply):
    body = lambda carry, _: (carry, apply(*carry))  # noqa: E731
    return lambda *args: jax.lax.scan(body, args, length=1)[1]


@pytest.mark.parametrize("compiler", [jax.jit, scanned])
@pytest.mark.parametrize("draws", [False, True], ids=["fast dispatch", "with effects"])
def test_step_is_done_when_it_returns(compiler, draws):
    apply, parameters = dl.as_function(Slow(3, 3).train(draws), "jax")
    step = compiler(apply)
    for _ in range(3):
        assert step(parameters, late(LARGE)).is_ready()
        with jax.debug_nans(True):  # which replaces the hook that waits
            pass


def test_only_a_call_that_draws_or_has_state_has_an_effect():
    x, module = jnp.ones((2, 3)), Slow(3, 3)
    pure, parameters, state = dl.as_function(module, "jax", stateful=True)
    assert not jax.make_jaxpr(pure)(parameters, state, jax.random.key(0), x).effects
    for training in (False, True):
        apply, _ = dl.as_function(module, "jax", training=training)
        assert bool(jax.make_jaxpr(apply)(parameters, x).effects) == training


def test_module_never_holds_the_parameters_of_a_call():
    module, seen = torch.nn.Linear(3, 3), []
    own = module.weight
    look = iter(lambda: seen.append(module.weight is own), 0)  # which no replica can rebuild
    module.register_forward_hook(lambda *unused: next(look))
    apply, parameters = dl.as_function(module, "jax")
    apply(parameters, jnp.ones(3))
    assert seen == [True]


def test_error_in_one_step_leaves_the_next_alone():
    def picky(x):
        assert x.min() > 0, "not positive"
        return torch.rand_like(x)

    step = jax.jit(dl.wrap(picky, "torch"))
    for _ in range(2):
        with pytest.raises(Exception, match="not positive"):
            step(-late(LARGE))
        assert step(late(LARGE)).shape == (2, 3)
