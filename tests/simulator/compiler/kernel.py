"""Builds CUDA source as a host library, and prints the image by which the driver loads it.

The one argument is a file: NVRTC's options on its first line, between tabs, and then the source.
"""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

KERNELS = Path(os.environ["STAND_IN_KERNELS"])
"""Holds the compiler's flags, device.h, and all that was built with those."""


def for_the_host(source: str) -> str:
    sized = re.sub(r"extern __shared__ (.+?) (\w+)\[\];", r"__shared__ \1 \2[4096];", source)
    names = sorted(set(re.findall(r"__global__\s+void\s+(\w+)\s*\(", source)))
    has_barriers = int("_sync" in source)
    return "\n".join([sized, *(f"STAND_IN_KERNEL({name}, {has_barriers})" for name in names)])


def build(source: str, options: list[str]) -> Path:
    library = KERNELS / f"{hashlib.sha256(repr((source, options)).encode()).hexdigest()}.so"
    if not library.exists():
        unfinished = library.with_suffix(f".{os.getpid()}")
        command = ["g++", f"@{KERNELS / 'flags'}", "-include", str(KERNELS / "device.h"), *options]
        command += ["-shared", "-o", str(unfinished), "-xc++", "-", "-xnone", "-l:libcuda.so.1"]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        if done.returncode:
            sys.exit("\n".join(line for line in done.stderr.splitlines() if "error" in line)[:6000])
        unfinished.replace(library)
    return library


if __name__ == "__main__":
    first_line, source = Path(sys.argv[1]).read_text().split("\n", 1)
    options = [option for option in first_line.split("\t") if option.startswith(("-I", "-D"))]
    print(f"host:{build(for_the_host(source), options)}", end="")
