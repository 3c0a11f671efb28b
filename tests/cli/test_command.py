"""The `tensorbackend` command."""

import io
import os
import subprocess
import sys
from pathlib import Path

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
    np.save("text.npy", np.array(["a", "b"]))
    np.save("long.npy", np.zeros((2**55, 0)))
    tb.save("greedy.tb", tb.trace(lambda x: x.sum(axis=1) + 1, tb.Spec("float64", ("n", "m"))))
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
        ("run model.tb x.npy text.npy", "<U1"),
        ("run greedy.tb long.npy", "out of memory"),
        ("run model.tb both.npz --out missing/out.npz", "missing/out.npz"),
        ("run model.tb both.npz --out one.npy", "2 outputs"),
        ("run model.tb both.npz --backend abacus", "no backend"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(command, message, capsys):
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
@pytest.mark.parametrize("name", ["out.npy", "out.npz"])
def test_run_writes_into_a_pipe(name):
    tb.save("twice.tb", tb.trace(lambda w: w * 2, real(2)))
    os.mkfifo(name)
    with open(os.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert main(["run", "twice.tb", "w.npy", "--out", name]) == 0
        out = np.load(io.BytesIO(reader.read()))
    np.testing.assert_array_equal(out if name == "out.npy" else out["arr_0"], real(2) * 2)
    assert Path(name).is_fifo()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", [np.save, np.savez, np.savez_compressed])
def test_damage_to_an_input_gets_a_message_and_no_traceback(write, capsys):
    tb.save("same.tb", tb.trace(lambda w: w, real(2)))
    write(whole := io.BytesIO(), real(2))
    failures = 0
    for place in range(0, whole.tell(), 2):
        damaged = bytearray(whole.getvalue())
        damaged[place] ^= 1 << place % 7
        Path("damaged").write_bytes(damaged)
        status = main(["run", "same.tb", "damaged"])
        assert capsys.readouterr().err.startswith("tensorbackend: ") == bool(status)
        failures += status
    assert failures > 20
