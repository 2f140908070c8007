import re
import subprocess
import sys

from tests import soak
from tests.support import ROOT


def test_a_few_seconds_of_the_soak():
    command = [sys.executable, "-m", "tests.soak", "3"]
    report = subprocess.check_output(command, cwd=ROOT, text=True, timeout=300)
    for name in ("epochs", "shared tensors", "wrapped calls", "kills"):
        assert re.search(rf"[1-9][\d,]* {name}", report)
    assert "| address space MiB | shared MiB | descriptors | threads |" in report


def test_the_soak_tells_a_leak_from_a_peak():
    def samples(descriptors):
        return [dict.fromkeys(soak.SLACK, 0) | {"descriptors": count} for count in descriptors]

    assert soak.grown(samples(range(20))) == {"descriptors": (4, 15)}
    assert not soak.grown(samples([5, 5, 5, 50, 5, 5, 5, 50]))
