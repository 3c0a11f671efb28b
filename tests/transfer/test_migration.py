"""Loops and branches that release 0.1.0 saved give what they gave then. version1_loops.py wrote the file."""

import shutil
from functools import partial
from pathlib import Path

import pytest

import exhaustive
import tensorbackend as tb
from agreement import assert_same
from tensorbackend.program.op import FAMILIES
from tensorbackend.transfer.migration import RETIRED
from transfer.forging import replacing, rewrite

PATH = Path(__file__).with_name("version1_loops.tb")
SAVED = tb.load(PATH)


# Derivatives hold the same ops as the rest, and take long to compile. Those of two programs will do.
REPEATS = [name for name in SAVED if " of " in name and not name.endswith(("running", "masked"))]


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        exhaustive.case(name, mode, is_repeat=mode == "compiled" and name in REPEATS)
        for name in SAVED
        for mode in ("interpreted", "compiled")
    ],
)
def test_a_program_gives_what_it_gave(name, mode):
    program, calls = SAVED[name]
    run = tb.compile(program) if mode == "compiled" else partial(tb.interpret, program)
    for args, outcome in calls:
        if isinstance(outcome, str):
            with pytest.raises(IndexError if outcome == "IndexGuardError" else tb.ShapeError):
                run(*args)
        else:
            assert_same(run(*args), outcome)


def test_what_was_migrated_can_be_saved_again(tmp_path):
    tb.save(tmp_path / "again.tb", SAVED)
    again = tb.load(tmp_path / "again.tb")
    assert [program.fingerprint for program, _ in again.values()] == [p.fingerprint for p, _ in SAVED.values()]


def test_only_version_1_has_the_old_ops(tmp_path):
    assert RETIRED.keys().isdisjoint(FAMILIES)
    rewrite(path := Path(shutil.copy(PATH, tmp_path)), replacing("manifest.json", b'"version": 1', b'"version": 2'))
    with pytest.raises(tb.FormatError, match=r"scan\.v1', which is not defined"):
        tb.load(path)
