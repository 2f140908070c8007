"""Naming devices, moving tensors between them, and what happens when operands are apart."""

from __future__ import annotations

import warnings
import weakref
from typing import TYPE_CHECKING, Any

from dlbridge import devices
from dlbridge._capsule import Tensor
from dlbridge.bridge import auditing
from dlbridge.devices import Device
from dlbridge.eager import dispatch
from dlbridge.eager.errors import PlacementError, describe, describe_call
from dlbridge.eager.scope import Settings, VirtualDevice, current
from dlbridge.eager.specs import HOST
from dlbridge.errors import CopyRequiredError
from dlbridge.tensors import summary

if TYPE_CHECKING:
    from dlbridge.eager.dispatch import Op

POLICIES = ("explicit", "warn", "silent", "silent_for_int32")

named: weakref.WeakValueDictionary[str, Device] = weakref.WeakValueDictionary()
"""The devices that DLPack has no code for."""


def find_device(spec: object, near: Device | None = None) -> Device:
    """The device that an argument names. None stands for `near`, or else the default device."""
    if spec is None:
        return near or current.get().settings.device
    if isinstance(spec, Device):
        return spec
    found = named.get(spec) if isinstance(spec, str) else None
    return found or devices.parse_device(spec, near)


def move(x: Tensor, device: Device) -> Tensor:
    """`x` on a device. A virtual one among the two does the moving."""
    source = x.device
    if source == device:
        return x
    if isinstance(source, VirtualDevice) and isinstance(device, VirtualDevice):
        return move(move(x, HOST), device)
    mover = device if isinstance(device, VirtualDevice) else source
    moved: Tensor = dispatch.apply(dispatch.OPS["to_device"], (x,), {"device": device}, mover)
    return moved


def _site(device: Device) -> Device:
    """Where ops on a device's memory run: pinned memory is the CPU's."""
    return HOST if devices.is_host(device) and device.type != "cpu" else device


def _choose(op: Op, tensors: list[Tensor], settings: Settings) -> Device:
    if op._kind == "write":
        return _site(tensors[0].device)
    if settings.placement == "silent_for_int32":
        tensors = [x for x in tensors if x.dtype != "int32"] or tensors
    sites = [_site(x.device) for x in tensors]
    if settings.device is not HOST and settings.device in sites:
        return settings.device
    return next((site for site in sites if not devices.is_host(site)), sites[0])


def _copy(x: Tensor, device: Device, op: Op, warn: bool) -> Tensor:
    if auditing.is_strict():
        raise CopyRequiredError(
            f"{op.name} needs a copy of {describe(x)} on {device}, and a strict audit is open. "
            "Ask for it with x.to_device().",
            ("device",),
        )
    if warn:
        message = f"{op.name}: {describe(x)} was copied to {device}, where another operand is."
        warnings.warn(message, RuntimeWarning, stacklevel=auditing.caller()[2])
    with auditing.paused():
        moved = move(x, device)
        if devices.is_host(x.device) and devices.is_host(device):  # which shares
            moved = dispatch.OPS["copy"](moved)
    auditing.record(("device",), x.nbytes, summary(x.dtype, x.shape), str(device))
    return moved


def place(
    op: Op, operands: tuple[Any, ...], params: dict[str, Any], settings: Settings
) -> tuple[tuple[Any, ...], Device]:
    """The operands on one device, as far as the policy allows, and that device."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    device, policy = _choose(op, tensors, settings), settings.placement
    strays = {id(x): x for x in tensors if _site(x.device) != device}
    for x in strays.values():
        if policy == "explicit" or (policy == "silent_for_int32" and x.dtype != "int32"):
            raise PlacementError(
                f"{describe_call(op.name, operands, params)}: the operands are on different "
                f"devices, {x.device} and {device}. Move one with x.to_device({str(device)!r}), "
                "or allow copies with dl.Context(placement='silent')."
            )
    copies = {key: _copy(x, device, op, policy == "warn") for key, x in strays.items()}
    return tuple(copies.get(id(x), x) for x in operands), device
