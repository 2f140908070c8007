"""The host's time for sharing 64×64 float32 on the device, against the target's own `from_dlpack`,
on default streams. On a real GPU, also 64 MB transfers of pinned memory against PyTorch's."""

import importlib
import itertools
import os

import numpy as np
import torch
from harness import Result, race, report

import dlbridge as dl

SIMULATED = "STAND_IN_KERNELS" in os.environ
MODULES = {"torch": "torch", "cupy": "cupy", "jax": "jax.numpy"}


def on_the_gpu():
    for name in MODULES:
        try:
            yield name, dl.to(np.ones((64, 64), np.float32), name, device="cuda") + 1
        except dl.BridgeError as error:
            print(f"{name} is left out: {error}")


def duel(case, ours, peer, theirs, target):
    times = race({"ours": ours, "theirs": theirs}, rounds=45, seconds=0.005)
    return Result(case, times["ours"], peer, times["theirs"], target, "simulated GPU" * SIMULATED)


def measure():
    for (source, x), (target, _) in itertools.permutations(on_the_gpu(), 2):
        native = importlib.import_module(MODULES[target]).from_dlpack
        yield duel(
            f"{source} → {target}",
            lambda x=x, target=target: dl.to(x, target),
            "`from_dlpack`",
            lambda x=x, native=native: native(x),
            5 if (source, target) == ("torch", "cupy") else 2,
        )
    if SIMULATED:  # its transfers say nothing of a real one
        return
    pinned = torch.ones(1 << 24).pin_memory()
    device = pinned.cuda()
    for case, to, source in (
        ("pinned → device", device, pinned),
        ("device → pinned", pinned, device),
    ):
        yield duel(
            case,
            lambda to=to, source=source: dl.copy_into(to, source),
            "`Tensor.copy_`",
            lambda to=to, source=source: to.copy_(source),
            0.95,
        )


if __name__ == "__main__":
    report(measure)
