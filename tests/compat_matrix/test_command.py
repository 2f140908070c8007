import json

import pytest
from dlbridge.compat_matrix import text
from dlbridge.compat_matrix.report import Cell, Change, Key, Outcome, Report, load
from markdown_it import MarkdownIt

from dlbridge.cli import main
from tests.support import ROOT

SMALL = ["matrix", "--producer", "numpy", "--consumer", "numpy,dlbridge", "--workers", "1"]
SMALL += ["--case", "float32", "--case", "big-endian"]
STORED = ROOT / "tests/compat_matrix/schema_1.json"


def test_files_and_grid(tmp_path, capsys):
    files = {form: tmp_path / form for form in ("json", "html", "markdown")}
    assert main([*SMALL, *(f"--{form}={path}" for form, path in files.items())]) == 0
    out, err = capsys.readouterr()
    assert "8 of 8 runs" in err and "Faults of dlbridge: none" in out
    assert ["numpy", "1+0", "1+1"] in map(str.split, out.splitlines())
    stored = json.loads(files["json"].read_text())
    assert stored["schema_version"] == 1 and set(stored["libraries"]) == {"numpy", "dlbridge"}
    assert stored["cells"][-1]["dlbridge"]["reasons"] == ["byte_order"]
    assert "| numpy | 1= 1r | 1= 1c |" in files["markdown"].read_text()
    assert "<title>" in files["html"].read_text()


def test_compare_with_a_stored_run(capsys):
    assert len(load(STORED).cells) == 4
    assert main([*SMALL, "--compare", str(STORED)]) == 0
    assert "Cells in both runs: 4. Changes: 0." in capsys.readouterr().out


def test_comparing_nothing_is_no_pass(capsys):
    assert main([*SMALL[:-4], "--case", "int8", "--compare", str(STORED)]) == 2
    out, err = capsys.readouterr()
    assert "no cell in common" in err and "Regressions: 0" not in out


def test_cells_that_were_not_run_are_not_in_common(tmp_path, capsys):
    stored = json.loads(STORED.read_text())
    for cell in stored["cells"]:
        cell["native"]["verdict"] = cell["dlbridge"]["verdict"] = "not run"
    (tmp_path / "old.json").write_text(json.dumps(stored))
    assert main([*SMALL, "--compare", str(tmp_path / "old.json")]) == 2
    assert "no cell in common" in capsys.readouterr().err


def test_versions_and_messages_stay_text_in_markdown():
    markup, wrong = "<b>*a*|[b](c)\n\n# d", Outcome("wrong")
    cells = {Key("arrays", markup, "numpy", "int8", "cpu"): Cell(wrong, wrong, markup)}
    page = text.markdown(Report(markup, {"numpy": markup}, cells))
    tokens = MarkdownIt("commonmark").enable("table").parse(page)
    pieces = [piece for token in tokens for piece in token.children or [token]]
    shown = [piece for piece in pieces if "<b>*a*|[b](c) # d" in piece.content]
    assert [piece.type for piece in shown] == ["text", "text", "text", "code_block"]
    assert not {"html_inline", "link_open", "em_open"} & {piece.type for piece in pieces}


def test_a_regression_exits_1(tmp_path, capsys):
    stored, path = json.loads(STORED.read_text()), tmp_path / "old.json"
    stored["libraries"]["numpy"] = "1.0"
    stored["cells"][0]["native"]["verdict"] = "crashed"
    stored["cells"][1]["native"]["verdict"] = "shared"
    path.write_text(json.dumps(stored))
    assert main([*SMALL, "--compare", str(path), "--json", str(path)]) == 1
    out = capsys.readouterr().out
    assert "numpy: 1.0 → " in out
    assert "changed: numpy → numpy, float32, native: crashed → shared" in out
    assert "regressed: numpy → numpy, big-endian, native: shared → refused (BufferError" in out


@pytest.mark.parametrize(
    ("old", "new", "worse"),
    [
        ("shared", "copied", True),
        ("refused", "wrong", True),
        ("copied", "not run", True),
        ("refused", "not run", False),
        ("not run", "crashed", False),
        ("wrong", "crashed", False),
        ("copied", "shared", False),
    ],
)
def test_what_a_regression_is(old, new, worse):
    assert (
        Change(Key("arrays", *"abcd"), "native", Outcome(old), Outcome(new)).is_regression is worse
    )


def one_line(capsys, arguments):
    assert main(["matrix", *arguments]) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1
    return err


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\xfe\xfd", b"[]", b"{}", b'{"schema_version": 2}', b"[" * 100_000,
     b'{"schema_version": 1, "cells": [1]}', STORED.read_bytes().replace(b"shared", b"fine")],
    ids=lambda content: repr(content[:24]),
)  # fmt: skip
def test_unreadable_json(tmp_path, capsys, content):
    (tmp_path / "old.json").write_bytes(content)
    assert "cannot read" in one_line(capsys, ["--compare", str(tmp_path / "old.json")])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--compare", "no/such.json"], "No such file"),
        (["--html", "no/such/page.html"], "cannot write"),
        (["--producer", "troch"], "Choose from: numpy, torch"),
        (["--consumer", "pydlpack"], "unknown consumer"),
        (["--case", "sideways"], "unknown case"),
        (["--producer", "numpy", "--device", "cuda"], "no cell"),
        (["--workers", "0"], "at least 1"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert message in one_line(capsys, arguments)
