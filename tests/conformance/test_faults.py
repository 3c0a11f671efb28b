"""The suite can fail: each fault here is caught, and named."""

from dataclasses import dataclass, replace
from functools import partial

import array_api_strict as strict
import numpy as np
import pytest

import tensorbackend as tb
from array_api.strict_backend import StrictBackend
from conformance import broken
from processors import RUNNABLE, BackendFor
from tensorbackend.ops.elementwise import UFUNCS, chain
from tensorbackend.ops.elementwise.arithmetic import Multiply
from tensorbackend.ops.elementwise.trigonometry import Sin
from tensorbackend.ops.products import MatMul
from tensorbackend.ops.views import stacked
from tensorbackend.program.op import FAMILIES
from tensorbackend_conformance import accuracy, completeness, rules
from tensorbackend_conformance.derivatives import check_derivatives
from tensorbackend_conformance.suite import cases
from tensorbackend_conformance.tables import TABLES
from tensorbackend_numpy import vector_math
from tensorbackend_numpy.vector_math.builder import Function

CASES = {case.name: case for case in cases()}


def _refuse(*_, **__):
    raise RuntimeError("out of order")


# A backend, a case that it must fail, and what the failure says.
FAULTS = {
    "narrows the digits of float64": (broken.Narrowing(), "round_trips-float64-by_snapshot", "elements differ"),
    "narrows float64": (broken.Retyping(), "round_trips-float64-by_asarray", r"gave float32\[67\], expected float64"),
    "drops -0.0": (broken.DroppingNegativeZero(), "round_trips-float32-identity", "gave 0.0, expected -0.0"),
    "drops -0.0 from arithmetic": (
        broken.with_functions(negative=lambda x: 0 - x),
        "arithmetic-float64-contiguous",
        r"negative\(\), interpreted.*gave 0.0, expected -0.0",
    ),
    "reads row-major": (broken.RowMajor(), "round_trips-int16-by_asarray", r"column_major \[3, 5, 7\]"),
    "makes two mistakes that cancel": (broken.Mirrored(), "round_trips-int8-order", "column 1"),
    "floors a rounded quotient": (
        broken.with_functions(floor_divide=lambda x, y: strict.floor(x / y)),
        "arithmetic-float64-strided",
        "floor_divide",
    ),
    "is a little off": (
        broken.with_functions(tanh=lambda x: strict.tanh(x) * (1 + 4e-15)),
        "functions-float64-contiguous",
        r"^tanh\(\), interpreted.*\ntanh\(\), compiled.*$",
    ),
    "raises": (
        broken.with_functions(greater=_refuse),
        "logic-int8-contiguous",
        r"^greater\(\), interpreted: raised RuntimeError: out of order\ngreater\(\), compiled.*$",
    ),
    "widens a sum": (
        broken.with_functions(sum=lambda x, axis, dtype: strict.sum(x, axis=axis)),
        "reductions-int8-contiguous",
        r"gave int64\[13\], expected int8",
    ),
    "writes to an operand": (
        broken.with_functions(bitwise_and=lambda x, y: x.__iand__(y)),
        "logic-bool-contiguous",
        "an operand has changed",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_backend_is_caught(fault):
    backend, case, message = FAULTS[fault]
    CASES[case].run(StrictBackend())
    with pytest.raises(AssertionError, match=message):
        CASES[case].run(backend)


def test_a_mask_with_too_few_bits_for_the_widest_vectors_is_caught(monkeypatch):
    monkeypatch.setattr(Function, "lane_bits", property(lambda self: f"i{min(self.lanes, 32)}"))
    monkeypatch.setattr(vector_math, "_write", vector_math._write.__wrapped__)
    rows = [row for row in TABLES["functions"] if str(row) in ("cbrt()", "sin()") and "float32" in row.dtypes]
    case = CASES["alone-float32-functions"]
    assert set(rows) <= set(case.check.args[0])
    case = replace(case, check=partial(case.check.func, rows, "float32"))
    case.run(BackendFor(RUNNABLE["32 bytes"]))
    # One fails to build, and the other gives back half of its operand.
    with pytest.raises(AssertionError, match=r"(?s)^sin\(\).*could not build.*\ncbrt\(\), compiled: 3\d{3} of 7001"):
        case.run(BackendFor(RUNNABLE["64 bytes"]))


def test_a_kernel_that_is_a_few_units_off_is_caught(monkeypatch):
    monkeypatch.setattr(accuracy, "FUNCTIONS", {"sin": accuracy.FUNCTIONS["sin"]})
    monkeypatch.setattr(Sin, "on_real", lambda self, x: x.call("sin") * (1 + 3 * 2.0**-23))
    with pytest.raises(AssertionError, match=r"sin\(.*ULP from the exact value"):
        CASES["accuracy-float32-functions"].run("numpy")


# A wrong rule for the derivative of a product, and the dtype and the ways in which it shows.
WRONG_RULES = {
    "scaled": (lambda xp, g, x, y: (g * y * 1.0001, g * x), "float64", {"jvp", "grad of grad", "compiled grad"}),
    "frozen": (lambda xp, g, x, y: (g * tb.stop_gradient(y), g * x), "float64", {"jvp of grad", "grad of grad"}),
    "unconjugated": (lambda xp, g, x, y: (g * y, chain.chain(xp, g, x)), "complex128", {"grad"}),
}


@pytest.mark.parametrize("fault", WRONG_RULES)
def test_a_wrong_derivative_is_caught(fault, monkeypatch):
    rule, dtype, ways = WRONG_RULES[fault]
    row = next(row for row in TABLES["arithmetic"] if row.apply == UFUNCS["multiply"] and dtype in row.dtypes)
    monkeypatch.setattr(Multiply, "vjp", lambda self, xp, g, result, x, y: rule(xp, g, x, y))
    faults = check_derivatives([row], dtype, tb.Context("numpy"))
    assert {line.split(": ")[1].split(" gave")[0] for line in faults} >= ways


def test_a_primitive_without_a_case_fails(monkeypatch):
    monkeypatch.setattr(completeness, "FAMILIES", {"tensorbackend.sin.v1": FAMILIES["tensorbackend.sin.v1"]})
    assert list(completeness.check_primitives({"fft": TABLES["fft"]})) == ["tensorbackend.sin.v1 has no case"]


def test_a_users_op_needs_no_case(monkeypatch):
    @dataclass(frozen=True)
    class Blur(tb.Op):
        pass

    monkeypatch.setattr(completeness, "FAMILIES", {"mylab.blur.v1": Blur})
    assert not list(completeness.check_primitives({}))


def test_a_dtype_without_a_case_fails():
    rows = [replace(row, dtypes=set(row.dtypes) - {"complex64"}) for row in TABLES["products"]]
    assert list(completeness.check_dtypes({"products": rows})) == [
        f"tensorbackend.matmul.v1 takes complex64 as operand {place}, but has no such case" for place in (0, 1)
    ]


def test_a_derivative_without_a_case_fails():
    rows = [replace(row, shift=None) for row in TABLES["products"]]
    assert list(completeness.check_differentiated({"products": rows})) == [
        f"tensorbackend.matmul.v1 has no case for its derivative in {dtype}" for dtype in ("float64", "complex128")
    ]


def test_a_wrong_or_missing_batching_rule_fails(monkeypatch):
    monkeypatch.setattr(
        MatMul, "batch", lambda self, xp, mapped, *matrices: xp.flip(self(*stacked(mapped, matrices)), axis=0)
    )
    with pytest.raises(AssertionError, match=r"matmul.*, mapping \(1,\): example 0"):
        CASES["batches-products"].run("numpy")
    monkeypatch.delattr(MatMul, "batch")
    assert list(completeness.check_batched({"products": TABLES["products"]})) == [
        "tensorbackend.matmul.v1 has no batching rule"
    ]


# What was given, what was wanted, and whether bits, exact, equal, ulps(2) and near(2) accept it.
VERDICTS = {
    "the same": (1.5, 1.5, "+++++"),
    "another NaN": (-np.nan, np.nan, "-++++"),
    "the other zero": (0.0, -0.0, "--+-+"),
    "the next float": (1 + 2.0**-52, 1.0, "---++"),
    "three floats on": (1 + 3 * 2.0**-52, 1.0, "-----"),
    "a NaN for a number": (np.nan, 1.0, "-----"),
    "a number for a NaN": (1.0, np.nan, "-----"),
    "the greatest float for an infinity": (np.finfo(float).max, np.inf, "-----"),
    "an infinity for the greatest float": (np.inf, np.finfo(float).max, "-----"),
    "a flushed subnormal": (0.0, 1e-310, "----+"),
    "the other side of a cut": (complex(-1, 0.0), complex(-1, -0.0), "--+-+"),
    "one part of a NaN": (complex(np.nan, np.nan), complex(np.nan, 0), "-----"),
}


@pytest.mark.parametrize("case", VERDICTS)
def test_rules(case):
    got, wanted, verdicts = VERDICTS[case]
    every_rule = rules.bits, rules.exact, rules.equal, rules.ulps(2), rules.near(2)
    with np.errstate(all="ignore"):
        assert "".join("-" if rules.fault(np.array(got), np.array(wanted), r) else "+" for r in every_rule) == verdicts
