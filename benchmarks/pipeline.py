"""Pipelines, against PyTorch's DataLoader and np.stack.

Between processes: two workers on each side give PyTorch tensors, and the consumer reads one element
of each batch. The DataLoader has `batch_size=None`, so it collates nothing, and its defaults
otherwise. "Ready" workers return an array that they made once, which times the transport alone. In
"built in place", each side's worker also fills its batch: ours in `dl.pipeline.empty`, the
DataLoader's in `torch.empty`. Start-up is left out. The two sides take turns, and each figure is
the best of five rounds.

The embedding column has 100,000 rows of 384 float32 in Arrow fixed-size lists. It is read in
batches of 4,096 with the default settings, against `np.stack` over the same slices' rows.

Peak memory is that of a new process which streams a Parquet file with one row group, and then one
with ten times the rows. The times in that row are per batch.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import Result, race, report
from torch.utils.data import DataLoader, Dataset

import dlbridge as dl

WORKERS = 2
LARGE, SMALL = (32, 3, 224, 224), (1024,)


class Calls(Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        return self.function(index)


def ready(shape, index, made={}):  # noqa: B006
    return made[shape] if shape in made else made.setdefault(shape, np.ones(shape, np.float32))


def built_in_pool(shape, index):
    batch = dl.pipeline.empty(shape, "float32")
    batch.fill(index)
    return batch


def built_in_torch(shape, index):
    return torch.empty(shape).fill_(index)


def seconds_each(stream, count):
    def take(count):
        for batch in itertools.islice(stream, count):
            batch.view(-1)[-1].item()

    take(4 * WORKERS)  # what was prefetched during the other side's turn
    start = time.perf_counter()
    take(count)
    return (time.perf_counter() - start) / count


def between_processes(case, shape, ours, theirs, count, target):
    loader = DataLoader(Calls(partial(theirs, shape)), batch_size=None, num_workers=WORKERS)
    streams = (
        iter(loader),
        dl.pipeline.parallel_map(partial(ours, shape), range(10**7), workers=WORKERS, to="torch"),
    )
    rounds = [
        [seconds_each(stream, n) for stream, n in zip(streams, (count, 4 * count), strict=True)]
        for _ in range(5)
    ]
    peer, own = map(min, zip(*rounds, strict=True))
    return Result(case, own, "DataLoader", peer, target)


def embeddings(rows, width):
    values = np.random.default_rng(0).random(rows * width, np.float32)
    return pa.table({"embedding": pa.FixedSizeListArray.from_arrays(values, width)})


def embedding_column():
    table, size = embeddings(100_000, 384), 4096

    def stacked():
        for start in range(0, len(table), size):
            np.stack(table["embedding"][start : start + size].to_numpy())

    def ours():
        for _ in dl.pipeline.batches(table, batch_size=size):
            pass

    times = race({"ours": ours, "stack": stacked}, rounds=9)
    return Result("an embedding column, 154 MB", times["ours"], "np.stack", times["stack"], 50)


STREAM = """
import re, sys, time, dlbridge as dl, pyarrow.parquet
stream = dl.pipeline.batches(sys.argv[1], batch_size=1024)
next(stream)
start = time.perf_counter()
count = sum(1 for _ in stream)
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print((time.perf_counter() - start) / count, int(peak) / 1024)
"""


def peak_memory():
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (100_000, 1_000_000):
            path = Path(folder, "data.parquet")
            pq.write_table(embeddings(rows, 128), path, use_dictionary=False, compression="none")
            runs.append(subprocess.check_output([sys.executable, "-c", STREAM, path]).split())
    (small_time, small), (large_time, large) = (map(float, run) for run in runs)
    note = f"peak memory {large:.0f} MiB, against {small:.0f} MiB"
    return Result(
        "streaming 512 MB of Parquet", large_time, "the same on 51 MB", small_time, note=note
    )


def measure():
    yield between_processes("19 MB batches, ready", LARGE, ready, ready, 30, 4)
    yield between_processes(
        "19 MB batches, built in place", LARGE, built_in_pool, built_in_torch, 30, 8
    )
    yield between_processes("4 KB batches, ready", SMALL, ready, ready, 600, 5)
    yield embedding_column()
    if sys.platform == "linux":
        yield peak_memory()


if __name__ == "__main__":
    report(measure)
