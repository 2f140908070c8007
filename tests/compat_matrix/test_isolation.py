import os
import signal
import sys

import pytest
from dlbridge.compat_matrix.isolation import Died, Worker


def test_a_crash_is_one_result():
    with Worker([], 30, fork=True) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(Died, match="SIGABRT: last words") as death:
            worker.call(exec, "import os; os.write(1, b'last words'); os.abort()")
        assert death.value.verdict == "crashed"
        with pytest.raises(Died, match="exit status 0"):
            worker.call(os._exit, 0)
        assert worker.call(os.getpid) not in (first, os.getpid())


def test_a_hang_that_holds_the_gil_is_one_result():
    with Worker([], 60, fork=True) as worker:
        with pytest.raises(Died) as death:
            worker.call(exec, "import ctypes; ctypes.PyDLL(None).pause()", timeout=0.1)
        assert death.value.verdict == "timed out"
        assert worker.call(abs, -2) == 2


def test_damage_from_an_earlier_call_is_not_blamed_on_the_next():
    with Worker([], 30, fork=True) as worker:
        worker.call(exec, "import os; os.getcwd = os.abort")
        assert worker.call(eval, "__import__('os').getcwd()") == os.getcwd()
        os.kill(worker.call(os.getpid), signal.SIGKILL)
        assert [worker.call(abs, -n) for n in range(3)] == [0, 1, 2]


def test_the_run_goes_on_if_the_process_that_forks_is_killed():
    with Worker([], 60, fork=True) as worker:
        forker = worker.call(os.getppid)
        with pytest.raises(Died):
            worker.call(os.abort)
        os.kill(forker, signal.SIGKILL)
        os.waitid(os.P_PID, forker, os.WEXITED | os.WNOWAIT)
        assert worker.call(abs, -1) == 1


def test_a_fatal_import_spoils_only_the_calls_that_need_it(tmp_path, monkeypatch):
    (tmp_path / "fatal.py").write_text("import os; os.abort()")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with Worker(["fatal"], 30, fork=True) as worker:
        assert worker.call(abs, -1) == 1
        with pytest.raises(Died):
            worker.call(exec, "import fatal")
