"""A Loader's `map` gives the same, with and without workers."""

import itertools
import os
import random
import sys
from functools import partial

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dlbridge.pipeline import Loader, parallel_map
from tests.support import run_python
from tests.support.processes import is_running

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # a worker need not import pytest
pytestmark = pytest.mark.usefixtures("no_leaks")
GLOBAL = np.random.default_rng(0)


def decode(batch):
    batch["id"] += 1
    sizes = np.array([len(blob.as_py()) for blob in batch["blob"]])
    return {"id": batch["id"], "size": sizes, "n": batch["n"], "pid": os.getpid()}


@pytest.mark.parametrize("workers", [0, 2])
def test_it_takes_and_returns_passed_columns_in_workers_that_outlive_epochs(workers, tmp_path):
    blobs = [bytes(5000 * n) for n in range(20)]
    pq.write_table(pa.table({"id": range(20), "n": range(20), "blob": blobs}), tmp_path / "data")
    keywords = {"batch_size": 3, "passthrough": ["blob", "n"], "map": decode, "workers": workers}
    loader = Loader(tmp_path, "torch", **keywords)
    first = list(loader)
    assert first[1]["size"].tolist() == [15000, 20000, 25000]
    assert first[1]["n"].to_pylist() == [3, 4, 5]
    list(itertools.islice(loader, 2))
    assert loader.state_dict()["batches"] == 2
    again = list(loader)
    assert [n for batch in first + again for n in batch["id"]] == [*range(1, 21)] * 2
    pids = {batch["pid"] for batch in first + again}
    assert len(pids) == max(1, workers)
    del loader
    assert not any(map(is_running, pids - {os.getpid()}))


def test_an_error_does_not_spoil_the_next_epoch(tmp_path):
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


class Noise:
    def __init__(self):
        self.generators = {"old": np.random.RandomState(0), "python": random.Random(0)}

    def __call__(self, batch, rng):
        sources = rng, random, np.random, GLOBAL, *self.generators.values()
        return np.array([source.random() for source in sources])


def test_randomness_depends_on_seed_epoch_and_position_alone():
    def run(workers=0, seed=0, shard=None, state=None):
        keywords = {"workers": workers, "seed": seed, "shard": shard, "shuffle": True}
        loader = Loader(np.zeros(6), batch_size=1, map=Noise(), **keywords)
        loader.load_state_dict(loader.state_dict() | (state or {}))
        return [batch.tolist() for _ in range(2) for batch in loader]

    random.seed(1), np.random.seed(1)
    plain = run()
    assert (random.random(), np.random.random()) == (
        random.Random(1).random(),
        np.random.RandomState(1).random(),
    )
    assert len({x for batch in plain + run(seed=1) for x in batch}) == 2 * 12 * 6
    assert run(workers=2) == plain and run(state={"batches": 4}) == plain[4:]
    assert run(shard=(1, 2)) == plain[1::2]


def test_pytorchs_generators_are_seeded_even_if_the_function_imports_it():
    code = """
    def noise(batch):
        import torch

        return torch.rand(1)

    def run(function):
        return [x.item() for x in dl.pipeline.Loader(np.zeros(3), batch_size=1, map=function)]

    first = run(noise)
    import torch

    before, own = torch.get_rng_state(), torch.Generator()
    assert run(noise) == first and len(set(first)) == 3 and before.equal(torch.get_rng_state())
    captured = run(lambda _: torch.rand(1, generator=own))
    assert len(set(captured)) == 3 and run(lambda _: torch.rand(1, generator=own)) == captured
    """
    run_python(code)


def test_a_generator_that_is_bound_to_rng_stays_the_users_own():
    function = partial(
        lambda batch, rng: np.array(rng.randint(2**30)), rng=np.random.RandomState(0)
    )
    assert len({x.item() for x in Loader(np.zeros(4), batch_size=1, map=function)}) == 4


def test_a_generator_that_parallel_map_captured_never_repeats_itself():
    rng = np.random.default_rng(0)
    runs = [parallel_map(lambda _: rng.random(), range(4), workers=n) for n in (2, 0, 0)]
    assert len(set(itertools.chain(*runs))) == 12


class Scale:
    def __call__(self, batch):
        return batch * self.factor


def test_a_change_between_epochs_reaches_the_workers():
    loader = Loader(np.ones(2), batch_size=1, map=(scale := Scale()), workers=2)
    for scale.factor in (1, 2, 3):
        assert [batch.item() for batch in loader] == [scale.factor] * 2


def test_workers_need_cloudpickle(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(ImportError, match="pip install cloudpickle"):
        parallel_map(abs, [1], workers=1)
