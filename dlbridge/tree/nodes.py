"""A container as a node: a tag, what is needed to rebuild it, and its children."""

from __future__ import annotations

import copy
import dataclasses
from collections import ChainMap, OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any

from dlbridge.imports import is_imported
from dlbridge.tree.inspection import (
    BUILT_IN_CONTAINERS,
    VALUES,
    Kept,
    Node,
    attributes_of,
    holds_array,
    instance_dict,
    is_array_like,
    keep,
    stored_items,
    torch_nodes,
)


def _object(x: Any, storage: str, keys: Any, items: list[Any], attributes: dict[str, Any]) -> Node:
    """A container with attributes. One that holds an array is a child too, unless it only repeats
    an item. `storage` names the built-in type, or the attribute, that holds the items."""
    names, aliases, kept = [], [], {}
    for name, value in attributes.items():
        if name in keys and items[keys.index(name)] is value:
            aliases.append((name, keys.index(name)))
        elif name == "_metadata" and type(x) is OrderedDict:
            kept[name] = value  # a state_dict's versions, which are slow to search
        elif holds_array(value, x):
            names.append(name)
        else:
            kept[name] = value
    detail = type(x), storage, keys, tuple(names), tuple(aliases), keep(kept)
    return "object", detail, items + [attributes[name] for name in names]


def _plain_dict(x: Any) -> Node | None:
    """For a mapping that cannot keep its type. One with a `__copy__`, such as a FITS header, or
    with repeated keys, is more than its items, and is left whole unless it holds an array."""
    pairs = list(x.items())
    keys, values = tuple([key for key, _ in pairs]), [value for _, value in pairs]
    repeats = len(set(keys)) < len(keys)
    is_more = repeats or (isinstance(x, MutableMapping) and hasattr(type(x), "__copy__"))
    if is_more and not any(isinstance(each, Mapping) or holds_array(each, x) for each in values):
        return None
    if repeats:
        raise ValueError("a key occurs twice, and a dict would keep one of its values")
    return "mapping", (dict, keys), values


def _plain_list(x: Any) -> Node | None:
    """For a sequence that cannot keep its type. It is left whole unless it holds an array."""
    return ("sequence", list, list(x)) if any(holds_array(item, x) for item in x) else None


def _tied_to(attributes: dict[str, Any]) -> list[Any]:
    """The objects whose methods are among them. A function written in C has a `__self__` too."""
    owners = [getattr(value, "__self__", None) for value in attributes.values()]
    return [each for each in owners if not isinstance(each, (type(None), type, ModuleType))]


def _by_copying(x: Any) -> Node | None:
    """For a dict whose attributes are tied to one another, as a SortedDict's are. Only its class
    knows how to make another."""
    keys = tuple(x.keys())
    blank = copy.copy(x) if hasattr(type(x), "__copy__") else x
    if any(a is b for a in _tied_to(attributes_of(blank)) for b in _tied_to(attributes_of(x))):
        return _plain_dict(x)  # a write to such a copy would reach the source
    try:
        for key in keys:
            blank[key] = None
    except Exception:  # it is frozen, or checks its values
        return _plain_dict(x)
    return "copy", (type(x), keys, Kept({"blank": blank})), [x[key] for key in keys]


def _dict_subclass(x: Any) -> Node | None:
    attributes = attributes_of(x)
    if type(x) is OrderedDict and not attributes:
        return "mapping", (OrderedDict, tuple(x)), x.values()
    if len(x) != dict.__len__(x):
        return _plain_dict(x)
    if _tied_to(attributes):
        return _by_copying(x)
    base: Any = OrderedDict if isinstance(x, OrderedDict) else dict
    storage = base.__name__
    if instance_dict(x) is x:
        storage, attributes = "own dict", {}
    if isinstance(x, defaultdict):
        attributes["default_factory"] = x.default_factory
    keys = tuple(base.keys(x))
    # An OrderedDict looks each value up, though it is seldom in another order than its dict.
    values = dict.values(x) if keys == tuple(dict.keys(x)) else base.values(x)
    return _object(x, storage, keys, list(values), attributes)


