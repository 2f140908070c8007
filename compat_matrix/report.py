"""The results of a run, their stored form, and what changed between two runs."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .errors import InputError

SCHEMA_VERSION = 1
WAYS = ("native", "dlbridge")
MARKS = {
    "shared": "=",
    "copied": "c",
    "refused": "r",
    "wrong": "W",
    "crashed": "X",
    "timed out": "T",
    "not run": "·",
}
"""The verdicts, and the character that stands for each."""
FAILURES = ("wrong", "crashed", "timed out")
_BADNESS = {"shared": 0, "copied": 1, "refused": 2} | dict.fromkeys(FAILURES, 3)


@dataclass(frozen=True)
class Outcome:
    verdict: str
    message: str = ""
    reasons: tuple[str, ...] = ()
    """Of a copy, as dlbridge names them. Other libraries give none."""


class Key(NamedTuple):
    section: str
    producer: str
    consumer: str
    case: str
    device: str

    def __str__(self) -> str:
        place = "" if self.device == "cpu" else f" on {self.device}"
        return f"{self.producer} → {self.consumer}, {self.case}{place}"


@dataclass(frozen=True)
class Cell:
    native: Outcome
    dlbridge: Outcome
    fault: str = ""
    """What dlbridge did wrong here, if anything."""


@dataclass(frozen=True)
class Report:
    platform: str
    libraries: Mapping[str, str | None]
    """Their versions. None for one that is not installed."""
    cells: Mapping[Key, Cell] = field(repr=False)
    gpu: str = ""
    """The name of the CUDA device, if a cell used one."""

    @property
    def is_simulated(self) -> bool:
        return self.gpu.startswith("Stand-in")

    @property
    def machine(self) -> str:
        gpu = "a simulated GPU" if self.is_simulated else self.gpu
        return f"{self.platform} with {gpu}" if gpu else self.platform

    @property
    def faults(self) -> list[str]:
        return [f"{key}: {cell.fault}" for key, cell in self.cells.items() if cell.fault]

    def to_json(self) -> str:
        """One cell a line, so that two files can be compared by any tool."""
        head = {"schema_version": SCHEMA_VERSION, "platform": self.platform, "gpu": self.gpu}
        start = json.dumps({**head, "libraries": self.libraries}, indent=1).removesuffix("\n}")
        rows = (json.dumps(key._asdict() | asdict(cell)) for key, cell in self.cells.items())
        return start + ',\n "cells": [\n  ' + ",\n  ".join(rows) + "\n ]\n}\n"


def _outcome(stored: Any) -> Outcome:
    if stored["verdict"] not in MARKS:
        raise ValueError(f"{stored['verdict']!r} is no verdict")
    return Outcome(stored["verdict"], str(stored["message"]), tuple(stored["reasons"]))


def _parse(stored: Any) -> Report:
    if stored["schema_version"] != SCHEMA_VERSION:
        raise ValueError(
            f"it has schema version {stored['schema_version']!r}, and this release reads "
            f"version {SCHEMA_VERSION}"
        )
    cells = {
        Key(*(str(row[name]) for name in Key._fields)): Cell(
            _outcome(row["native"]), _outcome(row["dlbridge"]), row["fault"]
        )
        for row in stored["cells"]
    }
    return Report(stored["platform"], dict(stored["libraries"]), cells, str(stored.get("gpu", "")))


def load(path: Path) -> Report:
    try:
        return _parse(json.loads(path.read_bytes()))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"cannot read {path}: {why}. Pass a file that `dlbridge matrix --json` wrote."
        ) from None


class Change(NamedTuple):
    key: Key
    way: str
    old: Outcome
    new: Outcome

    @property
    def is_regression(self) -> bool:
        """Whether it got worse. So it has if it worked and now cannot be run at all."""
        old, new = self.old.verdict, self.new.verdict
        if "not run" in (old, new):
            return old in ("shared", "copied")
        if self.key.section != "arrays" and self.new.reasons == ("alignment",):
            return False  # where an intermediate result lies is a matter of chance
        return _BADNESS[new] > _BADNESS[old]

    def __str__(self) -> str:
        why = f" ({self.new.message})" if self.new.message else ""
        return f"{self.key}, {self.way}: {self.old.verdict} → {self.new.verdict}{why}"


def comparable(old: Report, new: Report) -> list[Key]:
    """The cells of the new run that have a verdict in the old one."""
    ran = {k for k, c in old.cells.items() if {c.native.verdict, c.dlbridge.verdict} != {"not run"}}
    return [key for key in new.cells if key in ran]


def changes(old: Report, new: Report) -> Iterator[Change]:
    """The verdicts that differ, among the cells that both runs have."""
    for key, cell in new.cells.items():
        for way in WAYS if key in old.cells else ():
            before, after = getattr(old.cells[key], way), getattr(cell, way)
            if before.verdict != after.verdict:
                yield Change(key, way, before, after)
