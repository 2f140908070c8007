"""Today's outcomes against those of release 0.1, over a wide grid."""

import json
from pathlib import Path

import jax

from tests.bridge.outcomes import KEYWORDS, grid

RELEASED = json.loads(Path(__file__).with_name("outcomes_0_1.json").read_text())


def is_intended(cell, keywords, outcome):
    if cell.endswith("transposed to jax"):  # copied for the versions of JAX that lose its layout
        return jax.__version_info__ < ((0, 10) if keywords.get("copy") is False else (0, 11, 2))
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
    changed = [
        (cell, keywords, RELEASED["outcomes"][int(number)], outcome)
        for cell, numbers in RELEASED["cells"].items()
        for keywords, number, outcome in zip(KEYWORDS, numbers.split(), today[cell], strict=True)
        if outcome != RELEASED["outcomes"][int(number)] and not is_intended(cell, keywords, outcome)
    ]
    assert not changed
