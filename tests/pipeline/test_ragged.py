import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import torch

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


@pytest.mark.parametrize(
    "use",
    [
        lambda x: next(batches(x, batch_size=2)),
        lambda x: next(batches({"x": x, "y": np.arange(3)}, batch_size=2)),
        lambda x: next(batches({"x": x}, batch_size=2, ragged=["x"])),
        lambda x: dl.pipeline.collate()([{"x": x}, {"x": x}]),
    ],
)
def test_parts_are_not_taken_for_columns(use):
    with pytest.raises(dl.BridgeError, match="is a ragged array"):
        use(with_parts("ragged"))


def test_a_sparse_pytree_from_map_becomes_the_targets():
    x = with_parts("sparse")
    (batch,) = Loader(np.arange(3), "torch", batch_size=3, map=lambda _: {"x": x})
    assert batch["x"].to_dense().tolist() == x.todense().tolist()


DENSE = np.arange(40, dtype=np.float32).reshape(10, 4) % 3


def sparse_forms():
    from jax.experimental.sparse import BCOO

    yield from (
        scipy.sparse.csr_matrix(DENSE),
        scipy.sparse.csc_array(DENSE),
        BCOO.fromdense(DENSE),
    )
    yield from (torch.from_numpy(DENSE).to_sparse(), torch.from_numpy(DENSE).to_sparse_csr())


@pytest.mark.parametrize("keywords", [{}, {"shuffle": True}, {"shuffle": True, "window": 3}])
def test_the_rows_of_a_sparse_matrix(keywords):
    for x in sparse_forms():
        source = {"x": x, "row": np.arange(10)}
        for form in (source, [source]):
            found = list(Loader(form, "torch", batch_size=4, dtype="float64", **keywords))
            rows = torch.cat([batch["row"] for batch in found]).tolist()
            assert sorted(rows) == list(range(10)) and found[0]["x"].dtype == torch.float64
            assert torch.cat([b["x"].to_dense() for b in found]).tolist() == DENSE[rows].tolist()


def test_a_sparse_batch_is_the_callers_own():
    x = scipy.sparse.csr_array(DENSE)
    next(batches(x)).data[:] = 9
    assert x.toarray().tolist() == DENSE.tolist()
    with pytest.raises(TypeError, match="column 'x'.*takes no keyword but dtype="):
        next(batches({"x": x}, stack={"y": ["x"]}))


def test_collate_stacks_sparse_samples():
    matrix, array = scipy.sparse.csr_matrix(DENSE), scipy.sparse.csr_array(DENSE)
    tensors = [row.to_sparse() for row in torch.from_numpy(DENSE)]
    for rows in (list(matrix), [array[row] for row in range(10)], tensors):
        assert dl.pipeline.collate()(rows).to_dense().tolist() == DENSE.tolist()
    assert dl.pipeline.collate()([array, array]).to_dense().tolist() == [DENSE.tolist()] * 2
    with pytest.raises(ValueError, match=r"the first is sparse float32\[4\]"):
        dl.pipeline.collate()([tensors[0], torch.ones(4)])
