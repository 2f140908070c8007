"""A sparse, ragged or sharded array's crossing. The consumer's own methods read the result."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import dlbridge as dl

from .cases import ALIGNED
from .errors import in_words, tidy
from .libraries import Library
from .report import Cell, Outcome

CASES = ("coo", "csr", "csc", "ragged", "sharded")

_MATRIX = """\
import scipy.sparse
a = aligned([[0, 1, 2], [0, 0, 0], [3, 0, 4]], "float32")
expected = a.tolist()"""
_ROWS = """\
values, offsets = aligned([1, 2, 3], "float32"), aligned([0, 2, 2, 3], "int32")
expected = [[1.0, 2.0], [], [3.0]]"""
_SHARDS = """\
a = aligned(np.arange(2 * jax.local_device_count()).reshape(-1, 2), "float32")
expected = a.tolist()
mesh = jax.sharding.Mesh(np.array(jax.local_devices()), ("rows",))
x = jax.device_put(a, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
x = x if mesh.size > 1 else None"""
_SCIPY = 'x = scipy.sparse.{0}_array(a)\nx.data = aligned(x.data, "float32")'
_JAX = "from jax.experimental import sparse\nx = sparse.{0}.fromdense(jnp.array(a))"
_JAGGED = "x = torch.nested.nested_tensor_from_jagged(torch.tensor(values), torch.tensor(offsets))"
_FORMATS = CASES[:3]

_MAKES = {
    "numpy": {name: _SCIPY.format(name) for name in _FORMATS}
    | {"ragged": "x = dl.Ragged(values, offsets)"},
    "torch": {
        name: f"x = torch.tensor(a).to_sparse(layout=torch.sparse_{name})" for name in _FORMATS
    }
    | {"ragged": _JAGGED},
    "jax": {
        "coo": _JAX.format("BCOO"),
        "csr": _JAX.format("BCSR"),
        "ragged": "x = dl.Ragged(jnp.array(values), jnp.array(offsets))",
        "sharded": _SHARDS,
    },
    "tensorflow": {
        "coo": "x = tf.sparse.from_dense(a)",
        "ragged": "x = tf.RaggedTensor.from_row_splits(values, offsets)",
    },
    "pyarrow": {"ragged": "x = pa.ListArray.from_arrays(offsets, values)"},
}
_DENSE = {
    "numpy": "y.toarray().tolist()",
    "torch": "y.to_dense().tolist()",
    "jax": "y.todense().tolist()",
    "tensorflow": "tf.sparse.to_dense(y).numpy().tolist()",
}
_SPLIT = "[row.tolist() for row in np.split(np.asarray(y.values), np.asarray(y.offsets)[1:-1])]"
_LISTS = {
    "numpy": _SPLIT,
    "torch": "[row.tolist() for row in y.unbind()]",
    "jax": _SPLIT,
    "tensorflow": "y.to_list()",
    "pyarrow": "y.to_pylist()",
}


@dataclass(frozen=True)
class Script:
    setup: str
    """Makes `x` and `expected`."""
    crossing: str
    values: str
    native: bool

    def __str__(self) -> str:
        printing = f'print("arrived: ", {self.values})\nprint("expected:", expected)'
        return f"{self.setup}\ny = {self.crossing}\n{printing}"


def _reader(consumer: Library, case: str) -> str | None:
    if case == "sharded":
        return consumer.reads if consumer.name in _DENSE else None
    return (_LISTS if case == "ragged" else _DENSE).get(consumer.name)


def cases(producer: Library, consumer: Library, device: str) -> list[str]:
    made = _MAKES.get(producer.name, {}) if device == "cpu" and producer is not consumer else {}
    return [name for name in made if _reader(consumer, name)]


def script(producer: Library, consumer: Library, name: str, device: str, way: str) -> Script:
    imports = ["import numpy as np", "import dlbridge as dl", producer.imports, consumer.imports]
    source = {"ragged": _ROWS, "sharded": ""}.get(name, _MATRIX)
    lines = [*dict.fromkeys(imports), ALIGNED, "", source, _MAKES[producer.name][name]]
    given = "dl.ragged(x)" if producer.name == "pyarrow" else "x"
    crossing = consumer.takes if way == "native" else f"dl.to({given}, {consumer.name!r})"
    return Script("\n".join(lines), str(crossing), str(_reader(consumer, name)), way == "native")


def run(script: Script) -> Outcome | None:
    """The verdict, or None if JAX has only one device to shard over."""
    names: dict[str, Any] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exec(script.setup, names)
        except ImportError as error:
            return Outcome("not run", in_words(error))
        if names["x"] is None:
            return None
        try:
            with dl.audit() as log:
                names["y"] = eval(script.crossing, names)
        except Exception as error:
            return Outcome("refused", in_words(error))
        try:
            values = eval(script.values, names)
        except Exception as error:
            return Outcome("wrong", f"imported, but cannot be read: {in_words(error)}")
    if values != names["expected"]:
        return Outcome("wrong", f"{names['expected']} arrived as {values}")
    if log.copies:
        copies = "; ".join(f"{copy.array} ({', '.join(copy.reasons)})" for copy in log.copies)
        reasons = dict.fromkeys(reason for copy in log.copies for reason in copy.reasons)
        return Outcome("copied", tidy(copies), tuple(reasons))
    if dl.shares_memory(names["x"], names["y"]):
        return Outcome("shared")
    if script.native:
        return Outcome("copied", "It gave no reason.")
    return Outcome("wrong", "no memory is shared, but the audit shows no copy")


def fault(cell: Cell, producer: Library, consumer: Library, case: str) -> str:
    """Every cell is promised."""
    return f"refused: {cell.dlbridge.message}" if cell.dlbridge.verdict == "refused" else ""
