"""A PyTorch network learns to throw, through a JAX ODE solver.

The network is given a target and chooses a launch velocity. JAX integrates the flight, with
gravity and drag, and the miss after one second is the loss.
"""

import jax
import jax.numpy as jnp
import torch
from jax.experimental.ode import odeint

import dlbridge as dl

GRAVITY = jnp.array([0.0, -9.81])


@dl.wrap("jax")
@jax.jit
def landing(launch, drag):
    def motion(state, time):
        _, velocity = state
        return velocity, GRAVITY - drag * velocity * jnp.linalg.norm(velocity, axis=1)[:, None]

    start = jnp.zeros_like(launch), launch
    positions, _ = odeint(motion, start, jnp.array([0.0, 1.0]), rtol=1e-4, atol=1e-4)
    return positions[-1]


def main():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.SiLU(), torch.nn.Linear(32, 2))
    optimiser = torch.optim.Adam(network.parameters(), 0.03)
    for step in range(401):
        targets = torch.rand(64, 2) * 4
        miss = (landing(network(targets), drag=0.1) - targets).norm(dim=1).mean()
        optimiser.zero_grad()
        miss.backward()
        optimiser.step()
        optimiser.param_groups[0]["lr"] *= 0.99
        if step % 100 == 0:
            print(f"step {step:3}: mean miss {miss.item():.3f} m")


if __name__ == "__main__":
    main()
