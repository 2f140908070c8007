"""JAX's sparse arrays, and its arrays that lie on several devices."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from dlbridge.errors import type_name
from dlbridge.frameworks.base import Region, Sharding
from dlbridge.frameworks.parts.forms import Sharded, Sparse, SparseForm, refusal


def _region(index: tuple[slice, ...], shape: tuple[int, ...]) -> Region:
    return tuple(range(size)[part] for part, size in zip(index, shape, strict=True))


def _fitted(sharding: Any, shape: tuple[int, ...]) -> Any:
    """Every device gets the whole of an array that cannot be divided so, such as a scalar."""
    try:
        sharding.devices_indices_map(shape)
    except (ValueError, IndexError, AssertionError):
        mesh = getattr(sharding, "mesh", None)
        if mesh is None:  # pmap's
            mesh = jax.sharding.Mesh(sorted(sharding.device_set, key=lambda d: d.id), "devices")
        return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return sharding


def _regions(sharding: Any, shape: tuple[int, ...]) -> list[tuple[Region, Any]]:
    places = _fitted(sharding, shape).addressable_devices_indices_map(shape)
    return [(_region(index, shape), device) for device, index in places.items()]


def _is_spread(sharding: Any, x: Any) -> bool:
    """A tracer's devices are for its trace to choose."""
    return isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and x.sharding == sharding)


@cache
def describe(sharding: Any) -> Sharding:
    return Sharding(
        partial(_regions, sharding),
        lambda shape, shards: jax.make_array_from_single_device_arrays(
            shape, _fitted(sharding, shape), shards
        ),
        partial(_is_spread, sharding),
        not sharding.is_fully_addressable,
    )


def _take_shards_apart(x: Any) -> Sharded:
    if not (x.is_fully_addressable or x.is_fully_replicated):
        raise refusal(
            "a sharded JAX array that lies partly in other processes",
            "Gather it with jax.experimental.multihost_utils.process_allgather(x, tiled=True), "
            "or pass the data of x.addressable_shards",
        )
    ordered = sorted(x.addressable_shards, key=lambda shard: shard.device.id)
    shards = [(_region(shard.index, x.shape), shard.data) for shard in ordered]
    gather = partial(jax.device_put, x, ordered[0].device)
    return Sharded("jax", x.shape, shards, gather, describe(x.sharding))


def take_apart(x: Any) -> Sparse | Sharded:
    if isinstance(x, jax.Array):
        return _take_shards_apart(x)
    from jax.experimental import sparse

    shape = tuple(x.shape)
    if isinstance(x, sparse.COO):
        return Sparse("jax", "coo", shape, x.data, (x.row, x.col), is_padded=True)
    if isinstance(x, sparse.CSR | sparse.CSC):
        name = "csr" if isinstance(x, sparse.CSR) else "csc"
        return Sparse("jax", name, shape, x.data, (x.indptr, x.indices), is_padded=True)
    if x.n_batch:
        coo = "x" if isinstance(x, sparse.BCOO) else "x.to_bcoo()"
        raise refusal(
            f"a batched sparse array ({type_name(x)}, n_batch={x.n_batch})",
            f"Pass {coo}.update_layout(n_batch=0)",
        )
    rule = x.indices_sorted, x.unique_indices, True
    if isinstance(x, sparse.BCOO):
        return Sparse("jax", "coo", shape, x.data, (x.indices,), "by_entry", *rule)
    return Sparse("jax", "csr", shape, x.data, (x.indptr, x.indices), "apart", *rule)


def _build(parts: Sparse, source: Any) -> Any:
    from jax.experimental import sparse

    kind = sparse.BCOO if parts.format == "coo" else sparse.BCSR
    return kind(
        (parts.values, *reversed(parts.indices)),
        shape=parts.shape,
        indices_sorted=parts.is_sorted,
        unique_indices=parts.is_unique,
    )


def build_traced(parts: Sparse) -> Any:
    """From parts in any format and order."""
    first, count = parts.indices[0], parts.values.shape[0]
    if parts.format == "csr":
        return _build(replace(parts, indices=(first, parts.indices[1].astype(first.dtype))), None)
    if parts.format == "csc":  # which leaves unused entries in a column past the end
        columns = jnp.searchsorted(first, jnp.arange(count), side="right") - 1
        stacked = jnp.stack([parts.indices[1], columns.astype(first.dtype)], 1)
    elif parts.stacking == "apart":
        stacked = jnp.stack(parts.indices, 1)
    else:
        stacked = first.T if parts.stacking == "by_axis" else first
    return _build(replace(parts, format="coo", indices=(stacked,)), None)


SPARSE = SparseForm(
    title="JAX",
    widths={"coo": (32, 64), "csr": (32, 64)},
    stacking="by_entry",
    build=_build,
    has_dense_axes=True,
)
