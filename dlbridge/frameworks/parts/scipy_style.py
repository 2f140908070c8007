"""The sparse classes of SciPy, which CuPy's follow."""

from __future__ import annotations

from typing import Any

from dlbridge.frameworks.parts.forms import Sparse


def take_apart(home: str, x: Any, made_from: str | None = None) -> Sparse:
    shape = tuple(x.shape)
    if x.format == "coo":
        coordinates = tuple(x.coords) if hasattr(x, "coords") else (x.row, x.col)
        return Sparse(home, "coo", shape, x.data, coordinates, made_from=made_from)
    if len(shape) == 1:  # one compressed row
        count = int(x.indptr[-1])
        return Sparse(home, "coo", shape, x.data[:count], (x.indices[:count],))
    return Sparse(home, x.format, shape, x.data, (x.indptr, x.indices), made_from=made_from)


def build(module: Any, sparse: Sparse, source: Any) -> Any:
    """A `csr_array` or the like. A matrix stays one, since its `*` means something else."""
    array = getattr(module, f"{sparse.format}_array", None)
    is_coo, parts = sparse.format == "coo", sparse.indices
    given = (sparse.values, parts) if is_coo else (sparse.values, parts[1], parts[0])
    matrix = getattr(module, f"{sparse.format}_matrix")
    result = (array or matrix)(given, shape=sparse.shape, copy=False)
    if array and isinstance(source, module.spmatrix):
        result = matrix(result, copy=False)  # made from parts, it would narrow their indices
    if not is_coo:
        # The constructor copies a part that is a view of much more memory.
        result.data, result.indptr, result.indices = sparse.values, *parts
    if sparse.is_sorted and sparse.is_unique:
        result.has_canonical_format = True
    return result
