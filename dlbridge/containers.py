"""What counts as a container, and how one is taken apart and put together again.

Every walk over nested arguments uses these rules: the crossing loop in C, and `trees.py`. No
constructor, `__copy__` or `__setitem__` of the user's runs, since they may check or convert the
values, or change the source. (`_by_copying` is the exception.) torch.compile traces this file,
so it keeps to plain Python.
"""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from enum import Enum
from typing import Any

from dlbridge import _capsule
from dlbridge.errors import BridgeError, ExchangeError, blamed
from dlbridge.imports import is_imported

Node = tuple[str, Any, Collection[Any]]
"""A tag, what else is needed to rebuild the container, and its children. Stored modules hold tags
and details, so those that were released keep their meaning."""

NEVER_ARRAYS = (str, bytes, int, float, complex, type(None), type)
"""Whatever protocols they have. NumPy's scalars derive from some, and are told apart earlier."""
BUILT_IN_CONTAINERS = (dict, list, tuple, deque)
ARRAY_PROTOCOLS = ("__dlpack__", "__array_interface__", "__cuda_array_interface__")
_PLAIN = frozenset({str, bytes, bool, int, float, type(None)})
_VALUES = (*NEVER_ARRAYS, Enum)
_SEARCH_DEPTH = 16


class Columns(dict[Any, Any]):
    """What the function of `map_leaves` returns for a table, so that its columns are walked."""


map_leaves = _capsule.map_leaves
"""Rebuilds a tree around `function(leaf, path)`. What occurs twice is visited once."""


def has_array_protocol(kind: type) -> bool:
    return any(hasattr(kind, name) for name in ARRAY_PROTOCOLS)


def is_array_like(x: Any) -> bool:
    """Such an object is one array, even if it is also a dataclass or a sequence."""
    kind = type(x)
    return has_array_protocol(kind) or (
        hasattr(kind, "__array__") and hasattr(x, "shape") and hasattr(x, "dtype")
    )


class _Kept:
    """What a container has besides its children. Those values need not be hashable."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, _Kept) and self.values == other.values
        except (ValueError, RuntimeError):  # an array deep inside has no truth value
            return False

    def __hash__(self) -> int:
        return hash(tuple(self.values))


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(_is_constant(item) for item in value)
    return isinstance(value, _VALUES)


def _keep(values: dict[str, Any]) -> _Kept | tuple[Any, ...] | None:
    """As pairs where they can be, since torch.compile takes only those for a constant."""
    if all(_is_constant(value) for value in values.values()):
        return tuple(values.items()) or None
    return _Kept(values)


def _slot_names(kind: type) -> tuple[str, ...]:
    names = []
    for base in kind.__mro__:
        slots = base.__dict__.get("__slots__", ())
        for name in (slots,) if isinstance(slots, str) else slots:
            is_mangled = name.startswith("__") and not name.endswith("__")
            names.append(f"_{base.__name__.lstrip('_')}{name}" if is_mangled else name)
    return tuple([name for name in names if name not in ("__dict__", "__weakref__")])


def _hides_its_dict(kind: type) -> bool:
    """Behind a property that shows something else, as Munch does."""
    for base in kind.__mro__:
        if "__dict__" in base.__dict__:
            return type(base.__dict__["__dict__"]) is property and kind.__dictoffset__ != 0
    return False


_slot_names._dynamo_marked_constant = True  # type: ignore[attr-defined]  # as `is_imported` is
_hides_its_dict._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _instance_dict(x: Any) -> dict[str, Any]:
    return _capsule.instance_dict(x) if _hides_its_dict(type(x)) else getattr(x, "__dict__", {})


def _attributes(x: Any) -> dict[str, Any]:
    found = dict(_instance_dict(x))
    for name in _slot_names(type(x)):
        if hasattr(x, name):
            found[name] = getattr(x, name)
    return found


def _contents(x: Any) -> Iterable[Any]:
    """The items and attributes of the containers that can be read with no code of the user's."""
    kind = type(x)
    if issubclass(kind, dict):
        return [*dict.values(x), *_attributes(x).values()]
    if issubclass(kind, BUILT_IN_CONTAINERS):
        return x if kind is list or kind is tuple else [*x, *_attributes(x).values()]
    is_record = dataclasses.is_dataclass(kind) or issubclass(kind, (UserDict, UserList))
    return _attributes(x).values() if is_record else ()


def _holds_array(value: Any, owner: Any) -> bool:
    """False for what leads back to its owner, or goes on and on: a link to a parent, for one."""
    if type(value) in _PLAIN:
        return False
    found, level = False, [value]
    for _ in range(_SEARCH_DEPTH):
        below: list[Any] = []
        for each in level:
            if type(each) is dict:
                below.extend(each.values())
            elif each is owner:
                return False
            elif is_array_like(each):
                found = True
            else:
                below.extend(_contents(each))
        level = list({id(each): each for each in below if type(each) not in _PLAIN}.values())
        if not level:
            return found
    return False


