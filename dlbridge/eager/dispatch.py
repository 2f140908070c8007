"""Ops, their table, and the way from a call to a kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dlbridge import _capsule, dtypes
from dlbridge._capsule import Tensor, run_on_host
from dlbridge.bridge import asarray
from dlbridge.bridge.reading import PLAIN_VALUES
from dlbridge.devices import CPU, HOST_CODES, Device
from dlbridge.eager import cuda, placement, writes
from dlbridge.eager.errors import OpError, failure
from dlbridge.eager.scope import PLAIN, Chain, VirtualDevice, current
from dlbridge.eager.specs import BFLOAT16, Extent, Spec, settle
from dlbridge.errors import ArgumentError, BridgeError, NotAnArrayError, a_type

NUMBERS = frozenset({float, int, bool, complex})
"""These stay Python numbers all the way to the kernel, so that they widen no dtype."""

ON_TENSORS = ("direct", "call")
OPS: dict[str, Op] = {}


class Op:
    """One operation. Calling it runs it: tensors and numbers by position, the rest by keyword.

    Users meet ops, and may count on `name` and `kernel`. The other members are the package's own.
    """

    __slots__ = ("_derivative", "_host", "_kind", "_rule", "kernel", "name")

    def __init__(
        self,
        name: str,
        kernel: Callable[..., Any] | None,
        rule: Callable[..., Any] | None,
        derivative: Any,
        *,
        host: Callable[..., Any] | None = None,
        kind: str = "compute",
        listed: bool = True,
    ) -> None:
        self.name = name
        self.kernel: Callable[..., Any] = kernel or (
            lambda xp, *a, **params: getattr(xp, name)(*a, **params)
        )
        """`kernel(xp, *arrays, **params)`, for an array namespace. By default, its namesake."""
        self._host = host or (partial(kernel, np) if kernel else getattr(np, name))
        """The kernel for NumPy."""
        self._rule = rule
        """Gives `(shape, dtype)` from operands without values, or a list of them for several
        results. It is None, or gives None, where the values decide."""
        self._derivative = derivative
        self._kind = kind
        """One of "compute", "elementwise", "view"; "write", which changes its first operand;
        "direct", whose kernel takes and gives tensors on any devices; and "call", which is like
        that, and whose kernel runs other ops."""
        if listed and OPS.setdefault(name, self) is not self:
            raise ArgumentError(f"there is an op named {name!r} already. Choose another name.")

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __call__(self, /, *operands: Any, **params: Any) -> Any:
        if current.get() is PLAIN:
            try:
                result = run_on_host(self._host, operands, params, None)
            except Exception as error:
                raise failure(error, self.name, operands, params) from error
            if result is not None:
                return result
        return apply(self, operands, params)

    def _infer(
        self, operands: tuple[Any, ...], params: dict[str, Any], device: Device
    ) -> Spec | list[Spec] | None:
        """What the op would give, or None if only running it can tell."""
        try:
            found = self._rule(*operands, **params) if self._rule else None
            if isinstance(found, list):
                return [_spec(device, *each) for each in found]
            return None if found is None else _spec(device, *found)
        except Exception as error:
            raise failure(error, self.name, operands, params) from error


class CheckedOp(Op):
    """An op that writes, or whose kernel takes tensors, which has no short way to its kernel."""

    __slots__ = ()

    def __call__(self, /, *operands: Any, **params: Any) -> Any:
        return apply(self, operands, params)


_FROM_NUMPY = {dtype._numpy: dtype for dtype in dtypes.BY_NAME.values() if dtype._numpy is not None}


def _spec(default: Device, shape: Any, dtype: Any, device: Device | None = None) -> Spec:
    known = _FROM_NUMPY.get(dtype) if isinstance(dtype, np.dtype) else None
    return Spec(tuple(shape), known or dtypes.parse_dtype(dtype), device or default)


def is_array(x: Any) -> bool:
    return not isinstance(x, type) and (hasattr(x, "__dlpack__") or hasattr(x, "__array__"))


def as_tensor(x: Any, device: Device | None = None) -> Tensor:
    """Shares a foreign array. Python data goes to `device`, or else to the default one."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, PLAIN_VALUES) and not isinstance(x, int | float | complex):
        raise NotAnArrayError(f"an operand must be an array or a number, not {x!r}.")
    if not isinstance(x, list | tuple | range | int | float | complex | np.generic):
        try:
            return _capsule.from_dlpack(x)
        except NotAnArrayError:
            raise NotAnArrayError(
                f"an operand must be an array or a number, not {a_type(x)}."
            ) from None
    return placement.move(asarray(x), device or current.get().settings.device)


