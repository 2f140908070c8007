import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dlbridge as dl


def test_on_four_devices():
    file = Path(__file__).with_name("on_four_devices.py")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", str(file)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def test_an_array_of_other_processes_is_refused():
    class Spanning:
        """Two processes would need a socket between them."""

        is_fully_addressable = is_fully_replicated = False

    from dlbridge.frameworks.parts.jax import _take_shards_apart

    with pytest.raises(TypeError, match="other processes.*process_allgather"):
        _take_shards_apart(Spanning())


def test_a_dtensor_is_refused():
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        x = DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [0, 1]), [Shard(0)])
        with pytest.raises(TypeError, match=r"DTensor.*full_tensor\(\)"):
            dl.to(x, "numpy")
    finally:
        torch.distributed.destroy_process_group()
