"""`dlbridge demo`: one array, and three views of it, through every installed framework."""

from __future__ import annotations

import argparse
import importlib.util
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import dlbridge as dl
from dlbridge.cli import CommandError
from dlbridge.cli.tables import table

_TARGETS = ("torch", "jax", "tensorflow", "cupy", "mlx", "pyarrow", "dlbridge")
_SECONDS_PER_HOP = 0.02


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="an image or a .npy file (default: scikit-learn's photograph, else a made-up picture)",
    )


def _installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def _works(target: str) -> bool:
    """False too for one that is broken, or that has no device."""
    try:
        dl.to(np.zeros(1, np.uint8), target)
    except Exception:
        return False
    return True


def _photograph() -> Path | None:
    spec = importlib.util.find_spec("sklearn")
    if spec is None or spec.origin is None or not _installed("PIL"):
        return None
    path = Path(spec.origin).parent / "datasets" / "images" / "china.jpg"
    return path if path.exists() else None


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if file.read(6) == b"\x93NUMPY":
                return np.load(path)
        if not _installed("PIL"):
            raise CommandError(f"{path} is no .npy file, and images need: pip install pillow")
        from PIL import Image

        with Image.open(path) as image:
            return np.array(image.convert("RGB") if image.mode == "P" else image)
    except CommandError:
        raise
    except Exception as error:  # each decoder has types of its own
        cause = getattr(error, "strerror", None) or error
        raise CommandError(f"cannot read {path} as an image or a .npy file: {cause}") from error


def _views(array: Any) -> dict[str, Any]:
    if not array.ndim:
        return {"as it is": array}
    middle = tuple(slice(n // 4, n - n // 4) for n in array.shape[:2])
    return {
        "as it is": array,
        "flipped": array[::-1],
        "sliced": array[middle],
        "transposed": np.moveaxis(array, -1, 0),
    }


def _best_time(x: Any, target: str) -> float:
    best, deadline = float("inf"), time.perf_counter() + _SECONDS_PER_HOP
    while (start := time.perf_counter()) < deadline or best == float("inf"):
        dl.to(x, target)
        best = min(best, time.perf_counter() - start)
    return best


def _same_values(result: Any, expected: Any) -> bool:
    values = dl.to(result, "numpy", copy=True)
    if expected.dtype.kind in "fc":  # which JAX may round
        with np.errstate(over="ignore"):
            expected = expected.astype(values.dtype)
    return bool(np.array_equal(values, expected, equal_nan=True))


def _hop(x: Any, source: str, target: str, expected: Any) -> tuple[Any, list[str]]:
    """The result, or None if there is none, and the row that tells of it."""
    hop = f"{source} -> {target}"
    try:
        plan, result = dl.explain(x, target), dl.to(x, target)
    except dl.BridgeError as error:
        return None, [hop, "refused", "", str(error)]
    seconds = _best_time(x, target)
    if not _same_values(result, expected) or (
        expected.size and dl.shares_memory(x, result) != plan.shares
    ):
        raise CommandError(f"{hop} gave wrong values or an untrue plan. Please report this.")
    outcome = "shared" if plan.shares else "copied"
    why = (
        "copy-on-write" if plan.shares and "copy-on-write" in str(plan) else ", ".join(plan.reasons)
    )
    return result, [hop, outcome, f"{seconds * 1e6:,.1f} us", why]


def _journey(view: Any, targets: list[str]) -> list[list[str]]:
    """The view goes to each framework, and each hands what it got on to the next and to PyTorch."""
    rows = []
    for target, following in zip(targets, [*targets[1:], "numpy"], strict=True):
        result, row = _hop(view, "numpy", target, view)
        rows.append(row)
        others = dict.fromkeys(name for name in (following, "torch") if name in (*targets, "numpy"))
        if result is not None:
            rows += [_hop(result, target, name, view)[1] for name in others if name != target]
    return rows


def run(options: argparse.Namespace) -> int:
    path = options.file or _photograph()
    made_up = (np.indices((427, 640, 3)).sum(axis=0) % 256).astype(np.uint8)
    loaded = made_up if path is None else _load(path)
    # Whether NumPy's own allocation is aligned is chance, so start from memory that is.
    array = dl.to(dl.asarray(loaded, copy=True), "numpy")
    name = "a made-up picture" if path is None else path.name
    print(f"{name}: {array.dtype}{list(array.shape)}, {array.nbytes:,} bytes")

    targets = [target for target in _TARGETS if _works(target)]
    rows = [["view", "hop", "memory", "time", "why"]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dl.PrecisionWarning)  # the table says "dtype"
        for label, view in _views(array).items():
            journey = _journey(view, targets)
            rows += [[""] * 5] + [[label if row is journey[0] else "", *row] for row in journey]
    print("\n" + table(rows, right=[3]))
    print("\nThe values were checked after every hop, and sharing by the pointers.")
    if missing := [target for target in _TARGETS if target not in targets]:
        print(f"Not available here: {', '.join(missing)}. `dlbridge doctor` says why.")
    return 0
