"""The `dlbridge` command. A subcommand is a module with `configure(parser)` and `run(options)`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import dlbridge as dl

COMMANDS = {
    "demo": ("dlbridge.cli.demo", "send an image or an array through every installed framework"),
    "doctor": ("dlbridge.cli.doctor", "show versions, the route to each framework, and CUDA"),
    "matrix": ("dlbridge.compat_matrix.command", "test each library against each other one"),
    "check": ("dlbridge.compat_matrix.conformance.command", "check a library against DLPack"),
}


class CommandError(Exception):
    """Ends a command with one line and no traceback."""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    parser = argparse.ArgumentParser(prog="dlbridge", description=dl.__doc__.splitlines()[0])
    parser.add_argument("--version", action="version", version=f"dlbridge {dl.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:  # the others are not even imported
            module = importlib.import_module(module_name)
            module.configure(command)
    options = parser.parse_args(arguments or ["--help"])
    try:
        status: int = module.run(options)
        sys.stdout.flush()
    except (CommandError, dl.BridgeError) as error:
        print(f"dlbridge: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return status
