import re
import subprocess
import sys

from tests.support import ROOT


def test_two_ranks_stop_and_resume_with_the_same_losses():
    command = [sys.executable, ROOT / "examples/digits_from_parquet.py"]
    out = subprocess.check_output(command, text=True, timeout=300)
    found = re.findall(r"rank (\d): 37 \+ 107 steps gave the same losses, accuracy ([\d.]+)%", out)
    assert sorted(rank for rank, accuracy in found if float(accuracy) > 92) == ["0", "1"], out
