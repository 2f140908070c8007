"""Run by test_example.py: each framework trains through the C kernel and through its own ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import tensorflow as tf
import torch
from rms_norm import forward, rms_norm

import dlbridge as dl

X, GOAL = np.random.default_rng(0).standard_normal((2, 4, 3, 8), np.float32)
START, STEPS, RATE = (np.eye(8, dtype="f4"), np.ones(8, "f4")), 10, 0.1


def in_torch(norm):
    matrix, weight = parameters = [torch.tensor(p, requires_grad=True) for p in START]
    optimiser = torch.optim.SGD(parameters, RATE)
    for _ in range(STEPS):
        optimiser.zero_grad()
        (norm(torch.tensor(X) @ matrix, weight) - torch.tensor(GOAL)).square().mean().backward()
        optimiser.step()
    return [p.detach() for p in parameters]


def in_jax(norm):
    def loss(parameters, x, goal):
        return ((norm(x @ parameters[0], parameters[1]) - goal) ** 2).mean()

    gradients, parameters = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0))), START
    for _ in range(STEPS):
        found = gradients(parameters, X, GOAL)
        parameters = jax.tree.map(lambda p, g: p - RATE * g.mean(0), parameters, found)
    return parameters


def in_tensorflow(norm):
    matrix, weight = parameters = [tf.Variable(p) for p in START]

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((norm(x @ matrix, weight) - GOAL) ** 2)
        for p, gradient in zip(parameters, tape.gradient(loss, parameters), strict=True):
            p.assign_sub(RATE * gradient)

    for _ in range(STEPS):
        step(tf.constant(X))
    return parameters


REFERENCES = {
    in_torch: lambda x, w: torch.nn.functional.rms_norm(x, (8,), w, 1e-6),
    in_jax: lambda x, w: x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w,
    in_tensorflow: lambda x, w: x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, True) + 1e-6) * w,
}

print(dl.get_include())
for train, reference in REFERENCES.items():
    for ours, theirs, start in zip(train(rms_norm), train(reference), START, strict=True):
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), atol=1e-5)
        assert abs(np.asarray(ours) - start).max() > 0.01
    print(train.__name__.removeprefix("in_"))

column = forward(pa.array([3, 4], pa.float32()), torch.ones(2))
np.testing.assert_allclose(column.to_pylist(), np.array([3, 4]) / 12.5**0.5, rtol=1e-6)
print("arrow")
