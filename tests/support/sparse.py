"""Sparse arrays of each library, made with its own constructor, and their dense values."""

import warnings
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
import tensorflow as tf
import torch
from jax.experimental import sparse as jsparse


class Entries(NamedTuple):
    shape: tuple
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    def dense(self):
        result = np.zeros(self.shape, self.values.dtype)
        np.add.at(result, (self.rows, self.columns), self.values)
        return result

    def compressed(self, format):
        """Values, indices and offsets, with each row's entries in the order that they have."""
        major, minor = (self.rows, self.columns) if format == "csr" else (self.columns, self.rows)
        order = np.argsort(major, kind="stable")
        offsets = np.searchsorted(major[order], np.arange(self.shape[format == "csc"] + 1))
        return self.values[order], minor[order], offsets.astype(minor.dtype)


def random_entries(seed, tidy, shape=(5, 7), count=12, width="int32"):
    """Small whole numbers, zero among them. Unless `tidy`, they are unsorted and some repeat."""
    rng, size = np.random.default_rng(seed), shape[0] * shape[1]
    places = np.sort(rng.permutation(size)[:count]) if tidy else rng.integers(size or 1, size=count)
    rows, columns = (index.astype(width) for index in np.divmod(places, shape[1] or 1))
    return Entries(shape, rows, columns, rng.integers(-2, 5, count).astype(np.float32))


def _torch(e, format):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if format == "coo":
            indices = np.stack([e.rows, e.columns]).astype(np.int64)
            return torch.sparse_coo_tensor(indices, torch.tensor(e.values), e.shape)
        parts = map(torch.tensor, e.compressed(format)[::-1])
        return torch.sparse_compressed_tensor(
            *parts, e.shape, layout=getattr(torch, f"sparse_{format}"), check_invariants=False
        )


def _scipy(e, format, kind):
    parts = (e.values.copy(), (e.rows, e.columns)) if format == "coo" else e.compressed(format)
    return getattr(sp, f"{format}_{kind}")(parts, shape=e.shape)


def _pairs(e):
    return np.stack([e.rows, e.columns], 1)


SOURCES = {
    **{
        f"scipy {format}_{kind}": lambda e, format=format, kind=kind: _scipy(e, format, kind)
        for format in ("coo", "csr", "csc")
        for kind in ("array", "matrix")
    },
    **{f"torch {f}": lambda e, f=f: _torch(e, f) for f in ("coo", "csr", "csc")},
    "jax coo": lambda e: jsparse.BCOO((jnp.array(e.values), jnp.array(_pairs(e))), shape=e.shape),
    "jax csr": lambda e: jsparse.BCSR(tuple(map(jnp.array, e.compressed("csr"))), shape=e.shape),
    "tensorflow coo": lambda e: tf.SparseTensor(_pairs(e).astype(np.int64), e.values, e.shape),
}


def dense(x):
    """By the library's own method, after its own check of the rules that it has."""
    if sp.issparse(x):
        if x.format != "coo":
            x.copy().check_format(full_check=True)
        return x.toarray()
    if isinstance(x, tf.SparseTensor):
        return tf.sparse.to_dense(x, validate_indices=True).numpy()
    if not isinstance(x, torch.Tensor):
        return np.asarray(x.todense())
    if x.layout == torch.sparse_coo:
        claim = {"is_coalesced": x.is_coalesced(), "check_invariants": True}
        torch.sparse_coo_tensor(x._indices(), x._values(), x.shape, **claim)
    else:
        by_rows = x.layout == torch.sparse_csr
        parts = (
            (x.crow_indices(), x.col_indices()) if by_rows else (x.ccol_indices(), x.row_indices())
        )
        parts = (*parts, x.values(), x.shape)
        torch.sparse_compressed_tensor(*parts, layout=x.layout, check_invariants=True)
    return x.detach().to_dense().numpy()
