"""Compiling the modules beside this file, as an extension's author would."""

import functools
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import dlbridge as dl
from tests.support import ROOT

MODULES = Path(__file__).with_name("modules")
INCLUDES = [f"-I{dl.get_include()}", f"-I{sysconfig.get_path('include')}"]
STRICT = ["-Wall", "-Wextra", "-Werror"]
LIMITED = [] if sysconfig.get_config_var("Py_GIL_DISABLED") else ["-DPy_LIMITED_API=0x030A0000"]
CONTIGUOUS, WRITABLE, CAST, NO_COPY = 1, 2, 4, 8
CPU, CUDA, SCALAR, FLOAT32 = 1, 2, -1, (2, 32, 1)


def build(name, compiler, *arguments):
    """The module, kept until a source or a header changes. scripts/sanitize sets CFLAGS."""
    command = [compiler, "-shared", "-fPIC", *map(str, arguments), *INCLUDES]
    command += shlex.split(os.environ.get("CFLAGS", ""))
    inputs = [*Path(dl.get_include()).iterdir(), *(a for a in arguments if isinstance(a, Path))]
    digest = hashlib.sha256(b"".join([repr(command).encode(), *map(Path.read_bytes, inputs)]))
    path = ROOT / "build" / "native" / f"{name}-{digest.hexdigest()[:12]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([*command, "-o", partial := f"{path}.{os.getpid()}"], check=True)
        os.replace(partial, path)
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build_with_nanobind(name, *arguments):
    home = Path(importlib.util.find_spec("nanobind").origin).parent
    flags = ["-std=c++17", "-fvisibility=hidden", "-fno-strict-aliasing"]
    flags += [f"-I{home / 'include'}", f"-I{home / 'ext/robin_map/include'}"]
    return build(name, "c++", *flags, *arguments, home / "src/nb_combined.cpp")


@functools.cache
def probe():
    flags = ["-std=c11", "-DPY_SSIZE_T_CLEAN", "-pthread", *STRICT, *LIMITED]
    return build("probe", "cc", *flags, MODULES / "probe.c")


@dataclass
class Held:
    """A dlb_array, and what a kernel sees of it."""

    capsule: object

    def __post_init__(self):
        self.address, *extents, self.dtype, self.device, self.stream = probe().describe(
            self.capsule
        )
        self.shape, self.strides = (np.frombuffer(e or b"", np.int64).tolist() for e in extents)

    def view(self, dtype="float32"):
        """The memory itself, which this does not keep alive."""
        place = {"strides": self.strides, "device": self.device}
        tensor = dl.from_pointer(self.address, self.shape, dtype, **place)
        return dl.to(tensor, "numpy", copy=False)

    def empty(self, length, dtype=FLOAT32):
        return Held(probe().empty(self.capsule, dtype[:2], length))

    def give(self):
        return probe().give(self.capsule)


def borrow(x, flags=0, dtype=(0, 0, 0), device=0, ndim=0):
    return Held(probe().borrow(x, dtype, device, flags, ndim))
