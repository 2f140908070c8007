"""SciPy and scikit-learn compute on Tensors, and their gradients match finite differences."""

import json

import pytest

from tests.support import ROOT, run_python


@pytest.fixture(autouse=True)
def _needs_the_array_api():
    pytest.importorskip("scipy", "1.17", "older releases turn more arrays into NumPy's")


def run_script(path):
    code = f"import runpy; runpy.run_path({str(ROOT / path)!r}, run_name='__main__')"
    return run_python(code, env={"SCIPY_ARRAY_API": "1"}, timeout=600)


def test_values_and_gradients():
    faults = json.loads(run_script("tests/ecosystem/scipy_calls.py"))
    assert len(faults) > 100
    assert not any(faults.values()), "\n".join(f"{name}: {f}" for name, f in faults.items() if f)


def test_the_example_fits_a_pytorch_model_through_scipy():
    lines = run_script("examples/torch_through_scipy.py").splitlines()
    before, after = (float(line.split()[-1]) for line in lines)
    assert abs(before) < 0.5 and after > 0.95
