"""Train a PyTorch module's weights in place with dlbridge's tape, then evaluate it in PyTorch."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import dlbridge as dl
import dlbridge.ops as xp

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype(np.float32)
train_x, test_x, train_y, test_y = train_test_split(images, labels, random_state=0, stratify=labels)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 10))
weights = w1, b1, w2, b2 = [dl.Variable(p.detach()) for p in model.parameters()]  # no copies


def cross_entropy(x, y):
    logits = xp.tanh(x @ w1.T + b1) @ w2.T + b2
    logits = logits - dl.stop_gradient(xp.max(logits, axis=1, keepdims=True))
    right = xp.take_along_axis(logits, y[:, None], axis=1)[:, 0]
    return xp.mean(xp.log(xp.sum(xp.exp(logits), axis=1)) - right)


def accuracy():
    with torch.no_grad():
        return (model(dl.to(test_x, "torch")).argmax(1).numpy() == test_y).mean()


print(f"held-out accuracy in PyTorch before: {accuracy():.1%}")
random = np.random.default_rng(0)
for _ in range(30):
    for batch in np.array_split(random.permutation(len(train_x)), 40):
        with dl.GradientTape() as tape:
            loss = cross_entropy(train_x[batch], train_y[batch])
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.3 * gradient)
print(f"held-out accuracy in PyTorch after: {accuracy():.1%}")
