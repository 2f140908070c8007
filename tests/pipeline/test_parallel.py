"""Starting a worker is slow, so one is often given several kinds of work: items that it calls."""

import collections
import ctypes
import gc
import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import ml_dtypes
import numpy as np
import pytest

import dlbridge as dl
from dlbridge.pipeline import WorkerError, empty, parallel_map
from tests.support.processes import eventually, is_running, open_files, shared_bytes

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # a worker need not import pytest
cloudpickle.register_pickle_by_value(sys.modules[shared_bytes.__module__])
Batch = collections.namedtuple("Batch", "arrays note")


def call(work):
    return work()


def full(value, size=4096):
    array = empty(size, "int32")
    array[...] = value
    return array


def pool_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:dlbridge")


def descriptors():
    """Those of the kinds that a pool has. A framework may open others as it starts."""
    return sum(
        name.startswith(("socket:", "pipe:", "/memfd:dlb")) for name in open_files().values()
    )


@pytest.fixture(autouse=True)
def nothing_is_left(no_leaks):
    before = pool_mappings(), descriptors()
    yield
    if pool_mappings() > before[0] or descriptors() > before[1]:
        gc.collect()
    assert eventually(lambda: pool_mappings() <= before[0] and descriptors() <= before[1])


def test_order_and_kept_batches_with_jax_running():
    import jax

    def make(n):
        time.sleep(0.02 * (n % 7 == 0 and n < 50))
        return {
            "built": full(n, 1000 + n % 5),
            "copied": np.full((2, 3), n, "f4").T,
            "pid": os.getpid(),
        }

    total = jax.jit(lambda x: x.sum())
    kept, sums, before = [], [], descriptors()
    with dl.audit(strict=True):
        for n, batch in enumerate(parallel_map(make, range(2400), workers=2, to="jax")):
            sums.append(total(batch["copied"]))  # asynchronous, and it lets go late
            kept += [batch] * (n % 2)
            assert n % 100 or descriptors() < before + 10
    assert [int(s) for s in sums] == [6 * n for n in range(2400)]
    for n, batch in zip(range(1, 2400, 2), kept, strict=True):
        assert set(np.asarray(batch["built"])) == {n}
    assert kept[0]["pid"] != os.getpid() and not is_running(kept[0]["pid"])


def test_what_a_batch_may_hold():
    def nested():
        tied, built = np.arange(3), empty((2, 3), "int16")
        built[...] = [[1, 2, 3], [4, 5, 6]]
        arrays = {
            "a": tied,
            "b": tied,
            "views": [built.T, built[1, ::-1]],
            "none": np.zeros((0, 2)),
        }
        odd = np.array([1.5], ml_dtypes.bfloat16), np.array([1, 2], ">i4"), np.float32(3)
        return Batch(arrays | {"odd": odd}, ("text", None, b"x" * 2**22))

    def built_in_place():
        array = full(1)
        sys.address = array.ctypes.data
        return array

    def write_there():
        ctypes.c_int32.from_address(sys.address).value = 99

    def refilled(value):
        array = vars(sys).setdefault("scratch", full(0))
        array[...] = value
        return array

    large_item = np.arange(2**20)
    work = [nested, lambda: large_item + 1, lambda: "no array", built_in_place, write_there]
    work += [lambda value=value: refilled(value) for value in range(5)]
    batch, large, plain, built, _, *refills = parallel_map(call, work, workers=1)
    assert batch.note == ("text", None, b"x" * 2**22) and plain == "no array"
    arrays = batch.arrays
    assert arrays["a"] is arrays["b"] and arrays["none"].shape == (0, 2)
    assert [view.tolist() for view in arrays["views"]] == [[[1, 4], [2, 5], [3, 6]], [6, 5, 4]]
    assert np.shares_memory(*arrays["views"])
    assert [(x.dtype.name, x.tolist()) for x in arrays["odd"]] == [
        ("bfloat16", [1.5]), ("int32", [1, 2]), ("float32", 3),
    ]  # fmt: skip
    assert np.array_equal(large, large_item + 1) and large.ctypes.data % 64 == 0
    assert built[:2].tolist() == [99, 1]  # the very memory that the worker built it in
    assert [set(array) for array in refills] == [{value} for value in range(5)]


