"""examples/extension, built with pip against our wheel, and trained through from each framework."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support import ROOT


def test_the_example_is_built_against_the_wheel_and_trains(tmp_path):
    def run(*arguments):
        done = subprocess.run([python, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    # An environment that borrows every package of this one, but not its editable dlbridge.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python = tmp_path / "env" / "bin" / "python"
    site = sysconfig.get_path("purelib", vars={"base": tmp_path / "env"})
    Path(site, "borrowed.pth").write_text(
        "\n".join(p for p in sys.path if p.endswith("site-packages"))
    )
    offline = ["--quiet", "--no-build-isolation", "--no-deps", "--no-index"]
    quickly = ["--config-settings=build-dir=", "--config-settings=cmake.build-type=Debug"]
    run("-m", "pip", "wheel", *offline, *quickly, ROOT)
    run("-m", "pip", "install", *offline, "--ignore-installed", *tmp_path.glob("dlbridge-*.whl"))
    run("-m", "pip", "install", *offline, ROOT / "examples" / "extension")

    printed = run(Path(__file__).with_name("training.py")).split()
    assert printed == [f"{site}/dlbridge/include", "torch", "jax", "tensorflow", "arrow"]
    assert all(Path(site, "dlbridge", n).exists() for n in ("__init__.pxd", "include/dlbridge.hpp"))
