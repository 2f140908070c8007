"""A PyTorch trainer publishes its weights once. A JAX process and a NumPy process read each update,
with no copy.

All three meet at a barrier before and after each reading, so nobody reads during a write.
Needs: Linux, and pip install torch jax
"""

import multiprocessing

import numpy as np

import dlbridge as dl

ROUNDS, STEPS = 3, 10
X = np.random.default_rng(0).standard_normal((256, 16), np.float32)
Y = X.sum(1, keepdims=True) + 1


def loss(weights):
    return ((X @ weights["weight"].T + weights["bias"] - Y) ** 2).mean()


def read(framework, shared, barrier, reports):
    evaluate = loss
    if framework == "jax":
        import jax

        evaluate = jax.jit(loss)
    for _ in range(ROUNDS):
        barrier.wait()  # the trainer has stopped writing
        # JAX takes an array to be constant, and reads it later. So it gets new arrays in each
        # round, float() waits for the result, and the arrays are gone before the next write.
        value = float(evaluate(dl.to(shared, framework, copy=False)))
        reports.put((framework, value))
        barrier.wait()  # the trainer may write again


def train():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(16, 1)
    shared = dl.share(model.state_dict())  # the only copy
    for name, weight in model.state_dict(keep_vars=True).items():
        weight.data = dl.to(shared[name], "torch", copy=False)  # it now trains there
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05)
    x, y = dl.to((X, Y), "torch")

    context = multiprocessing.get_context("spawn")  # JAX does not survive a fork
    barrier, reports = context.Barrier(3, timeout=120), context.SimpleQueue()
    readers = [
        context.Process(target=read, args=(framework, shared, barrier, reports))
        for framework in ("jax", "numpy")
    ]
    for reader in readers:
        reader.start()
    for _ in range(ROUNDS):
        for _ in range(STEPS):
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimiser.step()
        barrier.wait()
        barrier.wait()
        losses = {"torch": torch.nn.functional.mse_loss(model(x), y).item()}
        losses |= sorted(reports.get() for _ in readers)
        print("loss in", ", ".join(f"{name} {value:.4f}" for name, value in losses.items()))
    for reader in readers:
        reader.join()


if __name__ == "__main__":
    train()
