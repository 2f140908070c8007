"""Finding out what a PyTorch function does to memory that is not its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dlbridge.gradients import shapes, sharing
from dlbridge.gradients.systems.torch import private
from dlbridge.gradients.systems.torch.modules import STATISTICS, address, buffers_of
from dlbridge.gradients.systems.torch.undoing import Undo, Written

Arrays = Sequence[Any]


def is_state(results: list[Any], index: int) -> bool:
    """Whether a result is, or views, a tensor that lives on and may be updated: a parameter."""
    if results[index]._base is None:
        return sharing.is_held(results, index)
    return sharing.is_held([results[index]._base], 0, by=1)


def own_copy(x: Any) -> Any:
    sharing.note_copy("requested", shapes.spec_of(x), "torch")
    return x.clone()


class WouldWriteError(BaseException):
    """Not an Exception, so that the function cannot catch it by accident."""


class Watch(private.DispatchMode):  # type: ignore[misc]
    """Stops a write to the operands before it happens, and notes which memory is new, and which
    other memory is written to. Too slow for more than the first run."""

    supports_higher_order_operators = True

    def __init__(self, operands: Arrays, undo: Undo, written: Written) -> None:
        super().__init__()
        self.undo, self.written = undo, written
        self.addresses = set(map(address, operands)) - {0}
        self.new: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first op imports the whole compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.record_stream.default:  # only its schema says that it writes
            return op(*args, **kwargs)
        for index, parameter in enumerate(op._schema.arguments if hasattr(op, "_schema") else ()):
            value = args[index] if index < len(args) else kwargs.get(parameter.name)
            for x in _tensors([value]) if _is_written(parameter) else ():
                if (place := address(x)) in self.addresses:
                    self.undo.leave_all()
                    raise WouldWriteError
                # Even new statistics may outlive the run, as a lazy module's do.
                if place and (place not in self.new or parameter.name in STATISTICS):
                    self.written.add(x)
        result = op(*args, **kwargs)
        self.new |= _addresses([result]) - _addresses([*args, *kwargs.values()])
        if op is torch.ops.aten.lift_fresh.default and result.untyped_storage().resizable():
            self.new.add(address(result))  # from torch.tensor, and not on NumPy's memory
        return result

    def older(self, results: Arrays) -> list[int]:
        """The results on memory that is neither new nor an operand, as `weight.detach()` is."""
        known = {0, *self.new, *self.addresses}
        return [index for index, y in enumerate(results) if address(y) not in known]

    def captured_parameters(self, operands: Arrays, results: Arrays) -> list[Any]:
        """Not buffers, nor the leaves that the run made, as transformers does with embeddings."""
        own = [private.unwrap(x) for x in operands]
        graph = nodes([private.unwrap(y) for y in results], own)
        leaves = [leaf for node in graph if (leaf := private.leaf_of(node)) is not None]
        buffers = [x for _, _, x in buffers_of(self.undo.modules.values())]
        known = set(map(id, [*own, *buffers]))
        return [
            x
            for x in leaves
            if id(x) not in known
            and (isinstance(x, torch.nn.Parameter) or address(x) not in self.new)
        ]


def _is_written(parameter: Any) -> bool:
    if parameter.name in STATISTICS:
        return True  # batch norm updates these, though its schema does not say so
    return parameter.alias_info is not None and parameter.alias_info.is_write


def _tensors(values: Sequence[Any]) -> list[Any]:
    flat = [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]
    return [x for x in flat if isinstance(x, torch.Tensor)]


def _addresses(values: Sequence[Any]) -> set[int]:
    return set(map(address, _tensors(values)))


def is_refused_write(error: BaseException) -> bool:
    return isinstance(error, WouldWriteError) or (
        isinstance(error, RuntimeError) and "leaf Variable that requires grad" in str(error)
    )


def nodes(outputs: Arrays, boundary: Arrays = ()) -> Iterator[Any]:
    """The autograd graph behind `outputs`, as far as the tensors in `boundary`."""
    seen = {None, *[x.grad_fn for x in boundary]}
    waiting = [x.grad_fn for x in outputs]
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            yield node
            waiting.extend(parent for parent, _ in node.next_functions)
