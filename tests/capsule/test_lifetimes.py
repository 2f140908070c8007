import ctypes
import gc
import itertools
import sys
import sysconfig
import threading
import weakref

import numpy as np
import pytest

import dlbridge as dl
from tests.support import aligned, peak_memory, run_python
from tests.support.producers import Producer, look_into, rename_capsule

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.mark.parametrize("target", ["numpy", "torch", "jax", "tensorflow", "pyarrow"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_sides_may_be_dropped_in_any_order(target, order):
    pytest.importorskip(target)
    producer = Producer((6,), memory=aligned(range(6), "f4"))
    t = dl.from_dlpack(producer)
    holders = dict(enumerate([t, dl.to(t, target, copy=False), t.__dlpack__()]))
    del t
    for key in order:
        assert producer.deleted == 0
        if 1 in holders:
            assert np.asarray(holders[1]).tolist() == [0, 1, 2, 3, 4, 5]
        del holders[key]
    gc.collect(0)  # JAX lets go at a collection
    assert producer.deleted == 1


def test_the_statistics_count_each_thing():
    def now():
        return np.array(list(vars(dl.memory_stats()).values())) - before

    gc.collect()
    before = 0
    before = now()
    t = dl.asarray([1.0] * 10)
    capsule = t.__dlpack__()
    assert now().tolist() == [1, 1, 80]
    del t
    assert now().tolist() == [0, 1, 80]
    del capsule  # never consumed
    assert now().tolist() == [0, 0, 0]


@pytest.mark.skipif(sys.platform == "win32", reason="starts a thread with pthread_create")
def test_release_on_a_thread_that_python_has_never_seen():
    owner, threads = np.zeros(4), []
    weakref.finalize(owner, lambda: threads.append(threading.get_ident()))
    capsule = dl.asarray(owner).__dlpack__()
    managed = look_into(capsule)
    rename_capsule(capsule, b"used_dltensor")
    del owner
    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    assert (
        libc.pthread_create(ctypes.byref(thread), None, managed.deleter, ctypes.byref(managed)) == 0
    )
    libc.pthread_join(thread, None)
    gc.collect(0)  # free-threaded Python leaves the last step to the thread that made the object
    assert threads == [thread.value] or (sysconfig.get_config_var("Py_GIL_DISABLED") and threads)


def test_a_pending_exception_survives_a_deleter():
    producer = Producer()
    with pytest.raises(ZeroDivisionError):
        [dl.from_dlpack(producer), 1 / 0]
    assert producer.deleted == 1


def test_reimporting_our_own_export_collapses_to_the_root():
    x = np.zeros(3)
    for _ in range(1000):
        x = dl.to(dl.from_dlpack(dl.from_dlpack(x[:]).__dlpack__()), "numpy")
    before = dl.memory_stats().live_exports
    del x
    assert before - dl.memory_stats().live_exports == 1


@pytest.mark.parametrize(
    "step",
    [
        "dl.to(dl.from_dlpack(x), 'numpy')",
        "np.from_dlpack(dl.from_dlpack(x))",
        "dl.to(dl.to(x, 'torch'), 'numpy')",
    ],
)
def test_a_million_chained_round_trips(step):
    pytest.importorskip("torch" if "torch" in step else "numpy")
    printed = run_python(f"""
        import weakref
        x = np.arange(3.0)
        alive = weakref.ref(x)
        for _ in range(1_000_000):
            x = {step}
        assert x.tolist() == [0, 1, 2] and alive() is not None
        del x
        print(alive(), dl.memory_stats().live_exports)
    """)
    assert printed == "None 0"


def test_a_cycle_through_the_owner_is_collected_once_no_export_is_alive():
    class Owner:
        def __init__(self):
            self.memory = np.arange(3.0)
            self.tensor = dl.from_pointer(self.memory.ctypes.data, 3, "float64", owner=self)

    owner = Owner()
    alive, exported = weakref.ref(owner), np.from_dlpack(owner.tensor)
    del owner
    gc.collect()
    assert alive().tensor.shape == (3,) and exported.tolist() == [0, 1, 2]
    del exported
    gc.collect()
    assert alive() is None


def test_exit_with_exports_alive_everywhere():
    pytest.importorskip("jax"), pytest.importorskip("torch")
    printed = run_python("""
        import ctypes, threading
        import jax, torch
        from tests.support.producers import Producer, look_into, rename_capsule

        kept = [dl.to(Producer(), target) for target in ("numpy", "torch", "jax", "dlbridge")]
        kept.append(dl.asarray(np.ones(3)).__dlpack__())
        busy = jax.jit(lambda x: (x @ x).sum())(dl.to(torch.ones(1500, 1500), "jax"))

        # The C library calls this deleter after the interpreter is gone.
        capsule = dl.asarray(np.ones(3)).__dlpack__()
        managed = look_into(capsule)
        rename_capsule(capsule, b"used_dltensor")
        ctypes.CDLL(None).__cxa_atexit(managed.deleter, ctypes.byref(managed), None)

        def churn():
            while True:
                dl.to(dl.from_dlpack(np.ones(100_000)[::-1], copy=True), "numpy")

        threading.Thread(target=churn, daemon=True).start()
        print("done")
    """)
    assert printed == "done"


def test_a_shared_crossing_allocates_under_a_kilobyte_whatever_the_size():
    pytest.importorskip("torch")
    a = np.zeros((4096, 4096), np.float32)
    assert 100 < peak_memory(lambda: dl.to(a, "torch")) < 1024


def test_a_producer_outlives_the_deleter_in_a_garbage_cycle_too():
    class Exporter:
        def __dlpack__(self, **keywords):
            return inner.__dlpack__()

        def __del__(self):
            deleter_calls.append(inner.deleted)

    inner, deleter_calls = Producer(), []
    cycle = [dl.from_dlpack(Exporter())]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert deleter_calls == [1]
