"""Structured tensors in snapshots and files. The conformance suite tries every dtype."""

import pickle

import numpy as np
import pytest

import tensorbackend as tb
from transfer.forging import replacing, rewrite

TENSOR = tb.StructuredTensor(np.arange(6.0).reshape(2, 3), (1, 0, 1))


def test_a_snapshot_holds_the_payload_alone():
    snapshot = tb.LogicalTensor.from_array(TENSOR)
    assert snapshot == tb.LogicalTensor((3, 2, 3), [0.0, 3, 1, 4, 2, 5], (1, 0, 1))
    assert snapshot == pickle.loads(pickle.dumps(snapshot))
    assert tb.LogicalTensor((1, 1), [1.0], (0, 0)) != tb.LogicalTensor((1, 1), [1.0])


@pytest.mark.parametrize(
    ("shape", "classes", "error"),
    [((2, 3), (0, 0), tb.ShapeError), ((2,), (0, 0), tb.ShapeError), ((3, 3), (0, 0), tb.ElementCountError)],
)
def test_a_snapshot_must_fit_its_classes(shape, classes, error):
    with pytest.raises(error, match="classes"):
        tb.LogicalTensor(shape, [1.0, 2.0], classes)


def test_a_file_keeps_tensors_snapshots_and_programs_that_give_them(tmp_path):
    huge = tb.LogicalTensor.from_array(tb.StructuredTensor(np.ones(1000, np.int8), [0] * 10))
    program = tb.trace(lambda x: {"y": tb.einsum("iaj->aij", x)}, TENSOR)
    tb.save(path := tmp_path / "all.tb", [TENSOR, huge, program])
    tensor, snapshot, program = tb.load(path)
    assert snapshot == huge and path.stat().st_size < 5000
    result = tb.interpret(program, tensor)["y"]
    assert result.axis_classes == (0, 1, 1)
    np.testing.assert_array_equal(result.to_dense(), TENSOR.to_dense().transpose(1, 0, 2))


@pytest.mark.parametrize("saved", [TENSOR, tb.LogicalTensor.from_array(TENSOR)], ids=["tensor", "snapshot"])
@pytest.mark.parametrize("classes", [b"[0, 0, 0]", b"[1, 0, 2]", b"[1, 0, -1]", b'[1, 0, "1"]', b"[true, 0]", b"1"])
def test_damaged_classes_are_refused(tmp_path, saved, classes):
    tb.save(path := tmp_path / "tensor.tb", saved)
    rewrite(path, replacing("manifest.json", b"[1, 0, 1]", classes))
    with pytest.raises(tb.FormatError, match=r"axis_classes|structured"):
        tb.load(path)


def test_a_payload_must_be_an_array(tmp_path):
    tb.save(path := tmp_path / "tensor.tb", TENSOR)
    rewrite(path, replacing("manifest.json", b'["array", 0]', b"0"))
    with pytest.raises(tb.FormatError, match="structured"):
        tb.load(path)
