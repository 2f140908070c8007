"""Many threads, many crossings, `fork`, and allocations that fail."""

import itertools
import os
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dlbridge as dl
from tests.support import run_python


def in_threads(work, count=4):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda seed: work(seed, barrier), range(count)))


def test_threads_share_export_copy_and_release_one_tensor(no_leaks, monkeypatch):
    monkeypatch.setenv("DLBRIDGE_NUM_THREADS", "3")
    t, large = dl.asarray(np.arange(1000)), np.ones((1024, 1024), np.float32)
    passed_on = []

    def work(seed, barrier):
        barrier.wait()
        for step in range(1500):
            passed_on.append(dl.to(dl.from_dlpack(t.__dlpack__()), "numpy")[seed:])
            assert dl.to(passed_on.pop()[::-1], "dlbridge", dtype="f8").dtype == "float64"
            if step % 100 == 0:
                assert dl.to(large.T, "numpy", contiguous=True).sum() == 1 << 20
                assert dl.to({"x": type("Fresh", (bytearray,), {})(1)}, "np")["x"] == 0

    in_threads(work)


def test_a_capsule_goes_to_one_thread_only(no_leaks):
    capsules = [np.ones(1).__dlpack__() for _ in range(2000)]

    def work(seed, barrier):
        barrier.wait()
        taken = 0
        for capsule in capsules:
            try:
                taken += dl.from_dlpack(capsule).size
            except ValueError as error:
                if "already used" not in str(error):
                    raise
        return taken

    assert sum(in_threads(work)) == len(capsules)


def test_importing_leaves_a_free_threaded_python_free():
    printed = run_python("import sys; print(getattr(sys, '_is_gil_enabled', lambda: True)())")
    assert printed == str(not sysconfig.get_config_var("Py_GIL_DISABLED"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_threaded_copies_in_children_forked_during_one():
    printed = run_python(
        """
        import os, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        large, stop = np.ones((1024, 2048), "f4").T, threading.Event()

        def churn():
            while not stop.is_set():
                dl.to(large, "numpy", contiguous=True)

        thread = threading.Thread(target=churn)
        thread.start()
        statuses = set()
        for _ in range(10):
            if (child := os.fork()) == 0:
                os._exit(int(dl.to(large, "numpy", contiguous=True).min()))
            statuses.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        stop.set()
        print(statuses)
        """,
        env={"DLBRIDGE_NUM_THREADS": "3"},
    )
    assert printed == "{1}"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_million_crossings_leave_nothing():
    pytest.importorskip("torch")
    printed = run_python("""
        import torch
        from tests.capsule.test_stress import in_threads

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096

        def soak(rounds):
            def work(seed, barrier):
                a, raw, t = np.arange(6.0), bytearray(8), torch.ones(3)
                for step in range(rounds):
                    dl.to(dl.from_dlpack(a[::-1]), "numpy", contiguous=step % 2 == 0)
                    dl.to(dl.from_dlpack(raw), "numpy")
                    if step % 50 == 0:  # PyTorch drops the GIL at every step, which is slow
                        dl.to(dl.to(t, "numpy"), "torch")
            in_threads(work)

        soak(20_000)
        before = resident()
        soak(625_000)
        print(dl.memory_stats(), resident() - before < 2 << 20)
    """)
    assert printed == "MemoryStats(live_tensors=0, live_exports=0, owned_bytes=0) True"


def fail_each_allocation(call, owner):
    """Fails the first allocation of `call`, then the second, and so on. Counts the errors."""
    import _testcapi

    call()
    before, errors, successes = (dl.memory_stats(), sys.getrefcount(owner)), 0, 0
    for which in itertools.count():
        _testcapi.set_nomemory(which, which + 1)
        try:
            call()
            failure = None
        except Exception as error:
            failure = type(error)
        finally:
            _testcapi.remove_mem_hooks()
        assert failure in (None, MemoryError, dl.errors.OutOfMemoryError), (which, failure)
        assert (dl.memory_stats(), sys.getrefcount(owner)) == before, which
        errors, successes = (errors + 1, 0) if failure else (errors, successes + 1)
        if successes == 30:  # some failures are absorbed; so many in a row are past the end
            return errors


def test_each_allocation_may_fail():
    """On the core's paths. In Python code, CPython itself leaks or crashes when some fail."""
    pytest.importorskip("_testcapi")
    printed = run_python("""
        from tests.capsule.test_stress import fail_each_allocation
        a = np.arange(6.0).reshape(2, 3, 1, 1, 1, 1, 1)  # too many axes for a recycled manager
        t, view, flipped = dl.from_dlpack(a), memoryview(a), a[::-1]

        class Other:
            __dlpack__, __dlpack_device__ = a.__dlpack__, a.__dlpack_device__

        other = Other()
        calls = [
            lambda: dl.from_dlpack(a),
            lambda: dl.to(t, "numpy"),
            lambda: dl.to(view, "numpy"),
            lambda: dl.to(other, "numpy"),
            lambda: dl.to(flipped, "numpy", dtype="f4"),
            lambda: dl.to(flipped, "dlbridge", contiguous=True),
            lambda: t.__dlpack__(max_version=(1, 0)),
            lambda: t.__dlpack__(),
            lambda: dl.from_pointer(t.data_ptr, (6,), "f8", owner=a).shape,
        ]
        print(min(fail_each_allocation(call, a) for call in calls) >= 2)
    """)
    assert printed == "True"
