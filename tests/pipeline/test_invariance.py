"""Values, dtypes, key order and success do not depend on how the rows are stored or cut."""

import itertools
import random
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dlbridge as dl
from dlbridge.pipeline import Loader, batches

CITIES = ["Lima", "Oslo", "Pune"]
# A column's type, a random value of it, the keywords that take it, and what a value then becomes.
KINDS = {
    "count": (pa.int16(), lambda r: r.randrange(99), {}, int),
    "flag": (pa.bool_(), lambda r: r.random() < 0.5, {}, bool),
    "pair": (pa.list_(pa.float32()), lambda r: [r.randrange(9), 0.5], {}, list),
    "grid": (pa.list_(pa.list_(pa.int8())), lambda r: [[r.randrange(9)], [1]], {}, list),
    "tokens": (pa.list_(pa.int32()), lambda r: [1] * r.randrange(3), {"pad": -1}, list),
    "city": (pa.string(), lambda r: r.choice(CITIES), {"categories": CITIES}, CITIES.index),
    "time": (pa.timestamp("ms"), lambda r: r.randrange(2**40), {"dtype": "int64"}, int),
    "price": (pa.decimal128(5, 2), lambda r: Decimal(r.randrange(99)) / 4, {"dtype": "f4"}, float),
    "name": (pa.string(), lambda r: "x" * r.randrange(20), {"passthrough": None}, str),
}
FILLED = {"pair": [0, 0], "grid": [[0], [0]], "tokens": [], "name": None}


def make_case(r):
    """A table, keywords for it, and its rows as they must arrive, or None if it must be refused."""
    names, rows = sorted(r.sample(list(KINDS), r.randint(1, 4))), r.randint(1, 12)
    keywords = {"fill_null": r.choice([0, 0, 0, None])}
    columns, expected, is_refused = {"a": pa.array(range(rows))}, {"a": list(range(rows))}, False
    for name in names:
        kind, draw, options, convert = KINDS[name]
        gaps = r.choice([0, 0.7])
        values = [None if r.random() < gaps else draw(r) for _ in range(rows)]
        values[r.randrange(rows)] = draw(r)
        if name == "pair" and rows > 1 and r.random() < 0.2:
            values[0], values[-1], is_refused = [1], [1, 2], True
        is_refused |= None in values and name != "name" and keywords["fill_null"] is None
        columns[name] = pa.array(values, kind)
        expected[name] = [FILLED.get(name, 0) if x is None else convert(x) for x in values]
        for keyword, value in options.items():
            keywords.setdefault(keyword, {})[name] = value
    return pa.table(columns), keywords, None if is_refused else expected


def stored(table, r, folder):
    cuts = sorted([0, len(table), *(r.randint(0, len(table)) for _ in range(r.randrange(4)))])
    parts = [table[start:stop] for start, stop in itertools.pairwise(cuts)]
    yield pa.concat_tables(parts)
    yield parts
    folder.mkdir()
    for name, part in zip(r.sample(range(9), len(parts)), parts, strict=True):
        order = (
            part.column_names if part is parts[0] else r.sample(part.column_names, part.shape[1])
        )
        pq.write_table(part.select(order), folder / str(name), row_group_size=r.randint(1, 5))
    yield folder


def outcome(stream):
    """The rows in the order of column "a", and each batch's keys and dtypes."""
    rows, forms = [], set()
    try:
        for batch in stream:
            forms.add(tuple((k, str(getattr(x, "dtype", "arrow"))) for k, x in batch.items()))
            columns = {k: x.to_pylist() if k == "name" else x.tolist() for k, x in batch.items()}
            if masks := columns.pop("tokens_mask", None):
                padded = zip(columns["tokens"], masks, strict=True)
                columns["tokens"] = [list(itertools.compress(*row)) for row in padded]
            rows += zip(*columns.values(), strict=True)
    except dl.BridgeError:
        return None, set()
    return dict(zip(columns, map(list, zip(*sorted(rows), strict=True)), strict=True)), forms


@pytest.mark.parametrize("seed", range(60))
def test_storage_and_batch_size_change_nothing(seed, tmp_path):
    r = random.Random(seed)
    table, keywords, expected = make_case(r)
    whole = outcome(batches(table, **keywords))
    assert whole[0] == expected
    for source in stored(table, r, tmp_path / "data"):
        for size in (1, r.randint(2, 13), None):
            if size or not isinstance(source, list):  # those are the user's own batches
                assert outcome(batches(source, batch_size=size, **keywords)) == whole
        size, window = r.randint(1, 5), r.randint(1, 13)
        mapped = {"map": dict, "workers": 2 * (seed % 20 == 1 and isinstance(source, list))}
        loader = Loader(source, batch_size=size, shuffle=True, window=window, **mapped, **keywords)
        assert outcome(loader) == whole
