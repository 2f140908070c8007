"""The keywords that make numbers of the columns that real tables have."""

import datetime as dt
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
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


@every_form
def test_one_float_dtype_leaves_wide_integers_alone(form):
    source = form(
        {"token": [50256, None], "pixel": np.uint8([255, 1]), "x": [0.5, 1], "c": ["a"] * 2}
    )
    keywords = {"fill_null": 0, "categories": {"c": ["a"]}, "dtype": "bfloat16"}
    if form is pd.DataFrame:
        source["token"] = source["token"].astype("Int64")
    batch = next(batches(source, **keywords))
    assert [x.dtype.name for x in batch.values()] == ["int64", "bfloat16", "bfloat16", "int64"]
    assert batch["token"].tolist() == [50256, 0]
    keywords |= {"dtype": {"m": "bfloat16"}, "stack": {"m": ["token"]}}
    assert next(batches(source, **keywords))["m"].tolist() == [[50176], [0]]


def test_padding_to_a_multiple():
    source = pa.table({"t": [[1] * n for n in (1, 4, 5)]})
    found = list(batches(source, batch_size=1, pad={"t": 0}, pad_multiple=4))
    assert [(b["t"].shape[1], b["t_mask"].sum()) for b in found] == [(4, 1), (4, 4), (8, 5)]


def test_a_chunk_of_empty_lists_is_padded():
    frame = pd.DataFrame({"t": [[1, 2], [], []]})
    for parts in ([frame[:1], frame[1:]], [frame[1:], frame[:1]]):
        assert sorted(listed(parts, batch_size=3, pad={"t": 0})[0]["t"]) == [[0, 0], [0, 0], [1, 2]]


def test_lists_of_dicts_in_pandas():
    frame = pa.table({"e": [[], [{"a": 2}, {"a": 3}]]}).to_pandas()
    assert next(batches(frame, pad={"e": 0}))["e"]["a"].tolist() == [[0, 0], [2, 3]]


@pytest.mark.parametrize("form", [pa.table, pl.DataFrame])
def test_lists_of_structs_are_lists_for_each_field(form):
    event = {"wait": 3, "more": {"cost": 0.5}}
    source = form({"e": [[event], [event, event], None], "y": [0, 1, 2]})[1:]
    (batch,) = batches(source, pad={"e": -1}, fill_null={"e": 0}, dtype={"e.wait": "int8"})
    assert list(batch) == ["e", "e_mask", "y"] and batch["e"]["wait"].dtype == np.int8
    assert batch["e"]["more"]["cost"].tolist() == [[0.5, 0.5], [-1, -1]]
    assert batch["e_mask"].tolist() == [[True, True], [False, False]]
    (batch,) = batches(source[:1], ragged=["e"], columns=["e.wait"])
    assert list(batch["e"]) == ["wait"] and batch["e"]["wait"].values.tolist() == [3, 3]
    assert next(batches(source[:1]))["e"]["wait"].tolist() == [[3, 3]]


def test_a_field_is_chosen_by_its_path(tmp_path):
    table = pa.table({"f": [{"kind": "dense", "values": [1.0, 2.0]}], "f.g": [7], "y": [0]})
    pq.write_table(table, tmp_path / "data")
    for source in (table, tmp_path, pl.scan_parquet(tmp_path / "data")):
        (batch,) = batches(source, columns=["f.values", "f.g"])
        assert list(batch) == ["f", "f.g"] and list(batch["f"]) == ["values"]
        assert batch["f"]["values"].tolist() == [[1, 2]]


def test_a_dictionary_may_have_a_null_entry():
    indices = pa.array([0, None, 1, 2], "int8")
    words, numbers = (pa.DictionaryArray.from_arrays(indices, [x, None, x * 2]) for x in ("a", 4))
    assert listed({"c": words}, categories={"c": ["aa", "a", None]}) == [{"c": [1, 2, 2, 0]}]
    assert listed({"c": numbers}, dtype="int8", fill_null=-1) == [{"c": [4, -1, -1, 8]}]
    chunks = pa.chunked_array([words, pa.DictionaryArray.from_arrays(indices[:1], ["b", None])])
    assert listed({"c": chunks}, batch_size=5, passthrough="c") == [{"c": chunks.to_pylist()}]


@pytest.mark.parametrize("kind", [pa.decimal128(10, 2), pa.decimal256(60, 30)])
def test_decimals_become_the_nearest_float(kind):
    prices = [Decimal(n) / 100 for n in range(-999, 999)]
    assert next(batches(pa.array(prices, kind), dtype="f8")).tolist() == list(map(float, prices))


def test_a_decimal_is_rounded_once_on_its_way_to_float32():
    above_a_tie = pa.array([Decimal("16777217.000000000001")])
    assert next(batches(above_a_tie, dtype="float32")).item() == 2**24 + 2


def test_sparse_columns_of_pandas():
    frame = pd.get_dummies(pd.DataFrame({"c": ["red", "blue", "red"]}), sparse=True)
    frame["x"] = pd.arrays.SparseArray([np.nan, 1.5, np.nan])
    (batch,) = dl.pipeline.Loader(frame, batch_size=3, stack={"m": list(frame)}, fill_null=0)
    assert batch["m"].tolist() == [[0, 1, 0], [1, 0, 1.5], [0, 1, 0]]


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
        (
            {"a": [2**24 + 1], "b": [0.5]},
            {"stack": {"x": ["a", "b"]}, "dtype": "f4"},
            "would round",
        ),
        (pa.table({"a": [257]}), {"stack": {"x": ["a"]}, "dtype": "bfloat16"}, "would round"),
        (
            {"a": [257, None]},
            {"stack": {"x": ["a"]}, "dtype": "bfloat16", "fill_null": 0.5},
            "round",
        ),
        ({"a": {"b": [1]}}, {"columns": ["a.c"]}, "names 'c'"),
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
