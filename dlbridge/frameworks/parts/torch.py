"""PyTorch's sparse and jagged tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from dlbridge.frameworks.parts.forms import Rows, Sparse, SparseForm, refusal

_COMPRESSED = {torch.sparse_csr: "csr", torch.sparse_csc: "csc"}
_LAYOUTS = {name: layout for layout, name in _COMPRESSED.items()}


def _take_jagged_apart(x: Any) -> Rows:
    if x.layout != torch.jagged:
        raise refusal(
            "a nested tensor of the strided layout: it has no offsets",
            "Make it with layout=torch.jagged, or pass x.unbind()",
        )
    if x.lengths() is not None or isinstance(x.shape[1], int):
        raise refusal(
            "a jagged tensor that is transposed, or has gaps between its rows",
            "Make its second axis the ragged one, and pass x.contiguous()",
        )
    return Rows("torch", [(x.values(), x.offsets())], is_loose=True)


def settled(x: Any) -> Any:
    """With the same entries whether autograd follows it or not, as a replay needs."""
    return x.coalesce() if x.layout == torch.sparse_coo else x


def take_apart(x: Any) -> Sparse | Rows:
    """Autograd follows the values, if it follows `x`."""
    if x.is_nested:
        return _take_jagged_apart(x)
    shape = tuple(x.shape)
    if x.layout == torch.sparse_coo:
        x = x.coalesce() if x.requires_grad else x  # only then do its values have a gradient
        done = x.is_coalesced()
        values = x.values() if done else x._values()
        return Sparse("torch", "coo", shape, values, (x._indices(),), "by_axis", done, done)
    name = _COMPRESSED.get(x.layout)
    if name is None:
        raise refusal(f"a sparse tensor of blocks ({x.layout})", "Pass x.to_sparse_coo()")
    if x.ndim > 2 + x.dense_dim():
        raise refusal(
            f"a batched sparse tensor ({x.layout}, shape {shape})",
            "Pass its matrices one by one, as [x[i] for i in range(len(x))]",
        )
    is_csr = name == "csr"
    indices = (x.crow_indices(), x.col_indices()) if is_csr else (x.ccol_indices(), x.row_indices())
    return Sparse("torch", name, shape, x.values(), indices, "apart", True, True)


def _compressed_in_graph(sparse: Sparse) -> Any:
    """By way of COO, since the backward pass of the usual constructor makes the matrix dense."""
    offsets, minor = sparse.indices
    major = torch.repeat_interleave(offsets.diff().long(), output_size=len(minor))
    is_csr = sparse.format == "csr"
    indices = torch.stack([major, minor.long()] if is_csr else [minor.long(), major])
    coo = _build(replace(sparse, format="coo", indices=(indices,), is_sorted=is_csr), None)
    return coo.coalesce().to_sparse(layout=_LAYOUTS[sparse.format])


def _build(sparse: Sparse, source: Any) -> Any:
    values, shape = sparse.values, sparse.shape
    # Without device=, it would move the parts to the default one.
    if sparse.format == "coo":
        return torch.sparse_coo_tensor(
            sparse.indices[0],
            values,
            shape,
            device=values.device,
            check_invariants=False,
            is_coalesced=sparse.is_sorted and sparse.is_unique,
        )
    if values.requires_grad:
        return _compressed_in_graph(sparse)
    layout = _LAYOUTS[sparse.format]
    return torch.sparse_compressed_tensor(
        *sparse.indices, values, shape, layout=layout, device=values.device, check_invariants=False
    )


def add_up(values: Any, order: Any, groups: Any, count: int) -> Any:
    """`count` sums, to which `values[order]` go as `groups` says."""
    order, groups = (torch.as_tensor(index, device=values.device) for index in (order, groups))
    return values.new_zeros((count, *values.shape[1:])).index_add(0, groups, values[order])


def make_ragged(values: Any, offsets: Any, host_offsets: Callable[[], Any] | None = None) -> Any:
    """PyTorch pads to the length of all the values, unless it is told that of the longest row.
    `host_offsets` gives them as a NumPy array, which may save a wait for the device."""
    ends = offsets if host_offsets is None else host_offsets()
    lengths = ends[1:] - ends[:-1]
    least, most = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, min_seqlen=least, max_seqlen=most
    )


SPARSE = SparseForm(
    title="PyTorch",
    widths={"coo": (64,), "csr": (32, 64), "csc": (32, 64)},
    stacking="by_axis",
    build=_build,
    has_dense_axes=True,
    takes_strides=False,  # it accepts any, and some of its kernels then compute wrong values
)
