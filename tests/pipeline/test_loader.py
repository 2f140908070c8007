import gc
import itertools
import json
import os
import pickle
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader, IterableDataset

import dlbridge as dl
from dlbridge.pipeline import Loader
from tests.support.processes import is_running

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # a worker need not import pytest
pytestmark = [
    pytest.mark.usefixtures("no_leaks"),
    pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create"),
]
ROWS = 1003
STORED = json.loads(Path(__file__).with_name("state_1.json").read_text())


def table(rows=ROWS):
    ids = np.arange(rows)
    pairs = pa.FixedSizeListArray.from_arrays(np.repeat(ids, 2).astype("f4"), 2)
    return pa.table({"id": ids, "x": pairs})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows")
    for number, (start, stop) in enumerate(itertools.pairwise([0, 300, 300, 711, ROWS])):
        pq.write_table(table()[start:stop], path / f"{number}.parquet", row_group_size=50)
    return path


SOURCES = {
    "files": lambda folder: folder,
    "dataset": ds.dataset,
    "scanner": lambda folder: ds.dataset(folder).scanner(),
    "lazy frame": pl.scan_parquet,
    "table": pq.read_table,
    "pandas": lambda _: table().to_pandas(),
    "list of batches": lambda _: table().to_batches(77),
}


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def rows(batches):
    return list(itertools.chain.from_iterable(ids(batches)))


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize(("shuffle", "window"), [(False, None), (True, None), (True, 90)])
def test_ranks_take_equal_steps_and_resume_exactly(make, shuffle, window, folder):
    def loader(rank):
        return Loader(make(folder), batch_size=64, shuffle=shuffle, window=window, shard=(rank, 3))

    epochs = [list(loader(rank)) for rank in range(3)]
    assert [[len(batch["id"]) for batch in epoch] for epoch in epochs] == [[64] * 5 + [14]] * 3
    assert all((batch["id"] == batch["x"].T).all() for batch in epochs[1])
    found = rows(itertools.chain(*epochs))
    assert len(set(found)) == ROWS - 1 and (found == sorted(found)) != shuffle

    first, resumed = loader(1), loader(1)
    assert len(first) == 6 and ids(itertools.islice(first, 2)) == ids(epochs[1][:2])
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert ids(resumed) == ids(epochs[1][2:])
    assert ids(resumed) == ids(first)


@pytest.mark.parametrize("window", [None, 90])
def test_the_order_depends_on_seed_and_epoch_and_on_nothing_else(window, folder):
    def loader(**keywords):
        return Loader(folder, **{"batch_size": 50, "shuffle": True, "window": window} | keywords)

    one = loader()
    first, second = rows(one), rows(one)
    assert sorted(first) == sorted(second) == list(range(ROWS))
    assert first != second != rows(loader(seed=1)) != first
    assert rows(loader(batch_size=7, prefetch=0, to="torch", map=dict)) == first
    assert rows(loader(drop_last=True)) == first[:1000]
    one.set_epoch(1)
    assert rows(one) == second


def test_data_that_fits_in_the_window_is_permuted_whole_however_it_is_stored(folder):
    order = rows(Loader(folder, batch_size=100, shuffle=True))
    assert order == rows(Loader(table(), batch_size=100, shuffle=True))
    assert abs(np.corrcoef(order, range(ROWS))[0, 1]) < 0.1
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.1


