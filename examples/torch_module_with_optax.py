"""A PyTorch module, with batch norm and dropout, trained by optax under jax.jit."""

import jax
import numpy as np
import optax
import torch

import dlbridge as dl


def spirals(count, seed):
    """Three classes that no line separates."""
    rng = np.random.default_rng(seed)
    labels, radius = rng.integers(3, size=count), rng.uniform(0.2, 1, count)
    angle = 2 * np.pi * labels / 3 + 4 * radius + rng.normal(0, 0.15, count)
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return points.astype(np.float32), labels.astype(np.int32)


def main():
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Linear(2, 64),
        torch.nn.BatchNorm1d(64),
        torch.nn.ReLU(inplace=True),
        torch.nn.Dropout(0.1),
        torch.nn.Linear(64, 3),
    )
    apply, parameters = dl.as_function(module, "jax")
    optimiser = optax.adam(0.02)

    def loss(parameters, points, labels):
        logits = apply(parameters, points)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def train(parameters, state, points, labels):
        value, gradients = jax.value_and_grad(loss)(parameters, points, labels)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, value

    state = optimiser.init(parameters)
    for step in range(301):
        parameters, state, value = train(parameters, state, *spirals(128, seed=step))
        if step % 100 == 0:
            print(f"step {step:3}: loss {value:.3f}")

    module.load_state_dict(
        dl.to(parameters, "torch"), strict=False
    )  # the buffers are there already
    points, labels = dl.to(spirals(1000, seed=1000), "torch")
    accuracy = (module.eval()(points).argmax(1) == labels).float().mean()
    print(f"held-out accuracy, in PyTorch: {accuracy:.3f}")


if __name__ == "__main__":
    main()
