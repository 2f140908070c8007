"""What PyTorch needs only under `torch.compile`: a way past Dynamo, and an operator to call.

Dynamo traces `call_while_compiling` and nothing behind it. The usual `autograd.Function` then runs
on fake tensors, and puts the operator into the graph for the call and for each derivative.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from dlbridge import dtypes
from dlbridge._capsule import to
from dlbridge.errors import UnsupportedError
from dlbridge.gradients import shapes, sharing, systems, trees
from dlbridge.gradients.programs import Call, Trail
from dlbridge.gradients.shapes import Spec
from dlbridge.gradients.systems import torch_guards, torch_private
from dlbridge.gradients.trees import Structure, is_opaque
from dlbridge.gradients.wrapping import Dispatcher

_TRACES_DATACLASSES = torch.__version__ >= (2, 13)
"""The Dynamo of 2.10 cannot list an object's attributes."""

_calls: dict[str, Call] = {}
"""What the graphs' keys stand for. PyTorch does not tell when it drops a graph, so these stay."""
_keys: dict[Any, str] = {}


class _Structures:
    """The structure of each key's results. Dynamo reads an attribute when it gets there, which is
    after the run on fake tensors; a dict it would have read before."""


_structures = _Structures()


def _key_of(call: Call) -> str:
    """Unique across processes, since compiled graphs are cached on disk."""
    identity = call.program, *map(id, call.constants)
    if identity not in _keys:
        _keys[identity] = f"call_{uuid.uuid4().hex}"
        _calls[_keys[identity]] = call
    return _keys[identity]


def _specs(operands: Sequence[Any]) -> list[Spec]:
    return [shapes.spec_of(x)._replace(device=str(x.device)) for x in operands]


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "dlbridge::call",
    mutates_args=(),
    schema="(str key, Tensor[] operands, SymInt[] sizes, int[] ranks, int[] dtypes) -> Tensor[]",
)
def _operator(key: str, operands: list[Any], *layout: list[int]) -> list[Any]:
    if key not in _calls:
        raise UnsupportedError(
            "this graph calls a function that was wrapped in another process, and holds only a "
            "key to it. Export or trace it again in this one."
        )
    operands = [x.detach() for x in operands]
    expected = _unpacked(*layout)
    with torch_guards.turn_given_up():
        outputs = sharing.unaliased(_calls[key].run_traced(operands, expected), operands, "torch")
    return [
        to(y, "torch", contiguous=True, dtype=spec.dtype, device=operands[0].device)
        for y, spec in zip(outputs, expected, strict=True)
    ]


@_operator.register_fake  # type: ignore[untyped-decorator]
def _(key: str, operands: list[Any], *layout: list[int]) -> list[Any]:
    return [
        operands[0].new_empty(spec.shape, dtype=getattr(torch, spec.dtype.name))
        for spec in _unpacked(*layout)
    ]


def _unpacked(sizes: list[Any], ranks: list[int], keys: list[int]) -> list[Spec]:
    rest = iter(sizes)
    return [
        Spec(tuple(next(rest) for _ in range(rank)), dtypes.from_key(key))
        for rank, key in zip(ranks, keys, strict=True)
    ]


def staged(call: Call, operands: Sequence[Any]) -> tuple[Any, ...]:
    """The outputs, for tensors that are being traced."""
    call.check()
    with torch_private.modes_paused():  # inferring them may run PyTorch code in turn
        specs = call.specs(_specs(operands))
    sizes = [size for spec in specs for size in spec.shape]
    ranks, keys = [spec.ndim for spec in specs], [spec.dtype._key for spec in specs]
    return tuple(_operator(_key_of(call), list(operands), sizes, ranks, keys))


def _is_foreign(x: Any) -> bool:
    return not isinstance(x, torch.Tensor) and (
        isinstance(x, np.ndarray) or hasattr(type(x), "__dlpack__")
    )


def _holds_dataclass(arguments: Any) -> bool:
    leaves: list[Any] = []
    trees.flatten(arguments, lambda x: is_dataclass(x) or is_opaque(x), leaves)
    return any(is_dataclass(x) for x in leaves)


def _specialized(arguments: Any) -> Any:
    """With its value for each number that Dynamo has made symbolic."""
    leaves: list[Any] = []
    structure = trees.flatten(arguments, lambda x: type(x) in (int, float) or is_opaque(x), leaves)
    return trees.unflatten(structure, [x if is_opaque(x) else guard_scalar(x) for x in leaves])


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="a graph can hold a wrapped call only if its arguments are PyTorch tensors and plain "
    "values, such as numbers and strings. Convert other arrays outside the compiled code, with "
    "dl.to, and bind other objects before dl.wrap, with functools.partial."
)
def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register(name: str, structure: Structure, count: int) -> str:
    _, signature = Dispatcher.by_name[name].resolve(structure, ("torch",) * count)
    signature.forget_shapes()
    return _key_of(Call(signature.forward, ()))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _apply(key: str, *operands: Any) -> list[Any]:
    call, trail = _calls[key], Trail()
    outputs = systems.caller("torch")(call, list(operands), trail)
    setattr(_structures, key, trail.structure or call.program.signature.results)
    return outputs


def call_while_compiling(dispatcher: Dispatcher, args: Any, kwargs: Any) -> Any:
    """A graph would keep any object but a tensor for all later calls. Dynamo does not even tell
    two closures of one function apart."""
    leaves: list[Any] = []
    if not _TRACES_DATACLASSES and _holds_dataclass((args, kwargs)):
        return untraced(dispatcher, args, kwargs)
    if dispatcher.options.callee.name == "torch":
        trees.flatten((args, kwargs), is_opaque, leaves)
        if not any(_is_foreign(x) for x in leaves):
            return dispatcher.options.function(*args, **kwargs)
        return untraced(dispatcher, args, kwargs)
    structure = trees.flatten(_specialized((args, kwargs)), is_opaque, leaves)
    if not (leaves and all(isinstance(x, torch.Tensor) for x in leaves)):
        return untraced(dispatcher, args, kwargs)
    key = _register(dispatcher.name, structure, len(leaves))
    outputs = _apply(key, *leaves)
    return trees.unflatten(getattr(_structures, key), outputs)
