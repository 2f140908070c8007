"""What the commands raise, and how they put other libraries' errors into words."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

import dlbridge as dl

_LONGEST = 600


class InputError(dl.BridgeError, ValueError):
    """A name or a file that cannot be used."""


def in_words(error: BaseException) -> str:
    """An exception on one line, without the addresses that differ from run to run."""
    return tidy(f"{type(error).__name__}: {error}")


def tidy(text: str) -> str:
    text = re.sub(r"\b0x[0-9a-f]{6,}\b", "0x…", " ".join(text.split()))
    return text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…"


def check_names(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"unknown {what} {name!r}. Choose from: {', '.join(known)}.")
