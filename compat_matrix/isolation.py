"""Calling functions in another process, so that an abort or a hang is one result among others.

Importing the frameworks takes seconds and a run may crash a hundred times. So, on Linux, a process
imports them once, uses none of them, and forks a fresh worker after each crash.
"""

from __future__ import annotations

import faulthandler
import gc
import importlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple, TypeVar

from .errors import in_words, tidy

_T = TypeVar("_T")
START_SECONDS = 300
_FORK = "fork"
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "ORT_DISABLE_TELEMETRY": "1",  # onnxruntime reports to its makers by default
    # Several frameworks in several processes share one GPU.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # Otherwise importing tvm-ffi starts CUDA, which a forked worker then cannot use.
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
    # The arrays are tiny, and idle thread pools spin.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_LOG_PREFIX = re.compile(r"^(?:[IWEF]\d{4} [\d:.]+ +\d+ |\d{4}-\d\d-\d\d [\d:.]+: [IWEF] )")
_STACK_LINE = re.compile(r"\s+(@|File )|!!!|\*\*\*|WARNING|frame #|<omitting|Exception raised from")


class Died(Exception):
    """The worker ended during a call. `verdict` is "crashed" or "timed out"."""

    def __init__(self, verdict: str, message: str) -> None:
        super().__init__(message)
        self.verdict = verdict


class Raised(RuntimeError):
    """The function raised an exception in the worker."""


class _Exit(NamedTuple):
    status: int


class _Failure(NamedTuple):
    message: str


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _ending(status: int, output: str) -> str:
    try:
        how = signal.Signals(-status).name
    except ValueError:
        how = f"exit status {status}"
    lines = [_LOG_PREFIX.sub("", line) for line in output.splitlines()]
    said = [line for line in lines if line.strip() and not _STACK_LINE.match(line)]
    return tidy(f"{how}: {' '.join(said[-3:])}" if said else how)


class Worker:
    """Runs one call at a time. `preload` names modules to import before any call is timed.

    Pass `fork=True` only if importing them starts none of their runtimes. `folders` go to the front
    of the module path, but only once the worker's own modules are loaded, which they might hide.
    """

    def __init__(
        self,
        preload: Sequence[str],
        timeout: float,
        fork: bool = False,
        folders: Sequence[str] = (),
    ) -> None:
        self._preload, self._timeout, self._folders = list(preload), timeout, list(folders)
        self._fork = fork and sys.platform == "linux"
        self._process: Any = None
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._used = self._stopped = False

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._reap()
        self._output.close()

    def stop(self) -> None:
        """Ends the worker for good. Any thread may call it."""
        self._stopped = True
        self._kill()

    def call(self, function: Callable[..., _T], *arguments: object, timeout: float = 0) -> _T:
        while True:
            used = self._used
            try:
                result: _T = self._attempt(function, arguments, timeout or self._timeout)
                return result
            except Died as death:
                # An earlier call may have done the damage: only a fresh worker's crash counts.
                if not used or death.verdict != "crashed":
                    raise

    def _kill(self) -> None:
        process = self._process
        if process is not None and process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()

    def _reap(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        for pipe in (process.stdin, process.stdout):
            with suppress(OSError):
                pipe.close()
        return int(process.wait())

    def _ask(self, message: object) -> Any:
        try:
            _send(self._process.stdin, message)
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            return _Exit(self._reap())

    def _start(self) -> None:
        if self._stopped:
            raise InterruptedError("the worker was stopped")
        start = "import sys; sys.path[:] = sys.argv[2:]; import importlib; "
        start += "importlib.import_module(sys.argv[1])._serve()"
        self._process = subprocess.Popen(
            [sys.executable, "-c", start, __name__, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=_ENVIRONMENT | dict(os.environ),
            start_new_session=True,
        )
        answer = self._ask((self._preload, self._fork, self._folders))
        if isinstance(answer, _Exit):
            if not self._preload:
                raise RuntimeError(f"no worker would start: {_ending(answer.status, self._said())}")
            self._preload = []  # an import is fatal, so leave it to the calls that need it
            self._start()

    def _said(self) -> str:
        self._output.seek(0)
        return self._output.read().decode(errors="replace")

    def _make_ready(self) -> None:
        if self._process is None:
            self._start()
        if self._fork and not self._used and isinstance(self._ask(_FORK), _Exit):
            self._kill()  # the process that forks has been killed, or cannot fork
            self._reap()
            self._fork = False
            self._start()

    def _attempt(
        self, function: Callable[..., Any], arguments: tuple[object, ...], timeout: float
    ) -> Any:
        self._make_ready()
        self._output.seek(0)
        self._output.truncate()
        began = time.monotonic()
        answer = self._ask((function, arguments, timeout))
        self._used = not isinstance(answer, _Exit)
        if isinstance(answer, _Failure):
            raise Raised(f"{function.__name__} failed in its worker: {answer.message}")
        if self._used:
            return answer
        if time.monotonic() - began >= timeout:
            raise Died("timed out", f"no answer in {timeout:g} s")
        raise Died("crashed", _ending(answer.status, self._said()))


def _answer(requests: IO[bytes], answers: IO[bytes]) -> None:
    _send(answers, None)
    while True:
        function, arguments, timeout = pickle.load(requests)
        # This watchdog needs no GIL, and ends a hung worker even if its parent is gone.
        faulthandler.dump_traceback_later(timeout, exit=True)
        try:
            result = function(*arguments)
        except Exception as error:
            result = _Failure(", from ".join(map(in_words, filter(None, [error, error.__cause__]))))
        faulthandler.cancel_dump_traceback_later()
        _send(answers, result)


def _fork_on_request(requests: IO[bytes], answers: IO[bytes]) -> None:
    _send(answers, None)
    while True:
        if pickle.load(requests) != _FORK:
            continue  # meant for a worker that died between two calls
        if (child := os.fork()) == 0:
            _answer(requests, answers)
        _send(answers, _Exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


def _serve() -> None:
    requests, answers = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a library prints must not reach the pipe
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, BrokenPipeError):
        preload, fork, folders = pickle.load(requests)
        sys.path[:0] = folders
        faulthandler.dump_traceback_later(START_SECONDS, exit=True)
        gc.disable()
        for name in preload:
            with suppress(Exception):  # the call that needs it will say what is wrong
                importlib.import_module(name)
        for fatal in (signal.SIGABRT, signal.SIGSEGV):  # Paddle's handlers bury the last words
            signal.signal(fatal, signal.SIG_DFL)
        gc.freeze()  # so that a collection does not walk the frameworks
        gc.enable()
        faulthandler.cancel_dump_traceback_later()
        (_fork_on_request if fork else _answer)(requests, answers)
    os._exit(0)
