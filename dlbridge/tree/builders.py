"""A container from a node's tag and detail, around other children."""

from __future__ import annotations

import copy
from collections import OrderedDict, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from dlbridge.tree.inspection import Kept, instance_dict, is_array_like
from dlbridge.tree.pytrees import torch_nodes
from dlbridge.tree.records import build_graph, model_state


def _blank(kind: Any) -> Any:
    return (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__(kind)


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
    elif storage == "pydantic":
        state.update(model_state(dict(zip(keys, items, strict=True)), state))
    else:
        is_mapping = issubclass(kind, Mapping)
        state[storage[1:]] = dict(zip(keys, items, strict=True)) if is_mapping else items
    return _blank(kind)


def _set_attribute(x: Any, name: str, value: Any) -> None:
    if isinstance(getattr(type(x), name, None), property) and type(x).__dictoffset__:
        instance_dict(x)[name] = value
    else:
        object.__setattr__(x, name, value)


def _build_object(detail: Any, values: list[Any]) -> Any:
    kind, storage, keys, names, aliases, kept = detail
    items = values[: len(keys)]
    state = dict(kept.values if isinstance(kept, Kept) else kept or ())
    state.update(zip(names, values[len(keys) :], strict=True))
    for name, place in aliases:
        state[name] = items[place]
    if storage == "graph":
        return build_graph(kind, dict(zip(keys, items, strict=True)), state)
    try:
        result = _holding(kind, storage, keys, items, state)
    except TypeError:  # a type written in C, with state of its own
        is_mapping = issubclass(kind, Mapping) or storage == "attributes"
        return dict(zip(keys, items, strict=True)) if is_mapping else items
    for name, value in state.items():
        _set_attribute(result, name, value)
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
        return torch_nodes()[detail[0]].unflatten_fn(values, detail[1].values["context"])
    if tag == "object":
        return _build_object(detail, values)
    if tag == "link":
        owner, value = values
        if type(owner) not in (dict, list):  # which have lost all their attributes
            _set_attribute(owner, detail, value)
        return owner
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