def _object(x: Any, storage: str, keys: Any, items: list[Any], attributes: dict[str, Any]) -> Node:
    """A container with attributes. One that holds an array is a child too, unless it only repeats
    an item. `storage` names the built-in type, or the attribute, that holds the items."""
    names, aliases, kept = [], [], {}
    for name, value in attributes.items():
        if name in keys and items[keys.index(name)] is value:
            aliases.append((name, keys.index(name)))
        elif name == "_metadata" and type(x) is OrderedDict:
            kept[name] = value  # a state_dict's versions, which are slow to search
        elif _holds_array(value, x):
            names.append(name)
        else:
            kept[name] = value
    detail = type(x), storage, keys, tuple(names), tuple(aliases), _keep(kept)
    return "object", detail, items + [attributes[name] for name in names]


def _plain_dict(x: Any) -> Node | None:
    """For a mapping that cannot keep its type. One with a `__copy__`, such as a FITS header, or
    with repeated keys, is more than its items, and is left whole unless it holds an array."""
    pairs = list(x.items())
    keys, values = tuple([key for key, _ in pairs]), [value for _, value in pairs]
    repeats = len(set(keys)) < len(keys)
    is_more = repeats or (isinstance(x, MutableMapping) and hasattr(type(x), "__copy__"))
    if is_more and not any(isinstance(each, Mapping) or _holds_array(each, x) for each in values):
        return None
    if repeats:
        raise ValueError("a key occurs twice, and a dict would keep one of its values")
    return "mapping", (dict, keys), values


def _tied_to(attributes: dict[str, Any]) -> list[Any]:
    return [value.__self__ for value in attributes.values() if hasattr(value, "__self__")]


def _by_copying(x: Any) -> Node | None:
    """For a dict whose attributes are tied to one another, as a SortedDict's are. Only its class
    knows how to make another."""
    keys = tuple(x.keys())
    blank = copy.copy(x) if hasattr(type(x), "__copy__") else x
    if any(a is b for a in _tied_to(_attributes(blank)) for b in _tied_to(_attributes(x))):
        return _plain_dict(x)  # a write to such a copy would reach the source
    try:
        for key in keys:
            blank[key] = None
    except Exception:  # it is frozen, or checks its values
        return _plain_dict(x)
    return "copy", (type(x), keys, _Kept({"blank": blank})), [x[key] for key in keys]


def _dict_subclass(x: Any) -> Node | None:
    attributes = _attributes(x)
    if type(x) is OrderedDict and not attributes:
        return "mapping", (OrderedDict, tuple(x)), x.values()
    if len(x) != dict.__len__(x):
        return _plain_dict(x)
    if _tied_to(attributes):
        return _by_copying(x)
    base: Any = OrderedDict if isinstance(x, OrderedDict) else dict
    storage = base.__name__
    if _instance_dict(x) is x:
        storage, attributes = "own dict", {}
    if isinstance(x, defaultdict):
        attributes["default_factory"] = x.default_factory
    keys = tuple(base.keys(x))
    # An OrderedDict looks each value up, though it is seldom in another order than its dict.
    values = dict.values(x) if keys == tuple(dict.keys(x)) else base.values(x)
    return _object(x, storage, keys, list(values), attributes)


def _sequence_subclass(x: Any) -> Node:
    kind = type(x)
    if hasattr(kind, "n_sequence_fields"):
        return "sequence", kind, x  # a named tuple written in C, such as what torch.max returns
    is_named = isinstance(x, tuple) and hasattr(x, "_fields") and hasattr(x, "_make")
    attributes = _attributes(x) if not is_named or hasattr(x, "__dict__") else {}
    if is_named and not attributes:
        return "namedtuple", kind, x
    keys = tuple(range(len(x)))
    if isinstance(x, deque):
        return _object(x, "deque", keys, list(x), {"maxlen": x.maxlen, **attributes})
    if isinstance(x, list):
        return _object(x, "list", keys, list(x), attributes)
    if is_named:
        return _object(x, "tuple", x._fields, list(x), attributes)
    if not hasattr(x, "__dict__") and "__slots__" not in kind.__dict__:
        return "sequence", kind, x  # written in C
    return _object(x, "tuple", keys, list(x), attributes)


def _shows(x: Any, key: Any, stored: Any) -> bool:
    """Whether an item is what is stored for it. Flax's mappings wrap the dicts inside them."""
    item = x[key]
    return item is stored or (type(stored) is dict and type(item) is type(x))


