import copy
import itertools
import pickle
from functools import partial, reduce
from operator import getitem

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import dlbridge as dl
from tests.gradients.kits import assert_close, leaf, values

pytestmark = pytest.mark.filterwarnings("error::dlbridge.CapturedParameterWarning")
X = values(4, 3)


def test_module_as_a_function_with_tied_and_frozen_parameters():
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Tanh(), torch.nn.Linear(3, 3)
    )
    module[3].weight = module[0].weight
    module[0].bias.requires_grad_(False)
    twin = copy.deepcopy(module)
    apply, parameters = dl.as_function(module, "jax")
    assert list(parameters) == ["0.weight", "1.weight", "1.bias", "3.bias"]
    assert not dl.shares_memory(parameters["3.bias"], module[3].bias.detach())

    gradients = jax.jit(jax.grad(lambda p, x: (apply(p, x) ** 2).sum()))(parameters, X)
    twin(torch.tensor(X)).square().sum().backward()
    assert_close(gradients, {name: twin.get_parameter(name).grad for name in parameters}, 1e-3)
    assert_close(dict(module.state_dict()), dict(twin.state_dict()))


def test_parameters_that_do_not_fit_the_module():
    apply, parameters = dl.as_function(torch.nn.Linear(3, 1), "jax")
    with pytest.raises(dl.BridgeError, match="lack bias"):
        apply({"weight": parameters["weight"]}, jnp.array(X))
    with pytest.raises(dl.BridgeError, match="has no extra"):
        apply({**parameters, "extra": jnp.ones(1)}, jnp.array(X))
    with pytest.raises(dl.BridgeError, match=r"takes a torch\.nn\.Module"):
        dl.as_function(torch.sin, "jax")


def network(parameters, x):
    for layer in parameters["layers"]:
        x = jnp.tanh(x @ layer["w"] + layer["train"])
    return x[:, parameters["order"]]


def tree():
    layers = [{"w": jnp.array(values(3, 3, seed=n)), "train": jnp.zeros(3)} for n in (0, 1)]
    return {"layers": layers, "order": jnp.array([2, 0, 1])}


def test_function_as_a_module():
    parameters = tree()
    module = dl.as_module(network, parameters, "jax")
    names = ["order", "layers.0.w", "layers.0.train_", "layers.1.w", "layers.1.train_"]
    assert list(module.state_dict()) == names
    module(torch.tensor(X)).sum().backward()
    expected = jax.grad(lambda layers: network({**parameters, "layers": layers}, X).sum())
    found = jax.tree.map(lambda p: p.grad, module.parameter_tree()["layers"])
    assert_close(found, expected(parameters["layers"]))

    torch.optim.SGD(module.parameters(), 0.1).step()
    assert_close(parameters, tree())
    loaded = dl.as_module(network, tree(), "jax")
    loaded.load_state_dict(module.state_dict())
    for other in (loaded, copy.deepcopy(module)):
        assert torch.equal(other(torch.tensor(X)), module(torch.tensor(X)))
    assert module.double()(torch.tensor(X).double()).dtype == torch.float64


def test_module_is_pickled_and_keeps_tied_weights():
    module = pickle.loads(pickle.dumps(dl.as_module(tf.multiply, np.float32([2, 3]), tf)))
    assert module(torch.ones(2)).tolist() == [2, 3]
    weight = torch.ones(2)
    tied = dl.as_module(lambda p, x: p[0] * p[1] * x, [weight, weight], "jax")
    assert len(list(tied.parameters())) == 1


def test_module_under_inductor():
    module = dl.as_module(network, tree(), "jax")
    torch.compiler.reset()
    gradients = []
    for run in (module, torch.compile(module, fullgraph=True)):
        gradients.append(torch.autograd.grad(run(torch.tensor(X)).sum(), [*module.parameters()]))
    assert_close(*gradients)


