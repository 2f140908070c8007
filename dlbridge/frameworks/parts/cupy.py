"""The sparse arrays and matrices of `cupyx.scipy.sparse`."""

from __future__ import annotations

from typing import Any

import cupyx.scipy.sparse

from dlbridge import dtypes
from dlbridge.frameworks.parts import scipy_style
from dlbridge.frameworks.parts.forms import Sparse, SparseForm

_WIDTHS = (32, 64) if hasattr(cupyx.scipy.sparse, "csr_array") else (32,)


def take_apart(x: Any) -> Sparse:
    if x.format not in ("coo", "csr", "csc"):
        with x.data.device:
            return scipy_style.take_apart("cupy", x.tocsr(), x.format)
    sparse = scipy_style.take_apart("cupy", x)
    # The public property runs a kernel and waits for it. Without this one, we check the indices.
    sparse.is_sorted = sparse.is_unique = getattr(x, "_has_canonical_format", False) is True
    return sparse


def _build(sparse: Sparse, source: Any) -> Any:
    with sparse.values.device:
        return scipy_style.build(cupyx.scipy.sparse, sparse, source)


SPARSE = SparseForm(
    title="CuPy",
    widths={"coo": _WIDTHS, "csr": _WIDTHS, "csc": _WIDTHS},
    stacking="apart",
    build=_build,
    only_matrices=True,
    dtypes=dtypes.named("bool", "float32", "float64", "complex64", "complex128"),
)
