"""The rules for the C exchange table, `__dlpack_c_exchange_api__`."""

from __future__ import annotations

import ctypes as c
from typing import Any

from . import abi
from .producer import export, require_no_leak
from .rules import (
    HEADER,
    LAYOUTS,
    Declined,
    Rules,
    Subject,
    each,
    require,
    require_values,
    sample,
)

RULES = Rules()
_ATTRIBUTE = "__dlpack_c_exchange_api__"
_SOURCE = f"{HEADER}, DLPackExchangeAPI"
_ALLOCATE = "managed_tensor_allocator"
_EXPORT = "managed_tensor_from_py_object_no_sync"
_IMPORT = "managed_tensor_to_py_object_no_sync"
_VIEW = "dltensor_from_py_object_no_sync"
_STREAM = "current_work_stream"
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    _ALLOCATE: (c.c_void_p, c.c_void_p, c.c_void_p, abi.SetError),
    _EXPORT: (c.py_object, c.c_void_p),
    _IMPORT: (c.c_void_p, c.c_void_p),
    _VIEW: (c.py_object, c.c_void_p),
    _STREAM: (c.c_int32, c.c_int32, c.c_void_p),
}


def _table_of(x: object) -> abi.Table:
    if not hasattr(x, _ATTRIBUTE):
        raise Declined("it has no table")
    capsule = getattr(type(x), _ATTRIBUTE, None)
    require(abi.is_capsule(capsule), f"the type has a {type(capsule).__name__}, not a capsule")
    require(abi.capsule_name(capsule) == abi.TABLE, f"it is named {abi.capsule_name(capsule)}")
    table = abi.Table.from_address(abi.capsule_pointer(capsule, abi.TABLE))
    while table.major > 1 and table.prev_api:
        table = abi.Table.from_address(table.prev_api)
    require(table.major == 1, f"it has version {table.major}.{table.minor}, and no older one")
    return table


def _call(x: object, name: str, *arguments: object) -> None:
    address = getattr(_table_of(x), name)
    if not address:
        raise Declined(f"{name} is NULL")
    status = c.PYFUNCTYPE(c.c_int, *_ARGUMENTS[name])(address)(*arguments)
    require(status == 0, f"{name} returned {status}")


def _exported(x: object) -> abi.Versioned:
    out = c.c_void_p()
    _call(x, _EXPORT, x, c.byref(out))
    require(out.value, f"{_EXPORT} gave NULL")
    return abi.Versioned.from_address(out.value or 0)


@RULES.add("must", _SOURCE, "The table is a capsule on the type, named dlpack_exchange_api.")
def _table(factory: Subject) -> None:
    _table_of(factory(sample()))


@RULES.add("must", _SOURCE, f"Of the table's functions, only {_VIEW} may be NULL.")
def _table_functions(factory: Subject) -> None:
    table = _table_of(factory(sample()))
    missing = [name for name in _ARGUMENTS if name != _VIEW and not getattr(table, name)]
    require(not missing, f"NULL: {', '.join(missing)}")


@RULES.add("must", _SOURCE, "The table's export describes the array, and its deleter releases it.")
def _table_export(factory: Subject) -> None:
    abi.delete(_exported(factory(sample())))
    for name, sent, managed in each(LAYOUTS, lambda array: _exported(factory(array))):
        require_values(name, sent, abi.read(managed.tensor))
        abi.delete(managed)
    require_no_leak(factory, lambda x: abi.delete(_exported(x)))


@RULES.add("must", _SOURCE, "The table's borrowed view describes the array.")
def _table_view(factory: Subject) -> None:
    x, view = factory(sample()), abi.DLTensor()
    _call(x, _VIEW, x, c.byref(view))
    require_values("the view", sample(), abi.read(view))


@RULES.add("must", _SOURCE, "The table's import makes one of the library's arrays of a tensor.")
def _table_import(factory: Subject) -> None:
    x, out = factory(sample()), c.py_object()
    _call(x, _IMPORT, c.addressof(_exported(x)), c.byref(out))
    y = out.value
    abi.decref(y)  # the call gave us a reference, and so did ctypes
    require(isinstance(x, type(y)), f"it made a {type(y).__name__}")
    require_values("the import", sample(), export(y).values())


@RULES.add("must", _SOURCE, "The table's allocator follows the prototype, or calls SetError.")
def _table_allocator(factory: Subject) -> None:
    x, prototype, out, errors = factory(sample()), abi.describe(sample()), c.c_void_p(), []
    prototype.data = None
    prototype.device_type, prototype.device_id = export(x).device
    set_error = abi.SetError(lambda _, kind, message: errors.append(message.decode()))
    try:
        _call(x, _ALLOCATE, c.byref(prototype), c.byref(out), None, set_error)
    finally:
        if errors and not out.value:
            raise Declined(f"refused: {errors[0]}")
    require(out.value and not errors, "SetError must be called exactly when there is no tensor")
    managed = abi.Versioned.from_address(out.value or 0)
    made, asked = abi.read(managed.tensor), sample()
    abi.delete(managed)
    require(
        (made.dtype, made.shape) == (asked.dtype, asked.shape),
        f"it made {made.dtype}{list(made.shape)} for {asked.dtype}{list(asked.shape)}",
    )


@RULES.add("must", _SOURCE, "The table gives the current stream of the array's device.")
def _table_stream(factory: Subject) -> None:
    x = factory(sample())
    _call(x, _STREAM, *export(x).device, c.byref(c.c_void_p()))