def test_equal_leaves_of_an_immutable_framework_are_separate_parameters():
    for zeros, framework in [(jnp.zeros(2), "jax"), (tf.zeros(2), tf), (np.zeros(2, "f4"), "jax")]:
        module = dl.as_module(lambda p, x: p[0] + 2 * p[1] + x, [zeros, zeros], framework)
        module(torch.ones(2)).sum().backward()
        assert [p.grad.tolist() for p in module.parameters()] == [[1, 1], [2, 2]]


def test_batch_stats_are_buffers():
    tree = {"params": {"w": jnp.ones(2)}, "batch_stats": {"norm": {"mean": jnp.ones(2)}}}
    module = dl.as_module(lambda p, x: x, tree, "jax")
    assert list(dict(module.named_parameters())) == ["params.w"]
    assert list(dict(module.named_buffers())) == ["batch_stats.norm.mean"]


@pytest.mark.parametrize("tree", [{"n": jnp.arange(2)}, {"w": 1.5}, [object()]])
def test_tree_with_nothing_to_train_is_refused(tree):
    with pytest.raises(dl.BridgeError, match="nothing to train"):
        dl.as_module(lambda p, x: x, tree, "jax")


@pytest.mark.parametrize("prepare", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_checkpoint_frees_the_residuals_of_a_jax_layer(prepare):
    def deep(w, x):
        for _ in range(4):
            x = jnp.sin(x @ w)
        return x

    def held():
        return sum(x.shape == (37, 3) for x in jax.live_arrays())

    layer, x, found = dl.as_module(prepare(deep), jnp.eye(3), "jax"), leaf(values(37, 3)), []
    for run in (partial(checkpoint, layer, use_reentrant=False), layer):
        y = run(x).sum()
        found.append((held(), torch.autograd.grad(y, [x, layer.weight])))
    assert found[0][0] == 0 and found[1][0] >= 4
    assert_close(found[0][1], found[1][1])


def test_jax_layer_under_autocast_is_given_float32_if_it_cannot_mix_dtypes():
    convolve = lambda w, x: jax.lax.conv(x[None, None], w[None, None], (1, 1), "SAME")  # noqa: E731
    first, layer = torch.nn.Linear(3, 3), dl.as_module(convolve, jnp.ones((2, 2)), "jax")
    with torch.autocast("cpu", torch.bfloat16):
        hidden = first(torch.tensor(X))
        found = layer(hidden)
    assert hidden.dtype == torch.bfloat16
    assert torch.equal(found, layer(hidden.float()))
    found.sum().backward()
    assert first.weight.grad.any() and layer.weight.grad.dtype == torch.float32


class EveryOther(prune.BasePruningMethod):
    def compute_mask(self, t, default_mask):
        return default_mask * (torch.arange(t.shape[-1]) % 2)


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        partial(prune.l1_unstructured, amount=0.5),
        EveryOther.apply,
        torch.nn.utils.weight_norm,
        torch.nn.utils.spectral_norm,
        torch.nn.utils.parametrizations.weight_norm,
    ],
)
@pytest.mark.parametrize("path", [(), ("a", "b")])
def test_weight_that_is_computed_from_others(path, change):
    x, native = torch.tensor(values(4, 3)), torch.nn.Linear(3, 2, bias=False)
    weights = reduce(
        lambda tree, name: {name: tree}, ["weight", *path[::-1]], native.weight.detach()
    )

    def linear(weights, x):
        return x @ reduce(getitem, path, weights)["weight"].T

    layer = dl.as_module(linear, weights, "jax")
    for module, owner in (layer, reduce(getattr, path, layer)), (native, native):
        torch.manual_seed(0)
        change(owner, "weight")
        optimizer = torch.optim.SGD(module.parameters(), lr=0.05)
        for _ in range(3):
            optimizer.zero_grad()
            (module(x) - 1).square().mean().backward()
            optimizer.step()
    layer.eval(), native.eval()
    assert_close(linear(layer.parameter_tree(), x), native(x))
    assert_close(layer.train()(x), native.train()(x))