def test_a_small_window_mixes_row_groups_that_are_larger_than_it(tmp_path):
    pq.write_table(table(8000), tmp_path / "data", row_group_size=1000)
    for batch in Loader(tmp_path, batch_size=200, shuffle=True, window=200):
        assert len(set(batch["id"] // 1000)) == 8


def test_a_rank_gets_other_rows_each_epoch_even_from_one_row_group(tmp_path):
    pq.write_table(table(), tmp_path / "data")
    loader = Loader(tmp_path, batch_size=600, shuffle=True, shard=(0, 2))
    assert len({frozenset(rows(loader)) for _ in range(3)}) == 3


def test_a_rank_and_a_resumed_epoch_read_only_their_part(tmp_path, monkeypatch):
    pq.write_table(table(4000), tmp_path / "data", row_group_size=50)
    opened, iter_batches = [], pq.ParquetFile.iter_batches

    def counted(self, size, groups, columns):
        opened.extend(groups)
        return iter_batches(self, size, groups, columns)

    loader = Loader(tmp_path, batch_size=10, shuffle=True, window=100, shard=(1, 2))
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", counted)
    epoch = ids(loader)
    assert sorted(opened) == sorted({row // 50 for batch in epoch for row in batch})
    opened.clear()
    loader.load_state_dict(loader.state_dict() | {"epoch": 0, "batches": 195})
    assert ids(loader) == epoch[195:] and len(opened) == 8


def test_memory_does_not_grow_with_the_data(tmp_path):
    part = pa.table({"x": dl.to(np.random.default_rng(0).random((2048, 16), "f4"), "pyarrow")})

    def peak(repeats):
        with pq.ParquetWriter(tmp_path / "data", part.schema, use_dictionary=False) as writer:
            for _ in range(repeats):
                writer.write_table(part)
        loader = Loader(tmp_path, batch_size=512, shuffle=True, window=4096, prefetch=0)
        return max(pa.total_allocated_bytes() + dl.memory_stats().owned_bytes for _ in loader)

    gc.collect()
    before = pa.total_allocated_bytes() + dl.memory_stats().owned_bytes
    # With fewer row groups, the most that may be open at once would never be.
    assert peak(1000) - before < 1.2 * (peak(100) - before)


def test_a_scanner_that_allows_one_pass_is_refused_by_name():
    data = table()
    scanner = ds.Scanner.from_batches(iter(data.to_batches()), schema=data.schema)
    with pytest.raises(dl.BridgeError, match="read only once"):
        list(Loader(scanner, batch_size=2))


def test_the_default_window_is_32_mib():
    rows_of_1_mib = np.broadcast_to(np.uint8(0), (100, 2**20))
    assert Loader(rows_of_1_mib, batch_size=2, shuffle=True).state_dict()["window"] == 32


def test_every_kind_of_column_is_shuffled_alike():
    numbers = range(40)
    frame = pd.DataFrame({"id": numbers, "name": [f"n{n}" for n in numbers]})
    frame["tokens"] = [[n] * (n % 3) for n in numbers]
    frame["city"] = [("Lima", "Oslo")[n % 2] for n in numbers]
    keywords = {"pad": {"tokens": -1}, "categories": {"city": ["Lima", "Oslo"]}}
    keywords |= {"stack": {"x": ["id", "city"]}, "passthrough": "name"}
    for source in (frame, pl.from_pandas(frame)):
        for batch in Loader(source, batch_size=7, shuffle=True, window=16, **keywords):
            row = batch["x"][:, 0]
            assert list(map(str, batch["name"])) == [f"n{n}" for n in row]
            assert (batch["x"][:, 1] == row % 2).all()
            assert batch["tokens"][batch["tokens_mask"]].tolist() == row.repeat(row % 3).tolist()


def test_a_source_that_refills_its_array_is_shuffled_with_copy_true():
    class Refilling:
        def __iter__(self):
            buffer = np.zeros(4, int)
            for start in range(0, 40, 4):
                buffer[:] = range(start, start + 4)
                yield {"id": buffer}

    found = rows(Loader(Refilling(), batch_size=3, shuffle=True, window=14, copy=True))
    assert sorted(found) == list(range(40))


@pytest.mark.parametrize("shuffle", [False, True])
def test_few_rows(shuffle):
    for source, shard in ((table(0), None), (table(2), (2, 3))):
        loader = Loader(source, batch_size=4, shuffle=shuffle, shard=shard)
        loader.load_state_dict(loader.state_dict())
        assert len(loader) == 0 and list(loader) == []


def test_positions_at_the_ends_of_an_epoch():
    def position(loader):
        return [loader.state_dict()[key] for key in ("epoch", "batches")]

    loader = Loader(table(8), batch_size=4, shuffle=True)
    states = [loader.state_dict() for _ in loader]
    assert [state["batches"] for state in states] == [1, 2] and position(loader) == [1, 0]
    next(iter(loader))
    assert position(loader) == [1, 1]
    iter(loader)
    assert position(loader) == [2, 0]
    for epoch, state, length in ((0, 0, 1), (0, 1, 0), (5, 0, 2)):
        loader.load_state_dict(states[state])
        loader.set_epoch(epoch)
        assert len(ids(loader)) == length and position(loader) == [epoch + 1, 0]


@pytest.mark.parametrize("stored", STORED, ids=lambda stored: stored["source"])
def test_a_stored_state_resumes_at_the_same_rows(stored):
    path = Path(__file__).with_name("state_1.parquet")
    source = path if stored["source"] == "file" else {"id": np.arange(100)}
    loader = Loader(source, batch_size=8, shuffle=True, seed=7, shard=(1, 2))
    loader.load_state_dict(stored["state"])
    assert ids(loader) == stored["rest"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": table(ROWS - 1)}, "another source"),
        ({"source": table().take(list(range(ROWS))[::-1])}, "another source"),
        ({"shard": (1, 2)}, r"shard=\[0, 1\], where this loader has shard=\[1, 2\]"),
        ({"batch_size": 5}, "batch_size=4, where this loader has batch_size=5"),
        ({"seed": 1, "drop_last": True}, "drop_last=False.*seed=0"),
        ({"shuffle": False}, "shuffle=True"),
        ({"window": 9}, "window="),
    ],
)
def test_a_state_of_another_loader_is_refused_by_name(change, message):
    keywords = {"source": table(), "batch_size": 4, "shuffle": True}
    with pytest.raises(ValueError, match=message):
        Loader(**keywords | change).load_state_dict(Loader(**keywords).state_dict())


def test_files_may_move_but_not_change(tmp_path):
    pq.write_table(table(), tmp_path / "a")
    state = Loader(tmp_path, batch_size=4).state_dict()
    (tmp_path / "a").rename(tmp_path / "b")
    loader = Loader(tmp_path, batch_size=4)
    loader.load_state_dict(state)
    pq.write_table(table(2 * ROWS)[ROWS:], tmp_path / "b")
    with pytest.raises(ValueError, match="another source"):
        Loader(tmp_path, batch_size=4).load_state_dict(state)
    pq.write_table(table(9), tmp_path / "b")
    with pytest.raises(OSError, match="had 1,003 rows.*now has fewer"):
        list(loader)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (json.dumps, "not a str"),
        (lambda state: {}, "has no 'version'"),
        (lambda state: state | {"version": 2}, "version 2.*Upgrade"),
        (lambda state: state | {"batches": 4}, "'batches' is 4, and must be from 0 to 3"),
        (lambda state: state | {"epoch": "1"}, "'epoch' is '1'"),
        (lambda state: state | {"shard": np.arange(2)}, "'shard' is array"),
    ],
)
def test_a_damaged_state(damage, message):
    loader = Loader(table(9), batch_size=4)
    with pytest.raises(dl.BridgeError, match=message):
        loader.load_state_dict(damage(loader.state_dict()))


def decode(batch):
    batch["id"] += 1
    sizes = np.array([len(blob.as_py()) for blob in batch["blob"]])
    return {"id": batch["id"], "size": sizes, "n": batch["n"], "pid": os.getpid()}


@pytest.mark.parametrize("workers", [0, 2])
def test_map_takes_and_returns_passed_columns_in_workers_that_outlive_epochs(workers):
    source = {"id": np.arange(20), "n": pa.array(range(20))}
    source["blob"] = pa.array([bytes(5000 * n) for n in range(20)])
    keywords = {"batch_size": 3, "passthrough": ["blob", "n"], "map": decode, "workers": workers}
    loader = Loader(source, "torch", **keywords)
    first = list(loader)
    assert rows(first) == list(range(1, 21)) and source["id"].tolist() == list(range(20))
    assert first[1]["size"].tolist() == [15000, 20000, 25000]
    assert first[1]["n"].to_pylist() == [3, 4, 5]
    for _ in loader:
        break
    assert loader.state_dict()["batches"] == 1
    again = list(loader)
    pids = {batch["pid"] for batch in first + again}
    assert ids(again) == ids(first) and len(pids) == max(1, workers)
    del loader
    assert not any(map(is_running, pids - {os.getpid()}))


def test_an_error_in_map_does_not_spoil_the_next_epoch(tmp_path):
    def once(batch):
        if batch[0] == 2 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise KeyError("first time")
        return batch

    loader = Loader(np.arange(6), batch_size=2, map=once, workers=1)
    with pytest.raises(KeyError, match="first time"):
        list(loader)
    loader.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in loader] == [[2, 3], [4, 5]]


