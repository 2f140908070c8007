"""Finding the framework for a name, a module or an array, and loading its file at that moment."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any, Literal

import numpy as np

from dlbridge import _capsule, spellings
from dlbridge._capsule import Tensor
from dlbridge.devices import Device, parse_device
from dlbridge.dtypes import parse_dtype
from dlbridge.errors import (
    ArgumentError,
    ArgumentTypeError,
    BridgeError,
    MissingPackageError,
    a_type,
    suggestion,
)
from dlbridge.frameworks.base import LAYOUTS, READ_ONLY_RULES, Consumer, Framework, Reading

BUILT_IN = {
    "numpy": "numpy",
    "torch": "torch",
    "cupy": "cupy-cuda13x",
    "jax": "jax",
    "tensorflow": "tensorflow",
    "mlx": "'mlx[cpu]'" if sys.platform == "linux" else "mlx",
    "pyarrow": "pyarrow",
    "dlbridge": "dlbridge",
}
"""The targets that have a file here, and what pip calls their packages."""

_SOURCES_ONLY = ("pandas",)
_PACKAGES = {name: name for name in (*BUILT_IN, *_SOURCES_ONLY)} | {"jaxlib": "jax"}
_names = {name: name for name in BUILT_IN} | {
    "np": "numpy",
    "pytorch": "torch",
    "pt": "torch",
    "cp": "cupy",
    "jnp": "jax",
    "jax.numpy": "jax",
    "tf": "tensorflow",
    "mx": "mlx",
    "mlx.core": "mlx",
    "arrow": "pyarrow",
    "pa": "pyarrow",
    "dl": "dlbridge",
}
_BUFFERS = [
    ("builtins", "memoryview"),
    ("builtins", "bytearray"),
    ("array", "array"),
    ("mmap", "mmap"),
]
"""Types that are buffers and nothing else. Another type with a buffer may be a container too."""

_frameworks: dict[str, Framework] = {}
_registered: list[Framework] = []
_modules: dict[ModuleType, Framework] = {}


def framework_named(name: str) -> Framework:
    """The framework with exactly this name. A built-in one is imported if need be."""
    if name not in _frameworks:
        if sys.modules.get(name) is None and importlib.util.find_spec(name) is None:
            raise MissingPackageError(
                f"{name} is not installed. Install it with: pip install {BUILT_IN[name]}",
                name=name,
            )
        _frameworks[name] = importlib.import_module(f"{__package__}.{name}").FRAMEWORK
    return _frameworks[name]


def framework_of(kind: type) -> Framework | None:
    """The framework whose array this type is. Nothing is imported that was not in use already."""
    for framework in reversed(_registered):
        if issubclass(kind, framework.array_types):
            return framework
    for base in kind.__mro__:
        name = _PACKAGES.get(str(base.__module__).partition(".")[0])
        if name in sys.modules and issubclass(kind, framework_named(name).array_types):
            return _frameworks[name]
    return None


def _spellings_of(kind: type) -> spellings.Spellings:
    for base in kind.__mro__:
        name = _PACKAGES.get(str(base.__module__).partition(".")[0])
        if name in sys.modules:
            return framework_named(name).spellings
    return spellings.Spellings()


def _spellings_with_streams() -> list[spellings.Spellings]:
    return [framework_named(name).spellings for name in ("torch", "cupy") if name in sys.modules]


def read_arrow(x: object, consumer: Consumer) -> Reading:
    """Reads an object with the Arrow PyCapsule interface, which takes PyArrow."""
    framework_named("pyarrow")
    from dlbridge.frameworks.pyarrow import read_interface

    return read_interface(x, consumer)


def _for_module(module: ModuleType) -> Framework:
    package, _, rest = module.__name__.partition(".")
    wrapped = rest.partition(".")[0] if package == "array_api_compat" else package
    for name in (module.__name__.lower(), wrapped.lower()):
        if name in _names and (name == _names[name] or _names[name] not in BUILT_IN):
            return framework_named(_names[name])
    if not callable(getattr(module, "from_dlpack", None)):
        raise ArgumentError(
            f"the module {module.__name__} has no from_dlpack, so it cannot be a target. Describe "
            "it with dl.register_framework()."
        )
    if module not in _modules:
        from dlbridge.frameworks.unknown import probe

        _modules[module] = probe(module)
    return _modules[module]


def _refuse_if_keyword(target: object) -> None:
    """PyTorch's `Tensor.to` takes a device or a dtype in this place."""
    for keyword, parse in (("device", parse_device), ("dtype", parse_dtype)):
        try:
            parse(target)
        except BridgeError:
            continue
        raise ArgumentError(
            f"{target!r} is a {keyword}, and the target is a framework. Name both: "
            f"dl.to(x, 'torch', {keyword}=...)."
        )


