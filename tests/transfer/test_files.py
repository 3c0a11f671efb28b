"""Saved files come back whole, and no file can do harm."""

import collections
import os
import random
import resource
import signal
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real
from tensorbackend.program.dtypes import NAMES
from transfer.forging import mutate, replacing, rewrite

VERSION_1 = Path(__file__).with_name("version1.tb")
Point = collections.namedtuple("Point", "x y")


@dataclass(frozen=True)
class Affine(tb.Op):
    family = "tests.affine.v1"
    scale: float
    shifts: tuple

    def infer(self, guards, x):
        guards.require(x.shape[0] <= 100)
        return x

    def evaluate(self, xp, x):
        return x * self.scale + sum(self.shifts)


def model(x, w, k, dt):
    y = Affine(0.5, (1, 2.0))(x[1:] @ w) * np.array([1.0, -2.0])
    y[0] = dt
    return {"kept": y[y > 0], "rest": [np.exp(y[:k]).sum(axis=0), x[np.argmax(x[:, 0])]]}


def arguments(n):
    return real(n, 3), real(3, 2, seed=1), 2, 0.25


def contents():
    odd = np.array([0x7FF8_0000_0000_0123, 1 << 63], "uint64").view("float64")
    return {
        "program": tb.trace(model, *arguments(5)),
        "snapshots": [tb.LogicalTensor((2, 1), np.array([1, 0], name)) for name in NAMES],
        "arrays": (odd, np.asfortranarray(np.arange(6.0).reshape(2, 3)), np.arange(3, dtype=">i2"), np.ones((0, 2))),
        3: Point(None, [True, -0.0, 2**80, 1j, "λ", b"\0", np.float16(1.5)]),
    }


def assert_whole(loaded):
    want = contents()
    assert list(loaded) == list(want)
    assert loaded["snapshots"] == want["snapshots"]
    for got, array in zip(loaded["arrays"], want["arrays"], strict=True):
        assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert repr(loaded[3]) == repr(want[3])
    for n in (4, 9):
        assert_same(tb.compile(loaded["program"])(*arguments(n)), model(*arguments(n)))
    with pytest.raises(tb.ShapeError, match="<= 100"):
        tb.interpret(loaded["program"], *arguments(200))


@pytest.fixture
def path(tmp_path):
    tb.save(tmp_path / "saved.tb", contents())
    return tmp_path / "saved.tb"


def test_everything_comes_back(path):
    assert_whole(tb.load(path))
    assert tb.load(path)["program"].fingerprint == contents()["program"].fingerprint


def test_a_version_1_file_still_opens():
    assert_whole(tb.load(VERSION_1))


def python(script, *args, **options):
    command = [sys.executable, "-c", f"import sys, numpy as np, tensorbackend as tb\n{script}", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_another_process_gets_the_same_program_and_imports_nothing(path):
    assert "'tests.affine.v1', which is not defined" in python("tb.load(sys.argv[1])", path).stderr
    program = tb.trace(lambda x: np.linalg.solve(x @ x.T + 1, x)[::2].cumsum(), tb.Spec("float64", ("n", "m")))
    tb.save(path, program)
    assert python("print(tb.load(sys.argv[1]).fingerprint)", path).stdout.strip() == program.fingerprint


def test_a_cut_or_altered_file_is_refused(path):
    whole, rng = path.read_bytes(), random.Random(0)
    for position in [0, 10, len(whole) - 1, len(whole) - 65, *rng.sample(range(len(whole)), 150)]:
        flipped = bytearray(whole)
        flipped[position] ^= 1 << rng.randrange(8)
        for damaged in (whole[:position], flipped, whole + whole[position:]):
            path.write_bytes(damaged)
            with pytest.raises(tb.FormatError):
                tb.load(path)


FORGERIES = {
    "version 7": replacing("manifest.json", b'"version": 2', b'"version": 7'),
    "declares 80000000000 bytes": replacing("0.npy", b"(2,), }" + b" " * 10, b"(10000000000,), }"),
    "array 0 is object": replacing("0.npy", b"'<f8'", b"'|O' "),
    "levels of nesting": replacing("manifest.json", b'"\\u03bb"', b'["list", ' * 80 + b"0" + b"]" * 80),
    "damaged": replacing("manifest.json", b'"\\u03bb"', b"[" * 10**6),
    "'os.system.v1', which is not defined": replacing(
        "manifest.json", b'"op", "tests.affine.v1"', b'"op", "os.system.v1"'
    ),
}


@pytest.mark.parametrize("message", FORGERIES)
def test_a_forged_file_is_refused_before_it_costs_anything(path, message):
    rewrite(path, FORGERIES[message])
    tracemalloc.start()
    with pytest.raises(tb.FormatError, match=message):
        tb.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


def test_a_compressed_member_is_refused(path):
    rewrite(path, lambda members: None, zipfile.ZIP_DEFLATED)
    with pytest.raises(tb.FormatError, match="compressed"):
        tb.load(path)


def test_a_fuzzed_program_is_refused_or_runs_as_it_interprets(tmp_path):
    path, rng, ran = tmp_path / "fuzzed.tb", random.Random(1), 0
    tb.save(path, contents()["program"])
    whole = path.read_bytes()

    for _ in range(400):
        path.write_bytes(whole)
        rewrite(path, partial(mutate, rng))
        try:
            program = tb.load(path)
            want = tb.interpret(program, *arguments(5))
        except (tb.TensorBackendError, TypeError):
            continue
        assert_same(tb.compile(program)(*arguments(5)), want)
        ran += 1
    assert ran > 10


@pytest.mark.parametrize("killed", [False, True])
def test_a_failed_save_leaves_the_old_file_whole(path, killed):
    # At the limit on a file's size, a write fails as on a full disk, or else the signal kills the process.
    script = f"import signal; signal.signal(signal.SIGXFSZ, signal.{'SIG_DFL' if killed else 'SIG_IGN'})\n"
    script += "tb.save(sys.argv[1], np.ones(10**6))"
    done = python(script, path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)))
    assert done.returncode == (-signal.SIGXFSZ if killed else 1)
    assert_whole(tb.load(path))
    assert killed or os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("obj", [len, {"key": object()}, np.array(["text"]), np.ma.array([1.0])])
def test_only_data_can_be_saved(path, obj):
    with pytest.raises(tb.UnsupportedError):
        tb.save(path, obj)
