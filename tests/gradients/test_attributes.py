"""A module's plain attributes, which compiled code reads when it runs."""

import jax
import pytest
import tensorflow as tf
import torch

import dlbridge as dl
from tests.gradients.kits import assert_close, values

X = values(2, 3)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Adapted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.enabled, self.scale, self.names, self.calls = True, 2.0, ["first"], 0

    def forward(self, x):
        self.calls += 1
        return x * self.scale if self.enabled else x


@pytest.mark.filterwarnings("always::RuntimeWarning")
@pytest.mark.parametrize("training", [None, False])
@pytest.mark.parametrize(("name", "value"), [("enabled", False), ("scale", 3.0), ("names", ["b"])])
@pytest.mark.parametrize("compiler", [jax.jit, tf.function])
def test_attribute_that_is_set_for_the_trace_alone_warns(compiler, name, value, training):
    module = Adapted()
    wrapped = dl.wrap(torch.nn.Sequential(module), "torch", training=training)

    def step(x):
        old = getattr(module, name)
        setattr(module, name, value)
        y = wrapped(x)
        setattr(module, name, old)
        return y

    with pytest.warns(RuntimeWarning, match=f"Adapted.{name} was"):
        dl.to(compiler(step)(tf.constant(X) if compiler is tf.function else X), "numpy")


def test_attribute_that_is_set_inside_the_function_takes_effect():
    module = Adapted()

    def disabled(x):
        module.enabled = False
        y = module(x)
        module.enabled = True
        return y

    plain, other = dl.wrap(module, "torch"), dl.wrap(disabled, "torch")
    assert_close(jax.jit(lambda x: plain(other(plain(x))))(X), 4 * X)


def test_attribute_that_is_set_between_steps_is_followed():
    module = Adapted()
    step = jax.jit(dl.wrap(module, "torch"))
    assert_close(step(X), 2 * X)
    module.scale = 5.0
    assert_close(step(X), 5 * X)
