"""`tensorbackend show` and `tensorbackend run`."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
import optree

from tensorbackend.errors import ArgumentError, FormatError
from tensorbackend.program.program import Program
from tensorbackend.runtime.compiled import compile
from tensorbackend.runtime.context import current_context, to_host
from tensorbackend.transfer.files import load


def register_show(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    parser.add_argument("--backend", default="numpy", help="whose plan to print; it need not be available")
    parser.set_defaults(command=show)


def register_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    parser.add_argument("inputs", type=Path, nargs="*", help=".npy files, or .npz files whose arrays count in order")
    parser.add_argument("--backend", help="default: the environment's, or numpy")
    parser.add_argument("--out", type=Path, help="an .npz file, or an .npy file for one output; default: print them")
    parser.set_defaults(command=run)


def show(options: argparse.Namespace) -> int:
    for path, leaf in zip(*optree.tree_flatten_with_path(load(options.file))[:2], strict=True):
        label = "".join(f"[{key!r}]" for key in path) + ": " * bool(path)
        if isinstance(leaf, Program):
            print(f"{label}{leaf}\n\nfingerprint {leaf.fingerprint}\n\n{compile(leaf).describe(options.backend)}")
        else:
            print(label + (f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, np.ndarray) else repr(leaf)))
    return 0


def run(options: argparse.Namespace) -> int:
    program = load(options.file)
    if not isinstance(program, Program):
        raise ArgumentError(f"{options.file} holds a {type(program).__name__}, not a program", phase="run")
    as_npy = options.out is not None and options.out.suffix == ".npy"
    if as_npy and len(program.outputs) != 1:
        raise ArgumentError(f"the program has {len(program.outputs)} outputs: give --out an .npz file", phase="run")
    inputs = [array for path in options.inputs for array in _read(path)]
    results = compile(program)(*inputs, backend=options.backend or current_context())
    outputs = [to_host(result) for result in optree.tree_leaves(results)]
    if options.out is None:
        for position, output in enumerate(outputs):
            print(f"output {position}: {output.dtype}{list(output.shape)}\n{output}")
        return 0
    from tensorbackend.transfer.writing import whole_file

    with whole_file(options.out) as file:
        if as_npy:
            np.save(file, outputs[0])
        else:
            np.savez(file, *outputs)
    return 0


def _read(path: Path) -> list[np.ndarray]:
    with path.open("rb") as file:
        try:
            return _arrays(np.load(file, allow_pickle=False))
        except Exception as error:
            # Bad bytes fail in whichever parser meets them: ZIP's, a decompressor's, or Python's own for a header.
            raise FormatError(f"{path} is not a readable .npy or .npz file: {error}") from error


def _arrays(loaded: Any) -> list[np.ndarray]:
    if isinstance(loaded, np.ndarray):
        return [loaded]
    # `savez` puts its positional arrays after the named ones, and they are meant to come first.
    numbered = sorted((n for n in loaded.files if re.fullmatch(r"arr_\d+", n)), key=lambda n: int(n[4:]))
    members = {name: loaded[name] for name in dict.fromkeys([*numbered, *loaded.files])}
    for name, member in members.items():
        if not isinstance(member, np.ndarray):
            raise FormatError(f"its member {name!r} is not an array")
    return list(members.values())
