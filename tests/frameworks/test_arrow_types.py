"""Arrow's rarer types, against what `batches` makes of them, and buffers that can be resized."""

import datetime
import decimal

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import dlbridge as dl
from tests.support import run_python

VALUES = pa.array(np.arange(8.0))
ROWS = [[1, 2], [3, 4], [5, 6]]
MOMENT = datetime.datetime(2020, 1, 2)


def views(starts, sizes, values=VALUES, kind=pa.ListViewArray):
    return kind.from_arrays(starts, sizes, values)


def grids():
    features = datasets.Features({"a": datasets.Array2D((3, 2), "int32")})
    return datasets.Dataset.from_dict({"a": [ROWS, ROWS]}, features).data.table["a"]


COLUMNS = {
    "list view": (lambda: views([2, 4, 6], [2] * 3)[1:], None, True),
    "large list view": (lambda: views([0, 2], [2, 2], kind=pa.LargeListViewArray), None, True),
    "views out of order": (lambda: views([4, 0, 1], [2] * 3), None, False),
    "views of views": (lambda: views([1, 0], [2, 2], views([4, 0, 2], [2] * 3)), None, False),
    "views of booleans": (
        lambda: views([1, 0], [2, 2], pa.array([True, False, True])),
        None,
        False,
    ),
    "views around a null": (lambda: views([2, 0], [1, 1], pa.array([1, None, 3])), None, False),
    "views in chunks": (lambda: pa.chunked_array([views([4, 0], [2, 2])] * 2), None, False),
    "runs": (lambda: pc.run_end_encode(pa.array([1, 1, 2, 2, 3]))[1:], None, False),
    "lists of runs": (
        lambda: pa.FixedSizeListArray.from_arrays(pc.run_end_encode(pa.array([1, 1, 1, 2])), 2),
        None,
        False,
    ),
    "Hugging Face's arrays": (grids, None, True),
    "timestamps": (lambda: pa.array([MOMENT] * 2, pa.timestamp("ms"))[1:], "int64", True),
    "lists of durations": (lambda: pa.array(ROWS, pa.list_(pa.duration("s"))), "int64", True),
    "days": (lambda: pa.array([MOMENT], pa.date32()), "int32", True),
    "dates": (lambda: pa.array([MOMENT], pa.date64()), "int32", False),
    "times": (lambda: pa.array([5], pa.time32("s")), "int32", True),
    "decimals": (lambda: pa.array([decimal.Decimal("1.25")]), "float32", False),
    "a dictionary": (lambda: pa.array([7, 9, 7]).dictionary_encode(), "int64", False),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_to_gives_what_batches_gives(name):
    make, dtype, shares = COLUMNS[name]
    column = make()
    (batch,) = dl.pipeline.batches(pa.table({"c": column}), "numpy", batch_size=9, dtype=dtype)
    with dl.audit() as log:
        result = dl.to(column, "numpy", dtype=dtype)
    np.testing.assert_array_equal(result, batch["c"], strict=True)
    if dtype is None:
        assert result.tolist() == column.to_pylist()
    else:
        with pytest.raises(dl.BridgeError, match="Give it a dtype="):
            dl.to(column, "numpy")
    assert dl.explain(column, "numpy", dtype=dtype).shares == shares == (not log.copies)
    if not shares:
        with pytest.raises(dl.CopyRequiredError):
            dl.to(column, "numpy", dtype=dtype, copy=False)


def test_a_decimal_is_not_cut_to_an_integer():
    with pytest.raises(dl.BridgeError, match="Choose a float dtype"):
        dl.to(pa.array([decimal.Decimal("1.25")]), "numpy", dtype="int64")


@pytest.mark.parametrize(
    ("starts", "sizes", "copies"), [([1, 0, 3], [2, 0, 3], 0), ([5, 0, 1], [2, 3, 1], 1)]
)
def test_ragged_list_views(starts, sizes, copies):
    column = views(starts, sizes)
    with pytest.raises(dl.BridgeError, match=r"dl\.ragged"):
        dl.to(column, "numpy")
    with dl.audit() as log:
        rows = dl.ragged(column)
    assert dl.to(rows, "pyarrow").to_pylist() == column.to_pylist()
    assert len(log.copies) == copies and dl.shares_memory(rows.values, VALUES) == (not copies)
    twice = dl.ragged(pa.chunked_array([column, column[1:]]))
    assert dl.to(twice, "pyarrow").to_pylist() == column.to_pylist() + column[1:].to_pylist()


def test_a_resizable_buffer_is_copied_for_a_named_reason():
    buffer = pa.allocate_buffer(64, resizable=True)
    assert dl.explain(buffer, "numpy").reasons == ("source_copies",)
    assert dl.shares_memory(buffer, np.frombuffer(buffer))
    with dl.audit() as log:
        assert not dl.shares_memory(buffer, dl.to(buffer, "numpy"))
    assert [copy.reasons for copy in log.copies] == [("source_copies",)]
    with pytest.raises(dl.CopyRequiredError):
        dl.to(buffer, "numpy", copy=False)
    assert dl.explain(pa.allocate_buffer(64), "numpy").shares


def test_values_outlive_the_resizing_of_their_buffer():
    run_python("""
        import pyarrow as pa
        buffer = pa.allocate_buffer(4096, resizable=True)
        np.frombuffer(buffer, np.uint8)[:] = 7
        results = [dl.to(buffer, "numpy"), dl.asarray(buffer), dl.from_dlpack(buffer)]
        buffer.resize(1 << 24)
        others = [pa.array([0] * 4096, pa.int8()) for _ in range(100)]
        assert all(set(each.tolist()) == {7} for each in results)
    """)
