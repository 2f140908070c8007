"""A module that keeps a tensor, with its history, from one call to the next."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

import dlbridge as dl
from tests.gradients.kits import assert_close, values

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
STEPS = values(4, 3)


class Leaky(nn.Linear):
    def __init__(self, read, is_buffer=True):
        torch.manual_seed(0)
        super().__init__(3, 3)
        self.read = read
        (self.register_buffer if is_buffer else self.__setattr__)("hidden", torch.zeros(3))

    def forward(self, x):
        self.hidden = 0.9 * self.read(self.hidden) + super().forward(x)
        return self.hidden.sin().sum()


def unrolled(apply):
    return jax.grad(lambda p: sum(apply(p, x) for x in STEPS))


def scanned(apply):
    return jax.grad(lambda p: jax.lax.map(lambda x: apply(p, x), STEPS).sum())


def native(module):
    sum(map(module, torch.tensor(STEPS))).backward()
    return {name: x.grad for name, x in module.named_parameters()}


@pytest.mark.parametrize(
    ("gradient", "is_buffer"),
    [(unrolled, True), (unrolled, False), (lambda f: jax.jit(unrolled(f)), True), (scanned, True)],
    ids=["buffer", "attribute", "jit", "scan"],
)
def test_gradient_that_would_flow_to_an_earlier_call_is_refused(gradient, is_buffer):
    apply, parameters = dl.as_function(Leaky(lambda h: h, is_buffer), "jax")
    with pytest.raises(Exception, match="tensor module.hidden.*stateful=True"):
        jax.block_until_ready(gradient(apply)(parameters))


@pytest.mark.parametrize("gradient", [unrolled, scanned])
@pytest.mark.parametrize("read", [torch.detach, torch.zeros_like])
def test_tensor_whose_history_is_not_read_again(read, gradient):
    apply, parameters = dl.as_function(Leaky(read), "jax")
    assert_close(gradient(apply)(parameters), native(Leaky(read)))


def test_state_carries_the_gradient():
    apply, parameters, state = dl.as_function(Leaky(lambda h: h), "jax", stateful=True)

    def loss(parameters):
        _, ys = jax.lax.scan(lambda s, x: apply(parameters, s, None, x)[::-1], state, STEPS)
        return jnp.sum(ys)

    assert_close(jax.grad(loss)(parameters), native(Leaky(lambda h: h)))


@pytest.mark.parametrize("prepare", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_loss_that_a_module_keeps_does_not_keep_the_graphs_of_old_steps(prepare):
    activations = []

    class Keeping(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x).exp()
            activations.append(weakref.ref(hidden.untyped_storage()))
            self.penalty = hidden.sum()
            return self.penalty * 2

    apply, parameters = dl.as_function(Keeping(3, 3), "jax")
    step = prepare(jax.grad(apply))
    for _ in range(12):
        step(parameters, STEPS)
    gc.collect()
    assert sum(x() is not None for x in activations) <= 3
