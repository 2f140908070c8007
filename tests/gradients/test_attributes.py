"""A module's plain attributes, which compiled code reads when it runs."""

from unittest import mock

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
        self.scales = {"first": 1.0}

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


@pytest.mark.filterwarnings("always::RuntimeWarning")
def test_entry_of_a_dict_that_is_set_for_the_trace_alone_warns():
    module = Adapted()
    wrapped = dl.wrap(module, "torch")

    def step(x):
        with mock.patch.dict(module.scales, first=0.0):
            return wrapped(x)

    with pytest.warns(RuntimeWarning, match=r"scales\['first'\] was 0.0"):
        jax.block_until_ready(jax.jit(step)(X))


@pytest.mark.filterwarnings("always::RuntimeWarning")
@pytest.mark.parametrize("is_same_module", [False, True])
def test_attribute_that_a_run_has_once_set_still_warns(is_same_module):
    module = Adapted()
    other = module if is_same_module else Adapted()
    with other.register_forward_hook(lambda *unused: setattr(other, "names", ["second"])):
        dl.wrap(other, "torch")(X)
    wrapped = dl.wrap(module, "torch")

    def step(x):
        module.names = ["third"]
        y = wrapped(x)
        module.names = ["second"]
        return y

    with pytest.warns(RuntimeWarning, match="Adapted.names was"):
        jax.block_until_ready(jax.jit(step)(X))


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