@pytest.mark.parametrize(
    "register",
    ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"],
)
def test_hook_on_a_submodule_is_refused(register):
    layer = dl.as_module(lambda p, x: x * p["a"]["w"], {"a": {"w": jnp.ones(3)}}, "jax")
    with pytest.raises(dl.BridgeError, match="only holds weights"):
        getattr(layer.a, register)(print)


@pytest.mark.parametrize("prepare", [lambda f: f, jax.jit, jax.checkpoint])
def test_gradient_hook_runs_if_it_is_linear(prepare):
    module = torch.nn.Linear(3, 2)
    apply, parameters = dl.as_function(module, "jax")
    gradient = jax.grad(prepare(lambda p: apply(p, X).sum() + apply(p, X).sum()))
    with module.bias.register_hook(lambda g: g * torch.tensor([1.0, 0.0])):
        assert gradient(parameters)["bias"].tolist() == [8, 0]
    module.bias.register_hook(lambda g: g.clamp(max=5))
    with pytest.raises(Exception, match="hook of bias is not linear"):
        gradient(parameters)


def test_parameter_is_replaced_wherever_the_module_refers_to_it():
    class Penalised(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.recurrent = torch.nn.Parameter(torch.ones(())), torch.nn.GRU(3, 2)
            self.listed, self.scaled = [self.weight], partial(torch.mul, self.weight)
            self.register_forward_hook(lambda module, inputs, y: y * self.weight)

        def forward(self, x):
            return self.scaled(self.recurrent(x)[0]).sum() + self.listed[0] ** 2

    apply, parameters = dl.as_function(Penalised(), "jax")
    parameters, twin = jax.tree.map(lambda w: w + 0.5, parameters), Penalised()
    twin.load_state_dict(dl.to(parameters, "torch"))
    twin(torch.tensor(X)).backward()
    for prepare in (lambda f: f, jax.jit, jax.checkpoint):
        found = jax.grad(prepare(apply))(parameters, X)
        assert_close(found, {name: x.grad for name, x in twin.named_parameters()}, 1e-3)


def test_parameter_that_is_reached_by_a_hidden_way_is_refused():
    module = torch.nn.Linear(3, 1)
    hidden = itertools.repeat(module.bias)
    module.register_forward_hook(lambda module, inputs, y: y + next(hidden))
    apply, parameters = dl.as_function(module, "jax")
    with pytest.raises(dl.BridgeError, match="reaches its own parameter bias"):
        apply(parameters, X)


def test_compiled_module_is_compiled_once():
    from torch._dynamo.testing import CompileCounter

    module, counter = torch.nn.Linear(3, 1), CompileCounter()
    module.forward = lambda x: x @ module.weight.T + module.bias
    module.compile(backend=counter)
    apply, parameters = dl.as_function(module, "jax")
    for scale in range(5):
        given = jax.tree.map(lambda w: w * scale, parameters)  # noqa: B023
        assert_close(apply(given, X), X @ given["weight"].T + given["bias"])
    assert counter.frame_count == 1


def test_parameter_that_forward_freezes_is_refused_with_the_way_out():
    class Freezing(torch.nn.Linear):
        def forward(self, x):
            self.bias.requires_grad_(False)
            return super().forward(x)

    apply, parameters = dl.as_function(Freezing(3, 1), "jax")
    with pytest.raises(RuntimeError, match="Leave that tensor out"):
        jax.grad(lambda p: apply(p, values(2, 3)).sum())(parameters)


def test_function_of_a_module_can_be_sent_to_another_process():
    apply, parameters = dl.as_function(torch.nn.Linear(3, 1), "jax")
    assert_close(pickle.loads(cloudpickle.dumps(apply))(parameters, X), apply(parameters, X))
