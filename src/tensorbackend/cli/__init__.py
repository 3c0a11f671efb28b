"""The `tensorbackend` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import tensorbackend
from tensorbackend.cli import demo, files, info
from tensorbackend.errors import TensorBackendError


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="tensorbackend", description="Run NumPy and CuPy code as fused kernels.")
    parser.add_argument("--version", action="version", version=tensorbackend.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo.register(commands.add_parser("demo", help="check a computation against NumPy at several sizes, and time it"))
    info.register(commands.add_parser("info", help="show the backends, threads and kernel cache"))
    commands.add_parser("conformance", help="check that a backend agrees with NumPy")
    files.register_show(commands.add_parser("show", help="print a saved program and its plan"))
    files.register_run(commands.add_parser("run", help="run a saved program on .npy or .npz inputs"))
    try:
        if argv[:1] == ["conformance"]:
            # The suite is a package of its own, with its own options and optional dependencies.
            from tensorbackend_conformance.command import main as conformance

            return conformance(argv[1:])
        options = parser.parse_args(argv)
        return options.command(options)
    except (TensorBackendError, OSError) as error:
        problem = str(error)
    except MemoryError as error:
        problem = f"out of memory. {error}".strip()
    print(f"tensorbackend: {problem}", file=sys.stderr)
    return 1
