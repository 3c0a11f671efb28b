"""`tensorbackend info`."""

from __future__ import annotations

import argparse
import platform

import numpy as np

import tensorbackend
from tensorbackend.runtime.context import current_context
from tensorbackend.runtime.disk_cache import cache_directory
from tensorbackend.runtime.registry import installed_backends, why_unavailable


def register(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    print(f"tensorbackend {tensorbackend.__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    print("backends:")
    for name in installed_backends():
        problem = why_unavailable(name)
        print(f"  {name}: {'available' if problem is None else f'not available: {problem}'}")
    context = current_context()
    print(f"default backend: {context._backend.name}")
    print(f"threads: {context.stats()['threads']}")
    directory = cache_directory()
    sizes = [entry.stat().st_size for entry in directory.rglob("*") if entry.is_file()]
    print(f"kernel cache: {directory} ({len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB)")
    return 0