def _for_name(spelling: str) -> Framework:
    name = _names.get(spelling.strip().lower())
    if name is not None:
        return framework_named(name)
    module = sys.modules.get(spelling)
    if module is not None and hasattr(module, "from_dlpack"):
        return _for_module(module)
    _refuse_if_keyword(spelling)
    nearest = suggestion(spelling, _names)
    raise ArgumentError(
        f"unknown target {spelling!r}.{nearest} The targets are "
        f"{', '.join(dict.fromkeys(_names.values()))}, and any module with a from_dlpack."
    )


def _for_example(example: Any) -> Framework:
    kind = example if isinstance(example, type) else type(example)
    framework = framework_of(kind)
    if kind is example and issubclass(kind, np.generic):
        _refuse_if_keyword(example)
    if framework is not None and framework.name not in _SOURCES_ONLY:
        return framework
    if kind is not example and hasattr(example, "__array_namespace__"):
        return _for_module(example.__array_namespace__())
    package = sys.modules.get(str(kind.__module__).partition(".")[0])
    if package is not None and hasattr(kind, "__dlpack__") and hasattr(package, "from_dlpack"):
        return _for_module(package)
    _refuse_if_keyword(example)
    raise ArgumentTypeError(
        f"a target is a framework's name, its module or one of its arrays, not "
        f"{a_type(example)}. The array comes first: dl.to(x, 'torch')."
    )


def resolve_target(target: Any) -> tuple[Framework, object]:
    """The framework that `target` stands for, and the device, if it is an example array."""
    if isinstance(target, str):
        return _for_name(target), None
    if isinstance(target, ModuleType):
        return _for_module(target), None
    framework = _for_example(target)
    if isinstance(target, type):
        return framework, None
    device = _device_of(target)
    usable = device and (framework.devices is None or device._pair[0] in framework.devices)
    return framework, device if usable else None


def _device_of(example: Any) -> Device | None:
    with suppress(AttributeError, ValueError):
        return parse_device(example.device)
    with suppress(AttributeError, BufferError, TypeError, ValueError):
        return parse_device(example.__dlpack_device__())
    return None


def _usual_route(kind: type) -> dict[str, Any]:
    if not hasattr(kind, "__dlpack__"):
        is_buffer = (kind.__module__, kind.__name__) in _BUFFERS
        return {"route": _capsule.ROUTE_BUFFER if is_buffer else _capsule.ROUTE_PYTHON}
    # A subclass that overrides __dlpack__ has not changed the table that it inherits.
    exporter = next((base for base in kind.__mro__ if "__dlpack__" in vars(base)), kind)
    table = vars(kind).get("__dlpack_c_exchange_api__") or vars(exporter).get(
        "__dlpack_c_exchange_api__"
    )
    if _capsule.has_table(table):
        return {"route": _capsule.ROUTE_TABLE, "table": table}
    return {"route": _capsule.ROUTE_PROTOCOL}


def _source(kind: type) -> _capsule.Source:
    framework = framework_of(kind)
    if framework is None:
        return _capsule.Source(**_usual_route(kind))
    route = framework.route(kind) if framework.route else None
    usual = {"route": _capsule.ROUTE_PYTHON} if framework.read else _usual_route(kind)
    settings: dict[str, Any] = {"home": framework.core, "immutable": framework.immutable}
    return _capsule.Source(**{**settings, **(route or usual)})


def _one_of(keyword: str, value: str, choices: Iterable[str]) -> str:
    if value not in choices:
        raise ArgumentError(f"{keyword} must be one of {', '.join(choices)}, not {value!r}.")
    return value