def _as_operands(op: Op, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    near = next((x.device for x in operands if isinstance(x, Tensor)), None)
    try:
        return tuple(
            x if type(x) in NUMBERS or isinstance(x, Extent) else as_tensor(x, near)
            for x in operands
        )
    except BridgeError as error:
        error.args = (f"{op.name}: {error.args[0]}", *error.args[1:])
        raise


def _beside_bfloat16(operands: tuple[Any, ...], device: Device) -> tuple[Any, ...]:
    """NumPy lets a Python number widen bfloat16, which is none of its own dtypes."""
    if any(isinstance(x, Tensor) and x.dtype not in (BFLOAT16, "bool") for x in operands):
        return operands
    full = partial(apply, OPS["full"], (), device=device)
    return tuple(
        full({"shape": (), "fill_value": x, "dtype": BFLOAT16.dtype})
        if type(x) in (float, int)
        else x
        for x in operands
    )


def apply(
    op: Op, operands: tuple[Any, ...], params: dict[str, Any], device: Device | None = None
) -> Any:
    """Runs an op on `device`, which is by default where its operands are."""
    chain, settings = current.get()
    found, mixed, has_numbers = None, False, False
    for x in operands:
        if isinstance(x, Tensor):
            if found is None:
                found = x.device
            elif x.device is not found:
                mixed = True
        elif type(x) in NUMBERS:
            has_numbers = True
        elif not isinstance(x, Extent):
            return apply(op, _as_operands(op, operands), params, device)
    if mixed and op._kind not in ON_TENSORS:
        operands, found = placement.place(op, operands, params, settings)
    device = device or found or settings.device
    if has_numbers and op._kind == "elementwise":
        for x in operands:
            if isinstance(x, Tensor) and x.dtype is BFLOAT16:
                operands = _beside_bfloat16(operands, device)
                break
    if chain is None:
        return execute(op, operands, params, device)
    return chain[0].intercept(op, operands, params, device, chain[1])


def proceed(
    op: Op, operands: tuple[Any, ...], params: dict[str, Any], device: Device, rest: Chain
) -> Any:
    """Hands an op to the next interceptor, or to its device."""
    if rest is None:
        return execute(op, operands, params, device)
    return rest[0].intercept(op, operands, params, device, rest[1])


def _written(operands: tuple[Any, ...], key: Any, device: Device) -> Tensor:
    """The part of its first operand that a write changes, as far as a view can say."""
    target: Tensor = operands[0]
    if target.readonly or not writes.is_watched():
        return target
    if key is None or len(operands) > 2 or bool in map(type, key):
        return target
    view = partial(execute, OPS["getitem"], (target,), device=device)
    try:
        part: Tensor = view({"key": key})
    except OpError:  # the write will fail too, in its own words, and change nothing
        part = view({"key": (slice(0), ...)}) if target.ndim else target
    return part


def execute(op: Op, operands: tuple[Any, ...], params: dict[str, Any], device: Device) -> Any:
    code, index = device._pair
    if code != CPU and isinstance(device, VirtualDevice):
        return device._execute(op, operands, params)
    if op._kind in ON_TENSORS:
        return op._host(*operands, **params)
    if op._kind == "write":
        writes.announce(_written(operands, params.get("key"), device))
    for is_settled in (False, True):
        try:
            if code in HOST_CODES:
                result = run_on_host(op._host, operands, params, index if code == CPU else 0)
            else:
                result = cuda.run(op, operands, params, device) if is_settled else None
        except Exception as error:
            raise failure(error, op.name, operands, params) from error
        if result is not None:
            return result
        for x in operands:
            settle(x)
    raise failure(TypeError("an operand has no values here."), op.name, operands, params)
