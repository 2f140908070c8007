"""Wrapped functions on two CPU devices, against the same functions in JAX.

JAX fixes its number of devices at its first use, so `on_two_devices.py` runs in a new process.
"""

from tests.support import run_python


def test_on_two_devices():
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", "tests/gradients/on_two_devices.py"]
    run_python(
        f"import pytest; raise SystemExit(pytest.main({arguments}))",
        env={"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
        timeout=400,
    )