def test_a_slot_is_reused_only_after_the_last_consumer():
    import torch

    size = 2**18
    stream = parallel_map(lambda n: (full(n, size), shared_bytes()), itertools.count(), workers=1)
    held = torch.from_dlpack(next(stream)[0][5:])  # through two frameworks
    addresses = {next(stream)[0].ctypes.data for _ in range(30)}
    assert len(addresses) <= 5 and held.data_ptr() - 20 not in addresses and not held.any()

    hoard = [next(stream) for _ in range(30)]
    assert hoard[-1][1] >= 30 * 4 * size
    del hoard
    assert [next(stream)[1] for _ in range(100)][-1] <= 8 * 4 * size  # its pages are given back
    last = next(stream)[0]
    stream.close()
    assert not held.any() and set(last) == {161}


def test_a_small_view_of_a_kept_array_costs_its_own_size():
    def view(n, kept=[]):  # noqa: B006
        kept += [] if kept else [full(1, 2**20)]
        return kept[0][n : n + 10], shared_bytes()

    *_, (last, pages) = list(parallel_map(view, range(10), workers=1))
    assert last.tolist() == [1] * 10 and pages < 1.5 * 2**22


def test_work_grows_linearly_with_the_arrays_in_a_batch():
    def counted(n):
        calls, sys.calls = getattr(sys, "calls", 0), 0
        sys.setprofile(lambda *_: setattr(sys, "calls", sys.calls + 1))
        return calls, [empty(600) for _ in range(n)]

    _, _, (few, _), (many, _) = parallel_map(counted, [1, 50, 500, 0], workers=1)
    assert 5 * few < many < 11 * few


def test_inputs_lie_in_shared_memory_and_cost_their_own_size():
    import pyarrow as pa
    import torch

    def look(item):
        return dl.to(item, "numpy").sum().item(), type(item).__name__, shared_bytes()

    large = np.ones(2**20, np.float32)
    items = [torch.from_numpy(large)[:4], pa.array(large)[:4], large[::2], large]
    found = [next(parallel_map(look, [item], workers=1)) for item in items[:1]]
    found += parallel_map(look, items[1:2] * 3 + items[2:], workers=1, prefetch=1)
    assert [x[:2] for x in found[:2]] == [(4, "Tensor"), (4, "FloatArray")]
    assert found[0][2] < 2**16 and found[1][2] < 2**16
    assert [(x[0], x[2] > 2**21) for x in found[-2:]] == [(2**19, True), (2**20, True)]


@pytest.mark.parametrize("workers", [0, 1])
def test_results_are_the_same_with_and_without_workers(workers):
    import pyarrow as pa

    buffer, words = np.zeros(1), np.array(["-"])

    def refill(n):
        buffer[:], words[:] = n, str(n)
        table = pa.table({"a": [n], "b": [n], "c": ["x"]})
        return buffer, words, table, next(dl.pipeline.batches(table, passthrough=["b", "c"]))

    found = list(parallel_map(refill, range(3), workers=workers))
    assert [(x.item(), y.item()) for x, y, *_ in found] == [(0, "0"), (1, "1"), (2, "2")]
    *_, table, batch = found[2]
    assert table["b"].tolist() == batch["b"].to_pylist() == [2] and type(batch["a"]) is np.ndarray
    assert table["c"].to_pylist() == batch["c"].to_pylist() == ["x"]


