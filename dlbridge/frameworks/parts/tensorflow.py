"""TensorFlow's SparseTensor, IndexedSlices and RaggedTensor."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from dlbridge.errors import type_name
from dlbridge.frameworks.parts.forms import Rows, Sparse, SparseForm, refusal


def _shape_of(x: Any) -> tuple[int, ...]:
    shape = None if x.dense_shape is None else tf.get_static_value(x.dense_shape)
    if shape is None and isinstance(x, tf.SparseTensor) and x.shape.is_fully_defined():
        shape = x.shape
    if shape is None:
        raise refusal(
            f"a sparse tensor ({type_name(x)}) whose shape is not known",
            "Give it a constant dense_shape",
        )
    return tuple(map(int, shape))


def take_apart(x: Any) -> Sparse | Rows:
    if isinstance(x, tf.SparseTensor):
        return Sparse("tensorflow", "coo", _shape_of(x), x.values, (x.indices,), "by_entry")
    if isinstance(x, tf.IndexedSlices):
        return Sparse("tensorflow", "coo", _shape_of(x), x.values, (x.indices,))
    if x.ragged_rank > 1:
        raise refusal(
            f"a ragged tensor with {x.ragged_rank} ragged axes",
            "Pass x.flat_values and x.nested_row_splits side by side",
        )
    return Rows("tensorflow", [(x.values, x.row_splits)])


def _build(sparse: Sparse, source: Any) -> Any:
    return tf.SparseTensor(sparse.indices[0], sparse.values, sparse.shape)


def make_ragged(values: Any, offsets: Any) -> Any:
    return tf.RaggedTensor.from_row_splits(values, offsets, validate=False)


SPARSE = SparseForm(
    title="TensorFlow",
    widths={"coo": (64,)},
    stacking="by_entry",
    build=_build,
    wants_order=True,
)