def _sequence_subclass(x: Any) -> Node | None:
    kind = type(x)
    if hasattr(kind, "n_sequence_fields"):
        return "sequence", kind, x  # a named tuple written in C, such as what torch.max returns
    is_named = isinstance(x, tuple) and hasattr(x, "_fields") and hasattr(x, "_make")
    attributes = attributes_of(x) if not is_named or hasattr(x, "__dict__") else {}
    if is_named and not attributes:
        return "namedtuple", kind, stored_items(x)
    items = list(stored_items(x))
    if not items and len(x) and not any(holds_array(value, x) for value in attributes.values()):
        return _plain_list(x)  # it makes its items on request
    keys = tuple(range(len(items)))
    if isinstance(x, deque):
        return _object(x, "deque", keys, items, {"maxlen": x.maxlen, **attributes})
    if isinstance(x, list):
        return _object(x, "list", keys, items, attributes)
    if is_named:
        return _object(x, "tuple", x._fields, items, attributes)
    if not hasattr(x, "__dict__") and "__slots__" not in kind.__dict__:
        return "sequence", kind, x  # written in C
    return _object(x, "tuple", keys, items, attributes)


def _shows(x: Any, key: Any, stored: Any) -> bool:
    """Whether an item is what is stored for it. Flax's mappings wrap the dicts inside them."""
    item = x[key]
    return item is stored or (type(stored) is dict and type(item) is type(x))


def _wrapper(x: Any) -> Node | None:
    """A mapping or a sequence that keeps its items in one attribute, as UserDict does."""
    is_mapping, attributes = isinstance(x, Mapping), attributes_of(x)
    for name, inner in attributes.items():
        if type(inner) is (dict if is_mapping else list) and len(inner) == len(x):
            keys = tuple(inner) if is_mapping else tuple(range(len(inner)))
            has_its_keys = not is_mapping or set(keys) == set(x.keys())
            if has_its_keys and all(_shows(x, key, inner[key]) for key in keys):
                others = {key: value for key, value in attributes.items() if key != name}
                return _object(x, f".{name}", keys, [inner[key] for key in keys], others)
    return None


def _by_attributes(x: Any, fields: Collection[str]) -> Node:
    attributes = attributes_of(x)
    keys = tuple([name for name in fields if hasattr(x, name)])
    items = [getattr(x, name) for name in keys]
    others = {name: value for name, value in attributes.items() if name not in keys}
    return (
        _object(x, "attributes", keys, items, others)
        if others
        else ("dataclass", (type(x), keys), items)
    )


def _registered(x: Any) -> Node | None:
    """A class that was registered as a pytree node, with JAX or with PyTorch."""
    if is_imported("jax"):
        import jax

        children, definition = jax.tree_util.tree_flatten(x, lambda node: node is not x)
        if definition.node_data() is not None:
            return "pytree", definition, children
    if is_imported("torch") and (rules := torch_nodes().get(type(x))):
        children, context = rules.flatten_fn(x)
        return "torch pytree", (type(x), Kept({"context": context})), children
    return None


def is_model_cache(kind: type) -> bool:
    """Those of Hugging Face's models are in most results, and are no pytrees by default."""
    return any(base.__module__ == "transformers.cache_utils" for base in kind.__mro__)


def take_apart(x: Any) -> Node | None:
    """None for what is no container."""
    kind = type(x)
    if kind is tuple or kind is list:
        return "sequence", kind, x
    if kind is dict:
        return "mapping", (kind, tuple(x)), x.values()
    if isinstance(x, VALUES) or is_array_like(x):
        return None
    if isinstance(x, BUILT_IN_CONTAINERS) and not issubclass(kind, BUILT_IN_CONTAINERS):  # a proxy
        return _plain_dict(x) if isinstance(x, dict) else ("sequence", list, list(x))
    if isinstance(x, dict):
        return None if hasattr(kind, "nnz") else _dict_subclass(x)  # SciPy's DOK is one array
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
    if isinstance(x, ChainMap) or is_model_cache(kind):
        return _by_attributes(x, tuple(attributes_of(x)))
    if isinstance(x, Mapping):
        return _wrapper(x) or _registered(x) or _plain_dict(x)
    if dataclasses.is_dataclass(x):
        return _by_attributes(x, [field.name for field in dataclasses.fields(x)])
    if isinstance(x, Sequence) and not isinstance(x, (range, bytearray, memoryview)):
        return _wrapper(x) or _registered(x) or _plain_list(x)
    return _registered(x)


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
