"""Ctrl-C, `break`, exit and `fork`, at any moment, leave no thread, process, hang or abort."""

import pytest

from tests.support import run_python

STREAMS = """
import gc, os, random, signal, sys, threading, time
from tests.support.processes import arena_files, eventually

def children():
    return open(f"/proc/self/task/{os.getpid()}/children").read().split()

blocks = [np.ones(4)] * 10
Loader = dl.pipeline.Loader
streams = {
    "batches": lambda: dl.pipeline.batches(iter(blocks), batch_size=3),
    "shuffled": lambda: Loader(blocks, batch_size=3, shuffle=True, window=5, dtype="f4"),
    "workers": lambda: Loader(blocks, batch_size=3, map=np.negative, workers=1),
}
"""


@pytest.mark.parametrize(("name", "rounds"), [("batches", 200), ("shuffled", 200), ("workers", 8)])
def test_ctrl_c(name, rounds):
    code = f"""
def interrupt(*_):
    raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
sys.unraisablehook = lambda _: None
random.seed(0)
make, interrupts = streams[{name!r}], 0
kept = make() if {name!r} == "workers" else None
for _ in range({rounds}):
    assert sum(map(len, kept or make())) == 40
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
        list(kept or make())
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        interrupts += 1
del kept
gc.collect()
assert interrupts and eventually(lambda: threading.active_count() == 1), threading.enumerate()
assert not children() and not arena_files()
"""
    run_python(STREAMS + code)


def test_break_and_fork():
    code = """
for name, make in streams.items():
    source = make()
    started = iter(source)
    first = next(started)
    value = first[0]
    if not (pid := os.fork()):
        signal.alarm(60)
        try:
            list(started)
        except dl.BridgeError as error:
            assert "before a fork" in str(error)
        else:
            os._exit(1)
        assert sum(map(len, make() if name == "batches" else source)) == 40
        sys.exit(bool(first[0] != value))
    assert os.waitpid(pid, 0)[1] == 0
    assert sum(map(len, started)) == 37
    for _ in make():
        break
    del source, started, first, _
    assert eventually(lambda: threading.active_count() == 1) and not children()
"""
    run_python(STREAMS + code)


def test_a_forked_child_keeps_the_batch_that_its_parent_drops():
    code = """
stream = dl.pipeline.parallel_map(lambda n: np.full(9000, n), range(30), workers=1)
batch, (reading, writing) = next(stream), os.pipe()
if not (pid := os.fork()):
    os.read(reading, 1)
    os._exit(int(batch.any()))
del batch
assert sum(x[0] for x in stream) == 435
os.write(writing, b"x")
assert os.waitpid(pid, 0)[1] == 0
"""
    run_python(STREAMS + code)


def test_exit_while_the_source_is_busy_in_pytorch():
    code = """
    import time, torch

    def source():
        yield torch.ones(2)
        while True:
            torch.ones(100) + 1

    stream = dl.pipeline.batches(source())
    next(stream)
    loader = iter(dl.pipeline.Loader(np.ones(99), batch_size=1, map=abs, workers=1))
    next(loader)
    """
    run_python(code)
