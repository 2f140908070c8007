"""Train a classifier on handwritten digits, streamed from Parquet, in PyTorch and then in JAX.

Each loop runs under an audit, which lists every copy between the decoder and the training step.
Needs: pip install torch jax pyarrow scikit-learn
"""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.datasets import load_digits

import dlbridge as dl

EPOCHS, BATCH_SIZE, RATE = 15, 100, 1.0


def write_digits(folder):
    """Two files to train on, the first of which ends within a batch, and one to test on."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = (digits.images[order] / 16).astype(np.float32)
    labels = digits.target[order].astype(np.int32)
    table = pa.table({"image": dl.to(images, "pyarrow"), "label": labels})
    (folder / "train").mkdir()
    pq.write_table(table[:1450], folder / "train/0.parquet")
    pq.write_table(table[1450:1500], folder / "train/1.parquet")
    pq.write_table(table[1500:], folder / "test.parquet")


def train_in_pytorch(folder):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    optimiser = torch.optim.SGD(model.parameters(), lr=RATE)
    for _ in range(EPOCHS):
        for batch in dl.pipeline.batches(folder / "train", to="torch", batch_size=BATCH_SIZE):
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"].long())
            loss.backward()
            optimiser.step()
    (test,) = dl.pipeline.batches(folder / "test.parquet", to="torch")
    return (model(test["image"]).argmax(1) == test["label"]).float().mean().item()


def train_in_jax(folder):
    def logits(weights, images):
        return jnp.tensordot(images, weights["w"]) + weights["b"]

    def loss(weights, batch):
        scores = jax.nn.log_softmax(logits(weights, batch["image"]))
        return -jnp.take_along_axis(scores, batch["label"][:, None], axis=1).mean()

    @jax.jit
    def step(weights, batch):
        return jax.tree.map(lambda w, g: w - RATE * g, weights, jax.grad(loss)(weights, batch))

    weights = {"w": jnp.zeros((8, 8, 10)), "b": jnp.zeros(10)}
    for _ in range(EPOCHS):
        for batch in dl.pipeline.batches(folder / "train", to="jax", batch_size=BATCH_SIZE):
            weights = step(weights, batch)
    (test,) = dl.pipeline.batches(folder / "test.parquet", to="jax")
    return (logits(weights, test["image"]).argmax(1) == test["label"]).mean().item()


def main():
    with tempfile.TemporaryDirectory() as name:
        write_digits(Path(name))
        for title, train in (("PyTorch", train_in_pytorch), ("JAX", train_in_jax)):
            with dl.audit() as log:
                accuracy = train(Path(name))
            print(f"{title}: accuracy {accuracy:.1%}, {len(log.copies)} copies in {EPOCHS} epochs")
            for line in dict.fromkeys(map(str, log.copies)):
                print(f"  each epoch: {Path(line).name}")


if __name__ == "__main__":
    main()
