"""The arrays that are sent. Each is source code, so a cell's script is the very code that ran."""

from __future__ import annotations

from dataclasses import dataclass

ALIGNED = '''\
def aligned(values, dtype, offset=0):
    """A NumPy array that starts `offset` bytes after a multiple of 64."""
    values = np.array(values).astype(dtype)
    raw = np.zeros(values.nbytes + 128, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    array = np.ndarray(values.shape, values.dtype, raw, start)
    array[...] = values
    return array'''


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    values: str
    """Python numbers, in the shape of the array under the view."""
    dtype: str = "float32"
    view: str = "{x}"
    """A view of `{x}`, in words that NumPy, PyTorch, CuPy and MLX share as `{xp}`."""
    memory: str = ""
    """Makes `a` in a way that only a library that wraps NumPy's memory can follow."""
    exclusive: bool = False
    """Whether it is only for libraries that give their own code for it."""

    @property
    def source(self) -> str:
        """Statements that make the NumPy array `a`."""
        dtype = f'"{self.dtype}"' if self.dtype in STANDARD else f"ml_dtypes.{self.dtype}"
        return (self.memory or "a = aligned({values}, {dtype})").format(
            values=self.values, dtype=dtype
        )


def _signed(bits: int) -> str:
    bits = min(bits, 32)  # JAX may narrow; large values have cases of their own
    return str([-(2 ** (bits - 1)), -1, 0, 2 ** (bits - 1) - 1, 0, -1])


def _unsigned(bits: int) -> str:
    return str([2 ** min(bits, 32) - 1, 1, 0, 1, 0, 0])


_FLOATS, _COMPLEX = "[0.5, -1.0, 2.0, 4.0, -1.5, 3.0]", "[1 + 2j, -3j, 0.5, -1 - 1j]"
STANDARD = {
    "bool": "[True, False, False, True, True, False, True, False, True]",
    **{f"int{bits}": _signed(bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": _unsigned(bits) for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("float16", "float32", "float64"), _FLOATS),
    **dict.fromkeys(("complex64", "complex128"), _COMPLEX),
}
"""NumPy's own dtypes, each with values that it holds exactly."""
_SMALL = {
    "bfloat16": _FLOATS,
    **dict.fromkeys(("complex32", "bcomplex32"), _COMPLEX),
    **{f"float8_{bits}": _FLOATS for bits in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn")},
    **{f"float8_{bits}": _FLOATS for bits in ("e4m3fnuz", "e5m2", "e5m2fnuz")},
    "float8_e8m0fnu": "[0.5, 1.0, 2.0, 4.0, 0.25, 8.0]",
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"), _FLOATS),
    **{f"int{bits}": _signed(bits) for bits in (4, 2, 1)},
    **{f"uint{bits}": _unsigned(bits) for bits in (4, 2, 1)},
}

_ROW, _GRID = "np.arange(1, 25)", "np.arange(1, 25).reshape(4, 6)"
_ALL = (
    *(Case(name, "dtype", values, name) for name, values in (STANDARD | _SMALL).items()),
    Case("row-major", "layout", _GRID),
    Case("transposed", "layout", _GRID, view="{x}.T"),
    Case("stepped", "layout", _GRID, view="{x}[:, ::2]"),
    Case("reversed", "layout", _GRID, view="{x}[::-1]"),
    Case("broadcast", "layout", "np.arange(1, 7)", view="{xp}.broadcast_to({x}, (4, 6))"),
    Case("offset", "layout", _ROW, view="{x}[1:]"),
    Case("misaligned", "layout", _ROW, memory="a = aligned({values}, {dtype}, offset=1)"),
    Case("channels-last", "layout", f"{_ROW}.reshape(2, 2, 2, 3)", view="{xp}.moveaxis({x}, 3, 1)"),
    Case("0-d", "layout", "7"),
    Case("empty", "layout", "np.zeros((0, 3))"),
    Case("size-one", "layout", f"{_ROW}.reshape(4, 6, 1)", view="{x}[::4, :, ::2]"),
    Case("big-endian", "layout", _ROW, exclusive=True, memory='a = aligned({values}, ">f4")'),
    Case(
        "read-only", "state", _ROW, memory="a = aligned({values}, {dtype})\na.setflags(write=False)"
    ),
    Case("lazy-conjugate", "state", _COMPLEX, "complex64", "{x}.conj()", exclusive=True),
    Case("lazy-negative", "state", _COMPLEX, "complex64", "{x}.conj().imag", exclusive=True),
    Case("lazy-result", "state", _ROW, view="{x} * 2", exclusive=True),
    Case("lifetime", "state", "np.arange(1, 4097)"),
    Case("large-int64", "values", "[2**40 + 1, -(2**62) - 1, 3]", "int64"),
    Case("large-uint64", "values", "np.array([2**64 - 1, 2**40 + 1, 3], np.uint64)", "uint64"),
    Case("large-float64", "values", "[2.0**40 + 1, 1 + 2.0**-40, 3.0]", "float64"),
)
CASES = {case.name: case for case in _ALL}
