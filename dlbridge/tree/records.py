"""Objects with named fields that are no dataclasses: those of attrs, pydantic and PyTorch
Geometric, and `SimpleNamespace`. Programs keep their settings in them too, so one is a container
only while it holds an array.
"""

from __future__ import annotations

import weakref
from types import SimpleNamespace
from typing import Any, NamedTuple

from dlbridge.tree.inspection import ARRAY_PROTOCOLS, attributes_of, derives_from, fields_of

_EXTRA = "__pydantic_extra__"
_PER_MODEL = ("__pydantic_fields_set__", "__pydantic_private__", "__fields_set__")
"""Assigning to a pydantic model changes these, so two models cannot share them."""
_STORES = "_store", "_global_store", "_node_store_dict", "_edge_store_dict"


class Record(NamedTuple):
    storage: str
    fields: dict[Any, Any]
    attributes: dict[str, Any]


def _model(x: Any) -> Record:
    kind = type(x)
    declared = kind.model_fields if hasattr(kind, "model_fields") else kind.__fields__
    fields, attributes = fields_of(x, declared)
    if (extra := attributes.get(_EXTRA)) is not None:
        fields.update(extra := extra.copy())
        attributes[_EXTRA] = tuple(extra)
    return Record("pydantic", fields, attributes)


def model_state(fields: dict[Any, Any], attributes: dict[str, Any]) -> dict[str, Any]:
    own = {name: attributes[name].copy() for name in _PER_MODEL if attributes.get(name) is not None}
    if attributes.get(_EXTRA) is not None:
        own[_EXTRA] = {name: fields.pop(name) for name in attributes[_EXTRA]}
    return fields | attributes | own


def _graph(x: Any) -> Record:
    """A graph keeps its items in stores: one of its own, and one for each type of node or edge."""
    attributes = attributes_of(x)
    fields: dict[Any, Any] = {}
    stores = []
    for store in x.stores:
        rest = vars(store).copy()
        items, key = rest.pop("_mapping").copy(), rest.get("_key")
        fields.update(items if key is None else {key: items})
        rest.pop("_parent", None)
        rest.pop("_cached_attr", None)
        stores.append((type(store), rest))
    attributes.update({name: None for name in _STORES if name in attributes}, stores=stores)
    return Record("graph", fields, attributes)


def build_graph(kind: type, fields: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    graph: Any = object.__new__(kind)
    stores, own = attributes.pop("stores"), vars(graph)
    own.update(attributes)
    own.update({name: {} for name in _STORES[2:] if name in own})
    for store_kind, rest in stores:
        store, key = object.__new__(store_kind), rest.get("_key")
        items = fields if key is None else fields.pop(key)
        vars(store).update(rest, _mapping=items, _parent=weakref.ref(graph))
        if key is None:
            own["_store" if "_store" in own else "_global_store"] = store
        else:
            own["_edge_store_dict" if isinstance(key, tuple) else "_node_store_dict"][key] = store
    return graph


def as_record(x: Any) -> Record | None:
    kind = type(x)
    if issubclass(kind, SimpleNamespace):
        is_array = any(name in vars(x) for name in ARRAY_PROTOCOLS)
        return None if is_array else Record("attributes", *fields_of(x, tuple(vars(x))))
    if hasattr(kind, "__attrs_attrs__"):
        return Record("attributes", *fields_of(x, [field.name for field in kind.__attrs_attrs__]))
    if derives_from(kind, "pydantic", "BaseModel"):
        return _model(x)
    return _graph(x) if derives_from(kind, "torch_geometric", "BaseData") else None
