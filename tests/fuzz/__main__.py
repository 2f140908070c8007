"""python -m tests.fuzz TARGET [libFuzzer's options]"""

import sys

import atheris

with atheris.instrument_imports(include=["dlbridge", "tests"]):
    from tests.fuzz.targets import TARGETS

atheris.Setup([sys.argv[0], *sys.argv[2:]], TARGETS[sys.argv[1]])
atheris.Fuzz()
