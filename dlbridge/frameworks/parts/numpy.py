"""SciPy's sparse arrays and matrices, whose parts are NumPy's."""

from __future__ import annotations

import copy
from typing import Any

from dlbridge import dtypes
from dlbridge.errors import MalformedError, MissingPackageError
from dlbridge.frameworks.parts import scipy_style
from dlbridge.frameworks.parts.forms import Sparse, SparseForm


def take_apart(x: Any) -> Sparse:
    if x.format in ("coo", "csr", "csc"):
        return scipy_style.take_apart("numpy", x)
    try:
        if x.format == "bsr":  # converting it trusts its offsets
            copy.copy(x).check_format(full_check=True)
        converted = x.tocsr() if x.ndim == 2 else x.tocoo()
    except ValueError as error:
        raise MalformedError(f"the {x.format} array is malformed: {error}.") from error
    return scipy_style.take_apart("numpy", converted, x.format)


def _build(sparse: Sparse, source: Any) -> Any:
    try:
        import scipy.sparse
    except ModuleNotFoundError as error:
        message = "a sparse array for NumPy is SciPy's. Install it with: pip install scipy"
        raise MissingPackageError(message, name="scipy") from error
    return scipy_style.build(scipy.sparse, sparse, source)


SPARSE = SparseForm(
    title="SciPy",
    widths={"coo": (32, 64), "csr": (32, 64), "csc": (32, 64)},
    wide_from_axes=3,
    stacking="apart",
    build=_build,
    dtypes=[dtype for dtype in dtypes.STANDARD if dtype != "float16"],
    takes_strides=True,
)