def register_framework(
    name: str,
    from_dlpack: Callable[[Tensor], Any],
    *,
    array_types: type | tuple[type, ...] = (),
    aliases: Iterable[str] = (),
    layout: Literal["any", "non_negative", "dense", "row_major"] = "non_negative",
    alignment: int | None = None,
    read_only: Literal["honoured", "ignored", "always"] = "ignored",
    dtypes: Iterable[object] | None = None,
    devices: Iterable[object] = ("cpu",),
    copies: bool = False,
    to_dlpack: Callable[[Any], Any] | None = None,
    current_stream: Callable[[int, int], Any] | None = None,
    convert: Callable[[Any, Any, Any], Any] | None = None,
) -> None:
    """Add a target. What it cannot take as it is gets copied, for a named reason.

    from_dlpack: makes its array from a Tensor that meets the constraints below.
    array_types: its arrays. They pass unchanged to this target, and can name it.
    layout: the strides that it takes. "dense" is row-major under some order of the axes.
    alignment: of the first element, in bytes, up to 64. None means the item size.
    read_only: whether it keeps the read-only flag ("honoured"), would write all the same
        ("ignored"), or has immutable arrays ("always").
    dtypes, devices: those that it holds. Memory that it cannot reach goes to the first device.
    copies: whether `from_dlpack` itself copies.
    to_dlpack: for arrays with no `__dlpack__`: gives a capsule, or an object that has one.
    current_stream: gives its current stream, or its number, for a DLPack device type and index.
    convert: gives a row-major copy of one of its device arrays, for a dtype and a device.

    >>> class Boxed:
    ...     def __init__(self, tensor):
    ...         self.array = np.from_dlpack(tensor)
    >>> dl.register_framework("boxed", Boxed, array_types=Boxed, layout="row_major")
    >>> dl.explain(np.zeros((2, 3)).T, "boxed").reasons
    ('layout',)
    """
    words = [name, *([aliases] if isinstance(aliases, str) else aliases)]
    types = array_types if isinstance(array_types, tuple) else (array_types,)
    if not all(isinstance(word, str) and word.strip() for word in words):
        raise ArgumentTypeError(f"a framework's names must be words, not {words!r}.")
    if not callable(from_dlpack) or not all(isinstance(kind, type) for kind in types):
        raise ArgumentTypeError("from_dlpack must be a function, and array_types must be classes.")
    words = [word.strip().lower() for word in words]
    for word in words:
        if word in _names or word in _PACKAGES:
            raise ArgumentError(f"the name {word!r} is taken by another framework. Choose another.")
    if alignment not in (None, 1, 2, 4, 8, 16, 32, 64):
        raise ArgumentError(f"alignment must be a power of two up to 64, not {alignment!r}.")

    def read(x: Any, consumer: Consumer) -> Tensor:
        assert to_dlpack is not None
        exported = to_dlpack(x)
        if hasattr(exported, "__dlpack__"):
            return consumer.read(exported)
        return _capsule.read_capsule(exported, True)

    places = [devices] if isinstance(devices, str) else devices
    framework = Framework(
        name=words[0],
        title=name,
        array_types=types,
        from_dlpack=from_dlpack,
        layout=_one_of("layout", layout, list(LAYOUTS)[1:]),
        alignment=alignment,
        read_only=_one_of("read_only", read_only, READ_ONLY_RULES),
        dtypes=None if dtypes is None else tuple(dict.fromkeys(map(parse_dtype, dtypes))),
        devices=tuple(parse_device(place)._pair[0] for place in places),
        copied_dtypes=None if copies else (),
        current_stream=current_stream,
        convert=convert,
        read=None if to_dlpack is None else read,
        immutable=read_only == "always",
    )
    _ = framework.core  # built first, so that a description it refuses leaves no trace
    _frameworks[framework.name] = framework
    _registered.append(framework)
    _names.update(dict.fromkeys(words, framework.name))
    _capsule.forget_frameworks()


spellings.of, spellings.with_streams = _spellings_of, _spellings_with_streams
_capsule.install(source=_source, target=lambda target: resolve_target(target)[0].core)
