"""A report as text: the terminal's grid, and Markdown."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from .libraries import LIBRARIES
from .report import FAILURES, MARKS, WAYS, Cell, Key, Report, changes, comparable

_LEGEND = ", ".join(f"{mark} {verdict}" for verdict, mark in MARKS.items())
_Table = list[list[str]]


def in_order(names: Iterable[str]) -> list[str]:
    """Libraries in the order of their entries, each once."""
    found = dict.fromkeys(names)
    return list(dict.fromkeys([*(name for name in LIBRARIES if name in found), *found]))


def _tally(cells: Iterable[Cell], way: str) -> str:
    counts = Counter(getattr(cell, way).verdict for cell in cells)
    if set(counts) == {"not run"}:
        return MARKS["not run"]
    return " ".join(f"{counts[v]}{mark}" for v, mark in MARKS.items() if counts[v])


def _worst(cells: Sequence[Cell], way: str) -> str:
    """The share of the cases that arrive, and the marks of any failures."""
    counts = Counter(getattr(cell, way).verdict for cell in cells)
    if set(counts) <= {"not run"}:
        return MARKS["not run"] if counts else ""
    failures = "".join(MARKS[verdict] for verdict in FAILURES if counts[verdict])
    return f"{counts['shared']}+{counts['copied']}{failures}"


def _grids(
    report: Report, entry: Callable[[Sequence[Cell], str], str]
) -> Iterator[tuple[str, _Table]]:
    """A table of producers by consumers for each section, device and way that was run."""
    parts: dict[tuple[str, str], dict[Key, Cell]] = {}
    for key, cell in report.cells.items():
        parts.setdefault((key.section, key.device), {})[key] = cell
    for (section, device), cells in parts.items():
        if all(cell.dlbridge.verdict == "not run" for cell in cells.values()):
            yield f"{section} on {device}: not run ({len(cells):,} cells)", []
            continue
        pairs: dict[tuple[str, str], list[Cell]] = {}
        for key, cell in cells.items():
            pairs.setdefault((key.producer, key.consumer), []).append(cell)
        producers, consumers = (in_order(names) for names in zip(*pairs, strict=True))
        note = " (simulated)" if report.is_simulated else ""
        place, heads = device + note, consumers
        if device == "cpu":  # only a library that lives on the GPU uses it here
            place, heads = device, [name + note * (name == "cupy") for name in consumers]
        for way in WAYS:
            rows = [[p, *(entry(pairs.get((p, c), []), way) for c in consumers)] for p in producers]
            how = "natively" if way == "native" else "through dlbridge"
            yield f"{section} on {place}, {how}", [["from \\ to", *heads], *rows]


def _totals(report: Report) -> _Table:
    rows = [["", *MARKS]]
    for way in WAYS:
        counts = Counter(getattr(cell, way).verdict for cell in report.cells.values())
        rows.append([way, *(f"{counts[verdict]:,}" for verdict in MARKS)])
    return rows


def _versions(report: Report) -> str:
    named = (f"{name} {found or '(not installed)'}" for name, found in report.libraries.items())
    return f"{report.machine}: {', '.join(named)}."


def _padded(rows: _Table) -> str:
    first, *others = (max(len(row[n]) for row in rows) for n in range(len(rows[0])))
    form = "  ".join([f"{{:<{first}}}", *(f"{{:>{width}}}" for width in others)])
    return "\n".join(form.format(*row) for row in rows)


def _literal(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", " ".join(text.split()))


def _piped(rows: _Table) -> str:
    head, *body = ("| " + " | ".join(map(_literal, row)) + " |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def _details(report: Report) -> str:
    return "\n".join(
        f"{key}, {way}: {outcome.verdict}{outcome.message and '. '}{outcome.message}"
        for key, cell in report.cells.items()
        for way, outcome in zip(WAYS, (cell.native, cell.dlbridge), strict=True)
    )


def terminal(report: Report, verbose: bool = False) -> str:
    blocks = [_details(report)] if verbose else []
    blocks += [
        f"{title}\n{_padded(rows)}" if rows else title for title, rows in _grids(report, _worst)
    ]
    blocks.append(
        "Each entry is cases shared+copied. W: some wrong, X: crashed, T: timed out, ·: not run."
    )
    blocks.append(_padded(_totals(report)))
    faults = report.faults
    blocks.append("\n  ".join([f"Faults of dlbridge: {len(faults) or 'none'}", *faults]))
    return "\n\n".join(blocks)


def markdown(report: Report) -> str:
    blocks = ["# DLPack compatibility matrix"]
    blocks.append(f"Made by `dlbridge matrix`. {_literal(_versions(report))}")
    blocks += [_piped(_totals(report)), f"Entries count cases: {_LEGEND}."]
    for title, rows in _grids(report, _tally):
        blocks += [f"## {_literal(title.capitalize())}", *([_piped(rows)] if rows else [])]
    # Indented, so that no message is read as markup.
    faults = "\n".join("    " + " ".join(fault.split()) for fault in report.faults)
    blocks.append(f"Faults of dlbridge:\n\n{faults}" if faults else "Faults of dlbridge: none.")
    return "\n\n".join(blocks) + "\n"


def comparison(old: Report, new: Report) -> str:
    lines = [
        f"{name}: {old.libraries[name] or 'not installed'} → {found or 'not installed'}"
        for name, found in new.libraries.items()
        if old.libraries.get(name, found) != found
    ]
    found = sorted(changes(old, new), key=lambda change: change.is_regression)
    lines += [f"{'regressed' if c.is_regression else 'changed'}: {c}" for c in found]
    common = len(comparable(old, new))
    worse = sum(change.is_regression for change in found)
    return "\n".join(
        [*lines, f"Cells in both runs: {common:,}. Changes: {len(found)}. Regressions: {worse}."]
    )
