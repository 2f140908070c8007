"""Getting a wrapped call past Dynamo, the tracer of `torch.compile`.

Dynamo traces `call_while_compiling` and nothing behind it. The usual `autograd.Function` then runs
on fake tensors, and puts an operator into the graph for the call and for each derivative.
"""

from __future__ import annotations

from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from dlbridge import tree as trees
from dlbridge.gradients import systems
from dlbridge.gradients.calls import Call, RunInfo
from dlbridge.gradients.dispatching import Dispatcher
from dlbridge.gradients.signatures import joined
from dlbridge.gradients.systems.torch.custom_op import calls, key_of, untraced
from dlbridge.tree import Structure, is_opaque

_TRACES_DATACLASSES = torch.__version__ >= (2, 13)
"""The Dynamo of 2.10 cannot list an object's attributes."""


class _Structures:
    """The structure of each key's results. Dynamo reads an attribute when it gets there, which is
    after the run on fake tensors; a dict it would have read before."""


_structures = _Structures()


def _is_foreign(x: Any) -> bool:
    return not isinstance(x, torch.Tensor) and (
        isinstance(x, np.ndarray) or hasattr(type(x), "__dlpack__")
    )


def _is_dense(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided


def _holds_dataclass(arguments: Any) -> bool:
    leaves: list[Any] = []
    trees.flatten(arguments, lambda x: is_dataclass(x) or is_opaque(x), leaves)
    return any(is_dataclass(x) for x in leaves)


def _specialized(arguments: Any) -> Any:
    """With its value for each number that Dynamo has made symbolic."""
    leaves: list[Any] = []
    structure = trees.flatten(arguments, lambda x: type(x) in (int, float) or is_opaque(x), leaves)
    return trees.unflatten(structure, [x if is_opaque(x) else guard_scalar(x) for x in leaves])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register(name: str, structure: Structure, count: int) -> str:
    _, signature = Dispatcher.by_name[name].resolve(structure, ("torch",) * count)
    signature.forget_shapes()
    return key_of(Call(signature.forward, ()))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _apply(key: str, *operands: Any) -> list[Any]:
    return untraced(_call, key, operands)  # type: ignore[no-any-return]


def _call(key: str, operands: Any) -> list[Any]:
    """After a graph break, Dynamo may run `_apply` as plain Python, and would then trace this."""
    call, run_info = calls[key], RunInfo()
    outputs = systems.caller("torch")(call, list(operands), run_info)
    setattr(_structures, key, run_info.structure or call.program.signature.results)
    setattr(_structures, key + " gives parts", call.program.signature.gives_parts)
    return outputs


def call_while_compiling(dispatcher: Dispatcher, args: Any, kwargs: Any) -> Any:
    """A graph would keep any object but a tensor for all later calls. Dynamo does not even tell
    two closures of one function apart."""
    leaves: list[Any] = []
    if not _TRACES_DATACLASSES and _holds_dataclass((args, kwargs)):
        return untraced(dispatcher, args, kwargs)
    if dispatcher.options.callee.name == "torch":
        trees.flatten((args, kwargs), is_opaque, leaves)
        is_plain = dispatcher.options.training is None and dispatcher.options.integers is None
        if is_plain and not any(_is_foreign(x) for x in leaves):
            return dispatcher.options.function(*args, **kwargs)
        return untraced(dispatcher, args, kwargs)
    structure = trees.flatten(_specialized((args, kwargs)), is_opaque, leaves)
    if not (leaves and all(_is_dense(x) for x in leaves)):
        return untraced(dispatcher, args, kwargs)
    key = _register(dispatcher.name, structure, len(leaves))
    outputs = _apply(key, *leaves)
    results = trees.unflatten(getattr(_structures, key), outputs)
    gives_parts = getattr(_structures, key + " gives parts")
    return untraced(joined, results, "torch") if gives_parts else results
