"""The reverse sweep. It knows values only through a vector space, and ops only as steps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol


class VectorSpace(NamedTuple):
    zeros: Callable[[Any], Any]
    ones: Callable[[Any], Any]
    add: Callable[[Any, Any], Any]


class Step(Protocol):
    """Values are named by numbers. 0 names one that has no gradient."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    spaces: tuple[Any, ...]
    """What `zeros` needs to know of each output."""

    def pull_back(self, cotangents: list[Any], wanted: tuple[bool, ...]) -> Sequence[Any]:
        """A gradient for each input, or None."""


class Seed(NamedTuple):
    name: int
    space: Any
    cotangent: Any
    """None stands for ones."""


def _downstream(steps: Iterable[Step], sources: Collection[int]) -> set[int]:
    reached = set(sources)
    for step in steps:
        if not reached.isdisjoint(step.inputs):
            reached.update(step.outputs)
    reached.discard(0)
    return reached


def backpropagate(
    steps: list[Any], seeds: Iterable[Seed], sources: Collection[int], space: VectorSpace
) -> dict[int, Any]:
    """The gradients of the sources that the seeds depend on.

    The steps are in the order in which they ran, so going through them backwards needs neither a
    sort nor recursion. The list is emptied on the way, and a cotangent is dropped once used.
    """
    reached = _downstream(steps, sources)
    gradients: dict[int, Any] = {}
    is_unreached = gradients.keys().isdisjoint

    def accumulate(name: int, gradient: Any) -> None:
        gradients[name] = space.add(gradients[name], gradient) if name in gradients else gradient

    for name, shape, cotangent in seeds:
        if name in reached:
            accumulate(name, space.ones(shape) if cotangent is None else cotangent)
    while steps:
        step = steps.pop()
        if is_unreached(step.outputs):
            continue
        cotangents = []
        for i, name in enumerate(step.outputs):
            cotangent = gradients.get(name) if name in sources else gradients.pop(name, None)
            cotangents.append(space.zeros(step.spaces[i]) if cotangent is None else cotangent)
        inputs = step.inputs
        wanted = tuple(map(reached.__contains__, inputs))
        if True in wanted:
            for i, gradient in enumerate(step.pull_back(cotangents, wanted)):
                if gradient is not None:
                    accumulate(inputs[i], gradient)
    return gradients
