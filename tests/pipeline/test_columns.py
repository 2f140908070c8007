"""The keywords that make numbers of the columns that real tables have."""

import datetime as dt
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import dlbridge as dl
from dlbridge.pipeline import batches

pytestmark = pytest.mark.usefixtures("no_leaks")
FORMS = {
    "arrow": pa.table,
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "lists": dict,
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def listed(source, **keywords):
    found = batches(source, **keywords)
    return [{name: x.tolist() for name, x in batch.items()} for batch in found]


@every_form
def test_a_stack_takes_the_place_of_its_columns(form):
    source = form({"id": [7, 8, 9], "b": [0.5, None, 2], "y": [0, 1, 0], "a": [1, 2, 3]})
    keywords = {"stack": {"x": ["a", "b"]}, "fill_null": -1, "dtype": {"x": "float32"}}
    first, last = batches(source, "torch", batch_size=2, **keywords)
    assert list(first) == ["id", "x", "y"] and first["x"].is_contiguous()
    assert first["x"].tolist() + last["x"].tolist() == [[1, 0.5], [2, -1], [3, 2]]
    assert str(first["x"].dtype) == "torch.float32"
    assert list(next(batches(source, columns=["y", "x"], **keywords))) == ["y", "x"]


def test_a_stack_of_arrays_and_categories():
    source = pa.table({"e": [[1.5, 2], [3, 4]], "c": ["b", "a"], "f": [True, False]})
    found = listed(source, stack={"x": ["c", "e", "f"]}, categories={"c": ["a", "b"]})
    assert found == [{"x": [[1, 1.5, 2, 1], [0, 3, 4, 0]]}]


@every_form
def test_lists_are_padded_to_the_longest_of_their_batch(form):
    source = form({"tokens": [[1, 2], [0], [], [3, 4, 5], []], "y": [0, 1, 2, 3, 4]})
    assert listed(source, batch_size=2, pad={"tokens": 0}, columns="tokens") == [
        {"tokens": [[1, 2], [0, 0]], "tokens_mask": [[True, True], [True, False]]},
        {"tokens": [[0] * 3, [3, 4, 5]], "tokens_mask": [[False] * 3, [True] * 3]},
        {"tokens": [[]], "tokens_mask": [[]]},
    ]
    batch = next(batches(source, "jax", pad={"tokens": -100}, dtype="int32"))
    assert list(batch) == ["tokens", "tokens_mask", "y"] and batch["tokens_mask"].dtype == bool


@pytest.mark.parametrize("kind", [pa.list_view, pa.large_list_view])
def test_list_views_in_any_order(kind):
    views = kind(pa.int8())
    make = pa.LargeListViewArray if kind is pa.large_list_view else pa.ListViewArray
    even = make.from_arrays([2, 0, 1], [2, 2, 2], pa.array([1, 2, 3, 4], pa.int8()), views)
    assert listed(pa.table({"v": even}))[0]["v"] == [[3, 4], [1, 2], [2, 3]]
    uneven = make.from_arrays([3, 0], [1, 2], pa.array([1, 2, 3, 4], pa.int8()), views)
    assert listed(pa.table({"v": uneven}), pad={"v": 9})[0]["v"] == [[4, 9], [1, 2]]


def test_padding_of_frames_of_words_and_of_null_rows():
    frames = pd.Series([np.ones((2, 2)), np.full((1, 2), 2.0)])
    assert listed({"f": frames}, pad={"f": 0})[0]["f"] == [[[1, 1], [1, 1]], [[2, 2], [0, 0]]]
    words = pa.table({"w": [["b", "a"], None]})
    found = listed(words, pad={"w": -1}, categories={"w": ["a", "b"]}, fill_null=0)
    assert found == [{"w": [[1, 0], [-1, -1]], "w_mask": [[True, True], [False, False]]}]


CITIES = ["Oslo", "Oslo", "Lima"]


@pytest.mark.parametrize(
    "column",
    [
        CITIES,
        np.array(CITIES),
        pd.Series(CITIES),
        pd.Series(CITIES, dtype="category"),
        pl.Series(CITIES),
        pl.Series(CITIES, dtype=pl.Categorical),
        pl.Series(CITIES, dtype=pl.Enum(["Oslo", "Lima", "Rome"])),
        pa.chunked_array([pa.array(part).dictionary_encode() for part in (CITIES[:2], CITIES[2:])]),
    ],
    ids=lambda column: type(column).__name__,
)
def test_codes_mean_the_same_in_every_batch(column):
    found = listed({"city": column}, batch_size=2, categories={"city": ["Lima", "Oslo"]})
    assert found == [{"city": [1, 1]}, {"city": [0]}]
    with pytest.raises(ValueError, match="column 'city': 'Lima' is not among its categories"):
        listed({"city": column}, categories={"city": ["Oslo"]})


def test_categories_of_numbers_and_of_nulls():
    assert listed({"c": np.array([30, 10])}, categories={"c": [10, 30]}) == [{"c": [1, 0]}]
    gaps = pa.table({"c": ["a", None]})
    assert listed(gaps, categories={"c": [None, "a"]}) == [{"c": [1, 0]}]
    assert listed(gaps, categories={"c": pd.Series([np.nan, "a"]).unique()}) == [{"c": [1, 0]}]
    assert listed(gaps, categories={"c": ["a", "?"]}, fill_null="?") == [{"c": [0, 1]}]
    assert listed(gaps, categories={"c": ["a"]}, fill_null=-1) == [{"c": [0, -1]}]
    for column in (pd.Series(["a", np.nan], dtype=object), pd.Series([7.0, np.nan])):
        assert listed({"c": column}, categories={"c": [None, column[0]]}) == [{"c": [1, 0]}]


@pytest.mark.parametrize(
    ("column", "dtype", "expected"),
    [
        (pa.array([dt.datetime(1970, 1, 1, 0, 1)], pa.timestamp("ms", "UTC")), "int64", 60_000),
        (np.array(["1970-01-01T00:01"], "M8[s]"), "float64", 60),
        (np.array(["1970-01-03"], "M8[D]"), "int16", 2),
        (pd.Series(pd.to_datetime(["1970-01-01 00:01"]).as_unit("s")), "int64", 60),
        (pa.array([dt.date(1970, 1, 3)]), "int32", 2),
        (pa.array([dt.date(1970, 1, 3)], pa.date64()), "float32", 2),
        (pl.Series([dt.timedelta(seconds=2)]), "int64", 2_000_000),
        (pa.array([dt.time(0, 1)], pa.time32("s")), "int64", 60),
        (pa.array([Decimal("12.25")]), "float32", 12.25),
        (pa.array([Decimal(2**62 + 1)]), "int64", 2**62 + 1),
        (pl.Series([Decimal("0.1")]), "float64", 0.1),
    ],
)
def test_times_and_decimals_need_a_dtype(column, dtype, expected):
    (batch,) = batches({"v": column}, dtype={"v": dtype})
    assert (batch["v"].item(), batch["v"].dtype) == (expected, dtype)
    with pytest.raises(TypeError, match=r"column 'v'.*dtype=\{'v': "):
        next(batches({"v": column}))


def test_pandas_columns_of_arrays_and_of_mixed_numbers():
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    mixed = pd.Series([np.float16(1.5), 3], dtype=object)
    (batch,) = batches(pd.DataFrame({"image": list(images), "mixed": mixed}))
    assert batch["image"].dtype == np.uint8 and np.array_equal(batch["image"], images)
    assert batch["mixed"].tolist() == [1.5, 3]


@pytest.mark.parametrize("form", [pa.table, pl.DataFrame, pd.DataFrame])
@pytest.mark.parametrize("target", ["numpy", "torch"])
def test_a_pickled_batch_costs_its_own_size(form, target):
    source = form({"y": range(5000), "jpeg": [bytes(1000)] * 5000, "name": ["n" * 50] * 5000})
    batch = next(batches(source, target, batch_size=4, passthrough=["jpeg", "name"]))
    assert len(pickle.dumps(batch)) < 10_000


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        ({"a": ["x"]}, {}, r"categories=\{'a': \[...\]\}"),
        ({"a": [[1], [2, 3]]}, {}, r"pad=\{'a': 0\}"),
        ({"a": [1, None]}, {}, "fill_null="),
        ({"a": [b"x"]}, {}, r"passthrough=\['a'\]"),
        ({"a": [1]}, {"stack": {"x": ["a", "b"]}}, "stack= names 'b'"),
        ({"a": [1]}, {"stack": ["a"]}, "must be a dict such as"),
        ({"a": [1], "x": [1]}, {"stack": {"x": ["a"]}}, "a second column 'x'"),
        ({"a": [2**53 + 1], "b": [0.5]}, {"stack": {"x": ["a", "b"]}}, "float64 would round"),
        ({"a": [1]}, {"pad": {"a": 0}}, "not lists"),
        ({"a": [[1]]}, {"pad": {"a": 0.5}}, "pad=0.5 is no value of int64"),
        ({"a": [[1]], "a_mask": [1]}, {"pad": {"a": 0}}, "a second column 'a_mask'"),
        ({"a": [[[1], [2, 3]]]}, {"pad": {"a": 0}}, "only the outermost lists"),
        ({"a": [[1]]}, {"pad": {"a": 0}, "passthrough": "a"}, "both name 'a'"),
        ({"a": ["x"]}, {"categories": {"a": {"x"}}}, "the order matters"),
        ({"a": ["x"]}, {"categories": {"a": ["x", "x"]}}, "none repeated"),
        ({"a": [1]}, {"categories": {"a": ["1"]}}, "1 is not among"),
        ({"a": [Decimal("1.5")]}, {"dtype": "int64"}, "Choose a float dtype"),
        ({"a": pa.array([2**40], pa.timestamp("s"))}, {"dtype": "int32"}, "do not fit"),
        ({"a": pl.Series([1], dtype=pl.Int128)}, {}, "column 'a'.*Cast it"),
    ],
)
def test_an_error_names_the_way_out(source, keywords, message):
    with pytest.raises(dl.BridgeError, match=message):
        list(batches(source, **keywords))
