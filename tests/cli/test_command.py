"""The `tensorbackend` command."""

import subprocess
import sys

import numpy as np
import pytest

import tensorbackend as tb
from agreement import real
from tensorbackend.cli import main


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tb.save("model.tb", tb.trace(lambda x, w: (np.tanh(x) * w, x.sum(axis=0)), real(4, 3), real(3)))
    np.save("x.npy", np.asfortranarray(real(6, 2)).astype(">f8"))
    np.save("w.npy", real(2))
    np.savez("both.npz", x=real(6, 2), w=real(2))
    (tmp_path / "junk.npy").write_text("not an array")


def test_demo_checks_its_results(capsys):
    assert main(["demo"]) == 0
    assert "Every result agrees with NumPy. Traces: 1." in capsys.readouterr().out


def test_info_runs_as_a_module():
    text = subprocess.check_output([sys.executable, "-m", "tensorbackend", "info"], text=True)
    assert all(part in text for part in ("numpy: available", "cupy:", "threads:", "kernel cache:"))


def test_show_prints_the_program_and_its_plan(capsys):
    assert main(["show", "model.tb"]) == 0
    text = capsys.readouterr().out
    assert str(tb.load("model.tb")) in text and tb.compile(tb.load("model.tb")).describe("numpy") in text


@pytest.mark.parametrize("inputs", [["x.npy", "w.npy"], ["both.npz"]])
def test_run_takes_any_order_and_byte_order(inputs):
    assert main(["run", "model.tb", *inputs, "--backend", "numpy", "--out", "out.npz"]) == 0
    with np.load("out.npz") as out:
        np.testing.assert_allclose(out["arr_0"], np.tanh(real(6, 2)) * real(2))
        np.testing.assert_allclose(out["arr_1"], real(6, 2).sum(axis=0))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("show missing.tb", "missing.tb"),
        ("show x.npy", "not ours"),
        ("run model.tb x.npy", "takes 2 inputs"),
        ("run model.tb x.npy x.npy", "input 1 must be"),
        ("run model.tb x.npy junk.npy", "junk.npy is not a readable"),
        ("run model.tb both.npz --out one.npy", "2 outputs"),
        ("run model.tb both.npz --backend abacus", "no backend"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(command, message, capsys):
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
