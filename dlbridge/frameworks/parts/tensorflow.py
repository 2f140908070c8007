"""TensorFlow's SparseTensor, IndexedSlices and RaggedTensor."""

from __future__ import annotations

import math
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


def _coordinates(sparse: Sparse) -> Any:
    first, *others = (tf.cast(index, tf.int64) for index in sparse.indices)
    if sparse.format != "coo":  # which leaves unused entries in a row past the end
        places = tf.range(tf.size(others[0], tf.int64))
        major = tf.searchsorted(first, places, side="right", out_type=tf.int64) - 1
        return tf.stack([major, *others] if sparse.format == "csr" else [*others, major], 1)
    if sparse.stacking == "apart":
        return tf.stack([first, *others], 1)
    return tf.transpose(first) if sparse.stacking == "by_axis" else first


def build_traced(sparse: Sparse) -> Any:
    """From parts in any format and order."""
    shape = sparse.shape
    if len(sparse.values.shape) > 1 or math.prod(shape) >= 2**63:
        raise refusal(
            f"a sparse array of shape {shape} with TensorFlow through dl.wrap: it has dense axes, "
            "or 2**63 places",
            "Pass its values and indices side by side",
        )
    coordinates = _coordinates(sparse)
    used = tf.where(tf.reduce_all(coordinates < tf.constant(shape, tf.int64), 1))[:, 0]
    steps = tf.constant([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], tf.int64)
    places = tf.reduce_sum(tf.gather(coordinates, used) * steps, 1)
    ranks = tf.argsort(places)
    places, groups = tf.unique(tf.gather(places, ranks))
    # Unlike that of gather, the gradient of gather_nd with two axes is a dense tensor.
    order = tf.gather(used, ranks)
    stored = tf.gather_nd(sparse.values[None], tf.stack([tf.zeros_like(order), order], 1))
    values = tf.math.unsorted_segment_sum(stored, groups, tf.size(places))
    return tf.SparseTensor(places[:, None] // steps % tf.constant(shape, tf.int64), values, shape)


def make_ragged(values: Any, offsets: Any, host_offsets: object = None) -> Any:
    return tf.RaggedTensor.from_row_splits(values, offsets, validate=False)


SPARSE = SparseForm(
    title="TensorFlow",
    widths={"coo": (64,)},
    stacking="by_entry",
    build=_build,
    wants_order=True,
)