def _wrapper(x: Any) -> Node | None:
    """A mapping or a sequence that keeps its items in one attribute, as UserDict does."""
    is_mapping, attributes = isinstance(x, Mapping), _attributes(x)
    for name, inner in attributes.items():
        if type(inner) is (dict if is_mapping else list) and len(inner) == len(x):
            keys = tuple(inner) if is_mapping else tuple(range(len(inner)))
            has_its_keys = not is_mapping or set(keys) == set(x.keys())
            if has_its_keys and all(_shows(x, key, inner[key]) for key in keys):
                others = {key: value for key, value in attributes.items() if key != name}
                return _object(x, f".{name}", keys, [inner[key] for key in keys], others)
    return None


def _by_attributes(x: Any, fields: Collection[str]) -> Node:
    attributes = _attributes(x)
    keys = tuple([name for name in fields if hasattr(x, name)])
    items = [getattr(x, name) for name in keys]
    others = {name: value for name, value in attributes.items() if name not in keys}
    return (
        _object(x, "attributes", keys, items, others)
        if others
        else ("dataclass", (type(x), keys), items)
    )


def _torch_nodes() -> Any:
    """PyTorch's pytree registry has no public name."""
    try:
        from torch.utils._pytree import SUPPORTED_NODES
    except ImportError:
        warnings.warn(
            "dlbridge cannot find this PyTorch's pytree registry, so the arrays inside classes "
            "that are registered there are left as they are. Upgrade dlbridge.",
            RuntimeWarning,
            stacklevel=1,
        )
        return {}
    return SUPPORTED_NODES


def _registered(x: Any) -> Node | None:
    """A class that was registered as a pytree node, with JAX or with PyTorch."""
    if is_imported("jax"):
        import jax

        children, definition = jax.tree_util.tree_flatten(x, lambda node: node is not x)
        if definition.node_data() is not None:
            return "pytree", definition, children
    if is_imported("torch") and (rules := _torch_nodes().get(type(x))):
        children, context = rules.flatten_fn(x)
        return "torch pytree", (type(x), _Kept({"context": context})), children
    return None


def _is_model_cache(kind: type) -> bool:
    """Those of Hugging Face's models are in most results, and are no pytrees by default."""
    return any(base.__module__ == "transformers.cache_utils" for base in kind.__mro__)


def take_apart(x: Any) -> Node | None:
    """None for what is no container."""
    kind = type(x)
    if kind is tuple or kind is list:
        return "sequence", kind, x
    if kind is dict:
        return "mapping", (kind, tuple(x)), x.values()
    if isinstance(x, _VALUES) or is_array_like(x):
        return None
    if isinstance(x, BUILT_IN_CONTAINERS) and not issubclass(kind, BUILT_IN_CONTAINERS):  # a proxy
        return _plain_dict(x) if isinstance(x, dict) else ("sequence", list, list(x))
    if isinstance(x, dict):
        return _dict_subclass(x)
    if isinstance(x, (tuple, list, deque)):
        return _sequence_subclass(x)
    if hasattr(kind, "to_tensordict"):
        keys = tuple(x.keys())
        layout = tuple(x.batch_size), tuple(x.names)
        return (
            "tensordict",
            (kind, keys, layout),
            [x[key] if isinstance(x, Mapping) else getattr(x, key) for key in keys],
        )
    if isinstance(x, ChainMap) or _is_model_cache(kind):
        return _by_attributes(x, tuple(_attributes(x)))
    if isinstance(x, Mapping):
        return _wrapper(x) or _registered(x) or _plain_dict(x)
    if dataclasses.is_dataclass(x):
        return _by_attributes(x, [field.name for field in dataclasses.fields(x)])
    if isinstance(x, Sequence) and not isinstance(x, (range, bytearray, memoryview)):
        if node := _wrapper(x) or _registered(x):
            return node
        return ("sequence", list, list(x)) if any(_holds_array(item, x) for item in x) else None
    return _registered(x)


def _holding(kind: Any, storage: str, keys: Any, items: list[Any], state: dict[str, Any]) -> Any:
    """An instance with its items, and none of its attributes yet."""
    if storage == "tuple":
        return tuple.__new__(kind, items)
    if kind is deque:
        return deque(items, state.pop("maxlen"))
    if storage in ("list", "deque"):
        base: Any = list if storage == "list" else deque
        result = base.__new__(kind)
        if base is deque:
            deque.__init__(result, (), state.pop("maxlen"))
        if kind.extend is base.extend:  # torch.compile traces only this spelling
            result.extend(items)
        else:
            base.extend(result, items)
        return result
    if kind is OrderedDict:  # such as a state_dict, for which the loop below is slow
        return OrderedDict(zip(keys, items, strict=True))
    if storage in ("dict", "own dict", "OrderedDict"):
        base = OrderedDict if storage == "OrderedDict" else dict
        result = base.__new__(kind)
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(result, key, item)
        if storage == "own dict":
            state["__dict__"] = result
        return result
    if storage == "attributes":
        state.update(zip(keys, items, strict=True))
    else:
        is_mapping = issubclass(kind, Mapping)
        state[storage[1:]] = dict(zip(keys, items, strict=True)) if is_mapping else items
    return object.__new__(kind)


