import re
import runpy

from tests.support import ROOT


def test_digits_are_learnt_and_only_the_batch_across_files_is_copied(capsys):
    runpy.run_path(str(ROOT / "examples/digits_from_parquet.py"), run_name="__main__")
    out = capsys.readouterr().out
    results = re.findall(r"accuracy ([\d.]+)%, (\d+) copies in 15 epochs", out)
    assert [(float(accuracy) > 92, copies) for accuracy, copies in results] == [(True, "30")] * 2
    assert re.findall(r"bytes \((.*)\)", out) == ["chunked"] * 4