def test_an_exception_arrives_in_its_turn_with_its_traceback():
    def parse(n):
        return np.array(1 // (2 - n))

    stream = parallel_map(parse, range(5), workers=1)
    assert [next(stream), next(stream)] == [0, 1]
    with pytest.raises(ZeroDivisionError) as caught:
        next(stream)
    assert "item 2" in str(caught.value.__cause__) and "1 // (2 - n)" in str(caught.value.__cause__)


def test_an_exception_that_cannot_be_pickled():
    def fail(_):
        raise ValueError("held", threading.Lock())

    with pytest.raises(WorkerError, match="item 0: ValueError: .'held'"):
        next(parallel_map(fail, [0], workers=1))


def test_a_killed_worker_is_noticed_while_another_is_busy():
    work = [lambda: time.sleep(600), lambda: os.kill(os.getpid(), signal.SIGKILL)]
    with pytest.raises(
        WorkerError, match="worker 1 was killed by SIGKILL before it finished item 1"
    ):
        next(parallel_map(call, work, workers=2))


def test_the_fallback_and_then_no_room():
    def without_memfd():
        from dlbridge.shm import memory

        memory._has_memfd = lambda: False
        del os.posix_fallocate
        return full(3)

    def with_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, 2**22))
        return np.zeros(2**23, np.uint8)

    before = pool_mappings()
    stream = parallel_map(call, [without_memfd, with_no_room], workers=1)
    assert set(next(stream)) == {3} and pool_mappings() <= before
    with pytest.raises(MemoryError, match="no room for .* bytes of shared memory"):
        next(stream)


SCRIPT = """
import ctypes, os, signal, sys
import dlbridge as dl

def work(n):
    if n:
        print("busy", flush=True)
        ctypes.PyDLL(None).pause()  # holds the GIL
    return os.getpid(), dl.pipeline.empty(1000)

signal.signal(signal.SIGINT, signal.default_int_handler)
for pid, _ in dl.pipeline.parallel_map(work, range(9), workers=1):
    if not os.fork():  # it lives until the test closes its input
        os._exit(len(os.read(0, 1)))
    print(pid, flush=True)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
def test_no_worker_outlives_the_parent_even_if_its_fork_does(ending, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    named = set(os.listdir("/dev/shm"))
    command = [sys.executable, "-u", tmp_path / "train.py"]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as parent:
        said = parent.stdout.readline() + parent.stdout.readline()
        worker = int(said.replace("busy", ""))
        assert is_running(worker)
        parent.send_signal(ending)
        assert eventually(lambda: not is_running(worker))
    assert not [name for name in set(os.listdir("/dev/shm")) - named if "dlbridge" in name]


def test_an_early_break_ends_the_workers():
    def work(n):
        return ctypes.PyDLL(None).pause() if n else os.getpid()

    for pid in parallel_map(work, itertools.count(), workers=1):
        assert is_running(pid)
        break
    assert not is_running(pid)


def test_without_workers(capsys):
    found = list(
        parallel_map(lambda n: (full(n, 2), "x"), [4], workers=0, to="torch", progress=True)
    )
    assert found[0][0].tolist() == [4, 4] and found[0][0].data_ptr() % 64 == 0
    assert "1/1" in capsys.readouterr().err
    assert list(parallel_map(full, [], workers=2)) == []


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: parallel_map([1], full), TypeError, "fn must be a function"),
        (lambda: parallel_map(full, 3), TypeError, "items must be iterable"),
        (lambda: parallel_map(full, [], workers=-1), ValueError, "at least 0"),
        (lambda: parallel_map(full, [], to="troch"), ValueError, "unknown target"),
        (lambda: parallel_map(threading.Lock().acquire, []), TypeError, "cannot send"),
        (lambda: next(parallel_map(full, [threading.Lock()])), TypeError, "cannot send item 0"),
        (lambda: empty((2, -1)), ValueError, "negative"),
    ],
)
def test_bad_input(attempt, error, message):
    with pytest.raises(error, match=message) as caught:
        attempt()
    assert isinstance(caught.value, dl.BridgeError)


@pytest.mark.parametrize("workers", [0, 1])
def test_sparse_results_become_the_targets(workers):
    import scipy.sparse

    matrix = scipy.sparse.random_array((300, 300), density=0.5, format="csr", dtype="float32")
    parts = [slice(0, 0), slice(0, 2), slice(2, 300), slice(0, 298)]  # large ones use the pool
    found = list(parallel_map(lambda rows: {"x": matrix[rows]}, parts, workers=workers, to="torch"))
    for rows, batch in zip(parts, found, strict=True):
        assert batch["x"].is_sparse_csr
        assert np.array_equal(batch["x"].to_dense(), matrix[rows].toarray())
