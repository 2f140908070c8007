"""Today's outcomes against those of release 0.1, over a wide grid."""

import json
from pathlib import Path

import jax

from tests.bridge.outcomes import KEYWORDS, grid

RELEASED = json.loads(Path(__file__).with_name("outcomes_0_1.json").read_text())


def is_intended(cell, keywords, released, outcome):
    if cell.endswith("transposed to jax"):  # copied for the versions of JAX that lose its layout
        return jax.__version_info__ < (0, 11, 2)
    # The same result, by a copy that keeps writes from an immutable array, or by copy-on-write.
    if "immutable" in outcome or "read_only" in released:
        result = released.partition(";")[0]
        if outcome.startswith(f"{result};") or result == "CopyRequiredError read_only":
            return "immutable" in outcome or outcome.startswith(("Tensor", "dict(a=Tensor"))
    if cell.startswith("arrow table") and keywords == {"dtype": "float32"}:  # it rounded integers
        return " int32[" in outcome
    if cell == "arrow table to pyarrow":  # a device that Arrow lacks was ignored
        return keywords == {"device": "cuda"}
    # A tuple in which nothing changes is not built again.
    return (
        cell in ("named tuple to numpy", "named tuple to an ndarray")
        and outcome == "itself; shares"
    )


def test_every_outcome_is_as_released():
    today = grid()
    assert today.keys() == RELEASED["cells"].keys()
    pairs = [
        (cell, keywords, RELEASED["outcomes"][int(number)], outcome)
        for cell, numbers in RELEASED["cells"].items()
        for keywords, number, outcome in zip(KEYWORDS, numbers.split(), today[cell], strict=True)
    ]
    assert not [pair for pair in pairs if pair[2] != pair[3] and not is_intended(*pair)]
