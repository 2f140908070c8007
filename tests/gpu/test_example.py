import runpy

import pytest

from tests.gpu.libraries import CuPy, Torch
from tests.support import ROOT


@pytest.mark.gpu
def test_a_pytorch_model_trains_through_a_cupy_kernel_with_no_copy():
    Torch(), CuPy()
    found = runpy.run_path(ROOT / "examples" / "cupy_kernel_in_torch.py")
    assert found["losses"][-1] < 0.7 * found["losses"][0]
    assert found["error"] < 1e-5 and not found["log"].copies
    assert found["model"].slope.grad.item() != 0
