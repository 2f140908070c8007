"""What `as_module(model)` makes of the less usual parts of a model."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch.utils.checkpoint import checkpoint

import dlbridge as dl
from tests.gradients.kits import assert_close, leaf, values

X = values(4, 3)


class Scaled(nnx.Module):
    def __init__(self):
        self.weight, self.scale = nnx.Param(jnp.ones(3)), nnx.Param(2.0)
        self.calls = nnx.Variable(0)

    def __call__(self, x, settings=None):
        self.calls.set_value(self.calls.get_value() + 1)
        y = x * self.weight[...] * self.scale.get_value() * self.calls.get_value()
        return y if settings is None else y / settings.temperature


def test_nnx_variables_that_hold_python_numbers():
    layer, model = dl.as_module(Scaled()), Scaled()
    assert_close(layer(torch.tensor(X)), model(X))
    layer(torch.tensor(X)).sum().backward()
    assert_close(layer.scale.grad, nnx.grad(lambda model: model(X).sum())(model)["scale"][...])
    assert layer.calls == 2


def test_argument_whose_attributes_change_is_not_compiled_in():
    class Settings:
        pass

    layer, model, settings = dl.as_module(Scaled()), Scaled(), Settings()
    for temperature in (1.0, 3.0):
        settings.temperature = temperature
        assert_close(layer(torch.tensor(X), settings), model(X, settings))


def test_nnx_parameter_that_the_model_overwrites_warns():
    class Shifted(nnx.Linear):
        def __call__(self, x):
            self.bias[...] = x.mean(0)
            return super().__call__(x)

    with pytest.warns(RuntimeWarning, match="changes its parameter bias"):
        dl.as_module(Shifted(3, 3, rngs=nnx.Rngs(0)))(torch.tensor(X))


def test_rngs_that_a_checkpoint_cannot_put_back_warn():
    layer, rngs = dl.as_module(nnx.Dropout(0.5)), nnx.Rngs(0)
    y = checkpoint(lambda x: layer(x, rngs=rngs), leaf(X), use_reentrant=False)
    with pytest.warns(RuntimeWarning, match="other random numbers"):
        y.sum().backward()


def test_stateful_rnn_of_keras_carries_its_state():
    import keras

    keras.utils.set_random_seed(0)
    recurrent = keras.layers.SimpleRNN(2, stateful=True)
    model = keras.Sequential([keras.Input((1, 3), batch_size=4), recurrent])
    layer, x = dl.as_module(model), X[:, None]
    found = [layer(torch.tensor(x)) for _ in range(2)]
    assert_close(found, [model(x) for _ in range(2)])


def test_keras_layer_that_overwrites_its_kernel_warns():
    import keras

    layer = keras.layers.SpectralNormalization(keras.layers.Dense(2))
    layer.build(X.shape)
    with pytest.warns(RuntimeWarning, match="changes its parameter .*kernel"):
        dl.as_module(layer)(torch.tensor(X))


def test_keras_layer_that_updates_a_variable_of_its_closure_is_refused():
    import keras

    calls = keras.Variable(0.0, trainable=False)

    class Counting(keras.layers.Dense):
        def call(self, x):
            calls.assign_add(1.0)
            return super().call(x) * calls

    layer = Counting(2)
    layer.build(X.shape)
    with pytest.raises(RuntimeError, match="none of its layers holds"):
        dl.as_module(layer)(torch.tensor(X))


def test_keras_layer_casts_as_its_dtype_policy_says():
    import keras

    layer = keras.layers.Dense(2, dtype="mixed_bfloat16")
    expected = dl.to(layer(X), "torch")
    torch.testing.assert_close(dl.as_module(layer)(torch.tensor(X)), expected)


def keras_model():
    import keras

    layers = keras.layers
    recurrent = layers.SimpleRNN(2, stateful=True, dropout=0.5)
    inputs = keras.Input((3,), batch_size=4)
    return keras.Sequential([inputs, layers.Normalization(), layers.Reshape((1, 3)), recurrent])


def equinox_model():
    layers = eqx.nn.Linear(3, 3, key=jax.random.key(0)), eqx.nn.Dropout()
    return Rows(eqx.nn.Sequential(layers))


class Rows(eqx.Module):
    inner: eqx.Module

    def __call__(self, x, key):
        return jax.vmap(lambda row: self.inner(row, key=key))(x)


def test_part_of_a_model_in_another_mode_is_refused():
    layer = dl.as_module(nnx.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0))))
    layer.get_submodule("layers.0").eval()
    with pytest.raises(ValueError, match="layers.0 is in another mode"):
        layer(torch.tensor(X))
    assert_close(layer.eval()(torch.tensor(X)), X)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("make", [keras_model, equinox_model, Scaled])
def test_copy_of_a_module_computes_with_its_own_tensors(make, duplicate):
    layer = dl.as_module(make()).eval()
    twin = duplicate(layer)
    first = twin(torch.tensor(X))
    with torch.no_grad():
        for x in layer.parameters():
            x.mul_(0.5)
    twin.load_state_dict(layer.state_dict())
    for _ in range(2):
        results = [module(torch.tensor(X)) for module in (twin, layer)]
        assert_close(*results)
    assert not torch.allclose(first, results[0])
    (results[0].sum() + results[1].sum()).backward()
    assert_close([x.grad for x in twin.parameters()], [x.grad for x in layer.parameters()])


def test_keras_normalization_reads_the_buffers_of_the_module():
    import keras

    fresh, adapted = [keras.layers.Normalization(name="scale") for _ in range(2)]
    fresh.build(X.shape)
    adapted.adapt(X)
    layer = dl.as_module(fresh)
    layer.load_state_dict(dl.as_module(adapted).state_dict())
    assert_close(layer(torch.tensor(X)), adapted(X))
    assert_close(fresh(X), X)
