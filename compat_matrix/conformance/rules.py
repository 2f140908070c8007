"""What a rule is, and the arrays that rules are tried on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..cases import ALIGNED, CASES, STANDARD
from ..errors import in_words

METHOD = "array API standard, array.__dlpack__"
SPEC = "Python Specification for DLPack"
HEADER = "dlpack.h"
DTYPES = tuple(STANDARD)
LAYOUTS = tuple(name for name, case in CASES.items() if case.group == "layout" and not case.memory)

Subject = Callable[[Any], Any]
"""A factory, or an importer."""
_Check = Callable[[Subject], None]


class Broken(Exception):
    """The rule is not kept."""


class Blocking(Broken):
    """The rule is not kept, in a way that would make the other rules fail too."""


class Declined(Exception):
    """The rule does not apply, or is about something optional that was cleanly refused."""


class NotRun(Exception):
    """The situation that the rule is about could not be set up."""


@dataclass(frozen=True)
class Rule:
    name: str
    level: str
    """Either must or should."""
    source: str
    text: str
    check: _Check


class Rules(dict[str, Rule]):
    def add(self, level: str, source: str, text: str) -> Callable[[_Check], _Check]:
        """Makes a rule of a function, under its name."""

        def register(check: _Check) -> _Check:
            name = check.__name__.strip("_").replace("_", "-")
            self[name] = Rule(name, level, source, text, check)
            return check

        return register


def require(holds: object, finding: str) -> None:
    if not holds:
        raise Broken(finding)


@contextmanager
def needed_by_other_rules() -> Iterator[None]:
    try:
        yield
    except (Declined, NotRun):
        raise
    except Exception as error:
        raise Blocking(str(error) if isinstance(error, Broken) else in_words(error)) from None


def sample(name: str = "row-major") -> Any:
    """A new NumPy array for one of the matrix's cases."""
    case, names = CASES[name], {"np": np}
    exec(f"{ALIGNED}\n{case.source}", names)
    return eval(case.view.format(x="a", xp="np"), {"np": np, "a": names.pop("a")})


def each(names: tuple[str, ...], attempt: Callable[[Any], Any]) -> Iterator[tuple[str, Any, Any]]:
    """The name, the values sent and the result, for each case that is not refused."""
    refusals: list[Exception] = []
    for name in names:
        array = sample(name)
        sent = array.copy()
        try:
            result = attempt(array)
        except Exception as error:
            refusals.append(error)
        else:
            yield name, sent, result
    if len(refusals) == len(names):
        own = [error for error in refusals if not isinstance(error, NotRun)]
        raise Declined(f"refused: {in_words(own[0])}") if own else refusals[0]


def require_values(name: str, sent: Any, arrived: Any) -> None:
    require(arrived.shape == sent.shape, f"{name}: the shape {sent.shape} became {arrived.shape}")
    require(
        np.array_equal(arrived, sent),
        f"{name}: {sent.ravel()[:8].tolist()} became {arrived.ravel()[:8].tolist()}",
    )