def _build_object(detail: Any, values: list[Any]) -> Any:
    kind, storage, keys, names, aliases, kept = detail
    items = values[: len(keys)]
    state = dict(kept.values if isinstance(kept, _Kept) else kept or ())
    state.update(zip(names, values[len(keys) :], strict=True))
    for name, place in aliases:
        state[name] = items[place]
    try:
        result = _holding(kind, storage, keys, items, state)
    except TypeError:  # a type written in C, with state of its own
        is_mapping = issubclass(kind, Mapping) or storage == "attributes"
        return dict(zip(keys, items, strict=True)) if is_mapping else items
    for name, value in state.items():
        if isinstance(getattr(kind, name, None), property) and kind.__dictoffset__:
            _instance_dict(result)[name] = value
        else:
            object.__setattr__(result, name, value)
    return result


def _build_tensordict(kind: Any, items: dict[Any, Any], layout: Any) -> Any:
    """It would turn any other array into a PyTorch tensor."""
    import torch
    from tensordict import TensorDict

    batch, names = layout
    for item in items.values():
        is_its_own = isinstance(item, torch.Tensor) or hasattr(item, "to_tensordict")
        if is_its_own and tuple(item.shape[: len(batch)]) != batch:
            return items
        if not is_its_own and (is_array_like(item) or type(item) is dict):
            return items
    built = TensorDict(items, batch, names=names if any(names) else None)
    return built if issubclass(kind, Mapping) else kind.from_tensordict(built)


def put_together(tag: str, detail: Any, values: list[Any]) -> Any:
    """A container like the one that was taken apart, around other values. It is a plain dict or
    list where its own type cannot hold them."""
    if tag == "sequence":
        return detail(values)
    if tag == "namedtuple":
        return detail._make(values)
    if tag == "pytree":
        return detail.unflatten(values)
    if tag == "torch pytree":
        return _torch_nodes()[detail[0]].unflatten_fn(values, detail[1].values["context"])
    if tag == "object":
        return _build_object(detail, values)
    kind, items = detail[0], dict(zip(detail[1], values, strict=True))
    if tag == "tensordict":
        return _build_tensordict(kind, items, detail[2])
    if tag == "copy":
        result = copy.copy(detail[2].values["blank"])
        for key, value in items.items():
            result[key] = value
        return result
    if tag == "dataclass":
        result = object.__new__(kind)
        for name, value in items.items():
            object.__setattr__(result, name, value)
        return result
    try:
        return items if kind is dict else kind(items)
    except TypeError:  # a stored structure may name any mapping, such as defaultdict
        return items


def steps(tag: str, detail: Any, count: int) -> Sequence[Any]:
    """The key, field name or position of each child."""
    if tag in ("mapping", "dataclass", "tensordict", "copy"):
        keys: Sequence[Any] = detail[1]
        return keys
    if tag == "object":
        return (*detail[2], *detail[3])
    return detail._fields if tag == "namedtuple" else range(count)


def step_text(node: Node, index: int) -> str:
    """One step of a path as users write it: `['image']`, `[0]` or `.label`."""
    tag, detail, children = node
    step = steps(tag, detail, len(children))[index]
    is_attribute = tag in ("dataclass", "namedtuple")
    if tag == "object":
        is_field = detail[1] in ("attributes", "tuple") and isinstance(step, str)
        is_attribute = is_field or index >= len(detail[2])
    return f".{step}" if is_attribute else f"[{step!r}]"


def _take_apart_or_refuse(x: Any) -> Node | None:
    try:
        return take_apart(x)
    except Exception as error:
        raise blamed(x, error, "Pass its arrays in a dict") from error


def _put_together_or_refuse(tag: str, detail: Any, values: list[Any]) -> Any:
    try:
        return put_together(tag, detail, values)
    except Exception as error:
        raise ExchangeError(
            f"cannot rebuild a container around the converted arrays: {type(error).__name__}: "
            f"{error}. Pass its arrays in a dict."
        ) from error


def _place_error(error: BaseException, path: str) -> None:
    if isinstance(error, BridgeError) and error.args:
        error.args = (f"at {path}: {error.args[0]}", *error.args[1:])


_capsule.install(
    Columns=Columns,
    take_apart=_take_apart_or_refuse,
    put_together=_put_together_or_refuse,
    step_text=step_text,
    place_error=_place_error,
)