class Wrapped(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda loader: loader, {}),
        (Wrapped, {"persistent_workers": True}),
    ],
)
def test_a_dataloaders_workers_divide_each_epoch(wrap, options, folder):
    ours, inner = (
        Loader(folder, batch_size=64, shuffle=True, window=90, shard=(1, 2)) for _ in range(2)
    )
    gc.collect()  # or a forked worker might run the destructors of another framework's garbage
    theirs = DataLoader(wrap(inner), batch_size=None, num_workers=3, **options)
    for _ in range(3):
        assert sorted(ids(theirs)) == sorted(ids(ours))
    with pytest.raises(ValueError, match="DataLoader's workers have read"):
        inner.state_dict()
    next(iter(ours))
    state = ours.state_dict()
    for loader in (inner, ours):
        loader.load_state_dict(state)
    assert sorted(ids(theirs)) == sorted(ids(ours))
    assert ids(inner) == ids(ours)
    assert sorted(ids(theirs)) == sorted(ids(ours))


def test_a_pickled_loader_goes_on_by_itself(folder):
    loader = Loader(folder, "torch", batch_size=64, shuffle=True, map=dict)
    list(loader)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


def test_progress(capsys):
    list(Loader(table(9), batch_size=4, progress=True))
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"source": iter([np.ones(2)])}, TypeError, "single pass, use dl.pipeline.batches"),
        ({"source": table().to_reader()}, TypeError, "single pass"),
        ({"source": "no/such"}, FileNotFoundError, "no file or folder"),
        ({"shard": 1}, TypeError, r"a pair \(rank, world\)"),
        ({"shard": (2, 2)}, ValueError, "rank below world"),
        ({"batch_size": None}, TypeError, "batch_size must be an integer"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"map": "decode"}, TypeError, "map must be a function"),
    ],
)
def test_bad_input(keywords, error, message):
    with pytest.raises(error, match=message) as caught:
        Loader(**{"source": np.ones(3), "batch_size": 2} | keywords)
    assert isinstance(caught.value, dl.BridgeError)
