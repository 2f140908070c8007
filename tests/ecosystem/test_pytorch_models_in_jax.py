"""Pretrained PyTorch models trained by optax, against the same steps in PyTorch."""

import copy

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.torch
import torch
import transformers

import dlbridge as dl
from tests.gradients.conftest import one_torch_thread, quick_xla  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::dlbridge.CapturedParameterWarning")
STEPS, RATE, MOMENTUM = 3, 0.01, 0.9


def train_in_pytorch(model, loss, batches):
    optimiser = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)
    for step, batch in enumerate(batches):
        torch.manual_seed(step)
        optimiser.zero_grad()
        loss(model, *map(torch.tensor, batch)).backward()
        optimiser.step()
    return model.state_dict()


def train_in_jax(model, loss, batches, prepare, **options):
    apply, parameters, state = dl.as_function(model, "jax", stateful=True, **options)
    optimiser = optax.sgd(RATE, MOMENTUM)

    @prepare
    def train(parameters, state, moments, key, batch):
        def objective(parameters):
            states = []

            def call(*args, **kwargs):
                result, new = apply(parameters, state, key, *args, **kwargs)
                states.append(new)
                return result

            return loss(call, *batch), states[0]

        gradients, state = jax.grad(objective, has_aux=True)(parameters)
        updates, moments = optimiser.update(gradients, moments)
        return optax.apply_updates(parameters, updates), state, moments

    moments = optimiser.init(parameters)
    for step, batch in enumerate(batches):
        batch = [jnp.array(x) for x in batch]
        parameters, state, moments = train(parameters, state, moments, jax.random.key(step), batch)
    return {**parameters, **state}


def assert_trains_alike(model, loss, batches, prepare=jax.jit, **options):
    start = copy.deepcopy(model.state_dict())
    found = train_in_jax(model, loss, batches, prepare, **options)
    assert all(torch.equal(x, start[name]) for name, x in model.state_dict().items())
    expected = train_in_pytorch(model, loss, batches)
    moved = 0
    for name, x in found.items():
        change = (expected[name] - start[name]).abs().max().item()
        assert np.abs(x - expected[name].numpy()).max() <= 0.01 * change + 1e-6, name
        moved += change > 1e-4
    assert moved > len(found) / 2


def tokens(step):
    return np.random.default_rng(step).integers(1000, 1100, (2, 8))


@pytest.mark.parametrize(("reentrant", "prepare"), [(False, jax.jit), (True, lambda f: f)])
def test_minilm_with_dropout_and_gradient_checkpointing(reentrant, prepare):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, num_hidden_layers=2).train()
    model.resize_token_embeddings(1100)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    mask = np.arange(8) < np.array([[8], [5]])

    def loss(model, ids, mask):
        first, second = model(input_ids=ids, attention_mask=mask).last_hidden_state.mean(1)
        return ((first - second) ** 2).sum() / 10

    assert_trains_alike(model, loss, [(tokens(step), mask) for step in range(STEPS)], prepare)


@pytest.fixture(scope="module")
def gpt():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=2)
    model.resize_token_embeddings(1100)
    return model


def test_distilgpt2_with_its_own_loss_and_tied_weights(gpt):
    def loss(model, ids):
        return model(input_ids=ids, labels=ids).loss / 100

    batches = [(tokens(step),) for step in range(STEPS)]
    assert_trains_alike(copy.deepcopy(gpt).train(), loss, batches, integers="int64")


def test_default_call_under_jit_gives_the_output_class_and_a_cache_to_go_on_from(gpt):
    apply, parameters = dl.as_function(gpt, "jax")
    ids = tokens(0)
    expected = gpt(torch.tensor(ids))

    @jax.jit
    def decode(parameters, ids):
        first = apply(parameters, input_ids=ids[:, :-1])
        assert type(first) is type(expected)
        assert type(first.past_key_values) is type(expected.past_key_values)
        return apply(
            parameters, input_ids=ids[:, -1:], past_key_values=first.past_key_values
        ).logits

    found = decode(parameters, ids)
    np.testing.assert_allclose(found, expected.logits[:, -1:].detach(), rtol=1e-3, atol=1e-3)
    with pytest.raises(dl.BridgeError, match='integers="int64"'):
        jax.jit(lambda ids: apply(parameters, input_ids=ids, labels=ids).loss)(ids)


def resnet18():
    """timm's weights in transformers' class: timm itself needs torchvision, whose wheel on PyPI
    does not load beside the CPU build of PyTorch."""
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    file = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    weights = safetensors.torch.load_file(file)
    names = {
        "resnet.embedder.embedder.convolution": "conv1",
        "resnet.embedder.embedder.normalization": "bn1",
        **{f"resnet.encoder.stages.{n}.layers": f"layer{n + 1}" for n in range(4)},
        **{f"layer.{n}.convolution": f"conv{n + 1}" for n in range(2)},
        **{f"layer.{n}.normalization": f"bn{n + 1}" for n in range(2)},
        "shortcut.convolution": "downsample.0",
        "shortcut.normalization": "downsample.1",
        "classifier.1": "fc",
    }

    def in_timm(name):
        for theirs, timms in names.items():
            name = name.replace(theirs, timms)
        return name

    model.load_state_dict({name: weights[in_timm(name)] for name in model.state_dict()})
    return model


def test_resnet18_with_batch_norm():
    rng = np.random.default_rng(0)
    batches = [(rng.standard_normal((4, 3, 40, 40), np.float32),) for _ in range(STEPS)]

    def loss(model, images):
        return (model(images).logits[:, :10] ** 2).mean() / 100

    assert_trains_alike(resnet18().train(), loss, batches)
