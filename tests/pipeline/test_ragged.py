import numpy as np
import pyarrow as pa
import pytest

import dlbridge as dl
from dlbridge.pipeline import Loader, batches

ROWS = [[1, 2], [], [3], [4, 5, 6], [], [], [7]]
TABLE = pa.table({"tokens": pa.chunked_array([ROWS[:3], ROWS[3:]]), "id": range(7)})


def rows_of(batch):
    return dl.to(batch["tokens"], "pyarrow").to_pylist()


@pytest.mark.parametrize("size", [None, 1, 2, 7])
@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("numpy", "Ragged"),
        ("jax", "Ragged"),
        ("torch", "NestedTensor"),
        ("pyarrow", "LargeListArray"),
    ],
)
def test_rows_do_not_depend_on_the_batch_size(target, kind, size):
    found = list(batches(TABLE, target, batch_size=size, ragged=["tokens"]))
    assert {type(batch["tokens"]).__name__ for batch in found} == {kind}
    assert [row for batch in found for row in rows_of(batch)] == ROWS


def test_values_are_shared():
    for batch in batches(TABLE[:3], batch_size=2, ragged="tokens", copy=False):
        assert dl.shares_memory(batch["tokens"].values, TABLE["tokens"])


@pytest.mark.parametrize("workers", [0, 1])
def test_shuffled(workers):
    keywords = {"batch_size": 3, "shuffle": True, "workers": workers, "dtype": {"tokens": "int8"}}
    for batch in Loader(TABLE, "torch", ragged=["tokens"], map=dict, **keywords):
        assert batch["tokens"].is_nested and batch["tokens"].dtype.itemsize == 1
        assert rows_of(batch) == [ROWS[i] for i in batch["id"]]


def test_nulls_and_clashes():
    table = pa.table({"tokens": [[1], None]})
    with pytest.raises(TypeError, match="column 'tokens'.*nulls"):
        next(batches(table, ragged=["tokens"]))
    assert rows_of(next(batches(table, ragged=["tokens"], fill_null=0))) == [[1], []]
    with pytest.raises(ValueError, match="ragged= and pad= both name"):
        batches(table, ragged=["tokens"], pad={"tokens": 0})
    with pytest.raises(ValueError, match="not lists"):
        next(batches({"x": np.ones(2)}, ragged=["x"]))


def with_parts(kind):
    """Each of its parts is as long as it has rows, so cutting those would raise nothing."""
    from jax.experimental.sparse import BCOO

    if kind == "ragged":
        return dl.Ragged(np.arange(3), np.array([0, 1, 3]))
    return BCOO.fromdense(np.array([[0, 1, 2], [0, 0, 0], [3, 0, 0]], np.float32))


@pytest.mark.parametrize("kind", ["ragged", "sparse"])
@pytest.mark.parametrize(
    "use",
    [
        lambda x: next(batches(x, batch_size=2)),
        lambda x: next(batches({"x": x, "y": np.arange(3)}, batch_size=2)),
        lambda x: next(batches({"x": x}, batch_size=2, ragged=["x"])),
        lambda x: dl.pipeline.collate()([{"x": x}, {"x": x}]),
    ],
)
def test_parts_are_not_taken_for_columns(kind, use):
    with pytest.raises(dl.BridgeError, match="is a sparse or ragged array"):
        use(with_parts(kind))


def test_a_sparse_pytree_from_map_becomes_the_targets():
    x = with_parts("sparse")
    (batch,) = Loader(np.arange(3), "torch", batch_size=3, map=lambda _: {"x": x})
    assert batch["x"].to_dense().tolist() == x.todense().tolist()
