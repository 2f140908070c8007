"""Lets JAX start its real CUDA plug-in."""

import os

from jax._src import hardware_utils


def install() -> None:
    hardware_utils.has_visible_nvidia_gpu = lambda: True  # it looks for /dev/nvidia0
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
