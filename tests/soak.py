"""A long run of everything that holds memory, descriptors or threads. `scripts/soak` starts it.

Every result is checked. The process is measured after each round, and must be no larger in the last
quarter of the run than in the first, apart from some slack. Workers import this module, so the
frameworks are imported where they are used.
"""

import argparse
import collections
import contextlib
import gc
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np

import dlbridge as dl
from tests.support.processes import open_files, shared_bytes

MIB = 2**20
ROWS = 2048
SLACK = {
    "resident MiB": 64,
    "address space MiB": 256,
    "shared MiB": 32,
    "descriptors": 4,
    "threads": 2,
    "children": 0,
}


def children():
    found = []
    for path in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):  # the thread has ended
            found += map(int, path.read_text().split())
    return found


def measure():
    gc.collect()
    pages = Path("/proc/self/statm").read_text().split()
    size, resident = (int(count) * os.sysconf("SC_PAGESIZE") // MIB for count in pages[:2])
    counts = len(open_files()), len(os.listdir("/proc/self/task")), len(children())
    return dict(zip(SLACK, (resident, size, shared_bytes() // MIB, *counts), strict=True))


def augment(batch):
    return {"doubled": 2 * batch, "shared": dl.share(batch), "worker": str(os.getpid())}


def add_one_to_each(pipe):
    held = collections.deque(maxlen=3)
    with contextlib.suppress(EOFError):
        while True:
            held.append(pipe.recv())
            dl.to(held[-1], "numpy")[...] += 1
            pipe.send([held[-1], dl.share(np.full(5000, 7))])


def interrupt(*_):
    raise KeyboardInterrupt


class Soak:
    def __init__(self):
        import jax.numpy as jnp

        self.random, self.counts = random.Random(0), collections.Counter()
        rows = np.arange(ROWS, dtype=np.float32)[:, None].repeat(256, 1)
        options = {"batch_size": 128, "shuffle": True, "map": augment, "workers": 2}
        self.loader = dl.pipeline.Loader(rows, "torch", **options)
        self.wrapped = dl.wrap(lambda x: jnp.sum(x * x), "jax")
        self.recent = collections.deque(maxlen=8)
        self.start_peer()

    def start_peer(self):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.peer = context.Process(target=add_one_to_each, args=(theirs,), daemon=True)
        with theirs:
            self.peer.start()

    def epoch(self):
        seen = []
        for batch in self.loader:
            assert (batch["doubled"] == 2 * batch["shared"]).all()
            seen += batch["shared"][:, -1].tolist()
        assert sorted(seen) == list(range(ROWS))
        self.counts["epochs"] += 1

    def exchange(self):
        for _ in range(10):
            value, size = self.random.randrange(100), int(2 ** self.random.uniform(3, 21))
            self.pipe.send(t := dl.share(np.full(size, value, np.uint8)))
            same, made = self.pipe.recv()
            assert same.data_ptr == t.data_ptr
            self.recent += [(t, value + 1), (made, 7)]
            self.counts["shared tensors"] += 2
        assert all((dl.to(t, "numpy") == value).all() for t, value in self.recent)

    def differentiate(self):
        import torch

        for _ in range(10):
            x = torch.rand(1000, requires_grad=True)
            self.wrapped(x).backward()
            assert torch.allclose(x.grad, 2 * x)
            self.counts["wrapped calls"] += 1

    def interrupted(self, work):
        def again_and_again():  # in Python 3.14, an interrupt at a loop's end can escape its `try`
            signal.setitimer(signal.ITIMER_REAL, self.random.uniform(1e-5, 5e-3))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                work()

        try:
            again_and_again()
        except KeyboardInterrupt:
            self.counts["interrupts"] += 1

    def kill(self):
        with contextlib.suppress(dl.pipeline.WorkerError):
            for number, batch in enumerate(self.loader):
                if number == 0:
                    os.kill(int(batch["worker"]), signal.SIGKILL)
            raise AssertionError("the epoch went on without its worker")
        self.peer.kill()
        self.peer.join()
        self.peer.close()
        self.pipe.close()
        self.start_peer()
        self.counts["kills"] += 2

    def round(self):
        self.interrupted(lambda: dl.share(np.ones(9000)))
        self.interrupted(lambda: list(self.loader))
        self.kill()
        for _ in range(20):
            self.epoch()
            self.exchange()
            self.differentiate()


def grown(samples):
    """The first and last quarters' figures, for each measure that grew by more than its slack."""
    quarter = max(len(samples) // 4, 1)
    first = {name: max(sample[name] for sample in samples[:quarter]) for name in SLACK}
    last = {name: min(sample[name] for sample in samples[-quarter:]) for name in SLACK}
    return {
        name: (first[name], last[name]) for name in SLACK if last[name] > first[name] + SLACK[name]
    }


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__.splitlines()[0])
    parser.add_argument("seconds", type=float, nargs="?", default=3600)
    seconds, report = parser.parse_args().seconds, sys.unraisablehook
    signal.signal(signal.SIGALRM, interrupt)
    sys.unraisablehook = lambda lost: lost.exc_type is KeyboardInterrupt or report(lost)
    soak = Soak()
    soak.round()  # everything is imported and compiled
    print(f"| seconds | {' | '.join(SLACK)} |\n{'|--:' * (len(SLACK) + 1)}|")
    start, samples, lines = time.monotonic(), [], 0
    while True:
        samples.append(measure())
        elapsed = time.monotonic() - start
        is_over = elapsed >= seconds and len(samples) > 1
        if is_over or elapsed >= lines * seconds / 6:
            print(f"| {elapsed:.0f} | {' | '.join(map(str, samples[-1].values()))} |", flush=True)
            lines += 1
        if is_over:
            break
        soak.round()
    print(", ".join(f"{count:,} {name}" for name, count in soak.counts.items()))
    return f"These grew: {growth}" if (growth := grown(samples)) else 0


if __name__ == "__main__":
    sys.exit(main())
