"""Every function gives what NumPy gives: eagerly, traced in each way, compiled, and on a library that is not NumPy."""

import array_api_compat.numpy as numpy
import numpy as np
import pytest

import tensorbackend as tb
from array_api.expressions import EXPRESSIONS, PRODUCTS, function_of, leaves, operands
from array_api.strict_backend import StrictBackend
from tensorbackend import array_api as xp
from tensorbackend.program.dtypes import NAMES
from tensorbackend.tracing.array import Kind

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.parametrize("expression", EXPRESSIONS)]

ERRORS = (IndexError, TypeError, ValueError)
SPECS = (*(tb.Spec("float64", shape) for shape in [("n", "k", 3), ("n", "k"), ("k",)]), tb.Spec("int64", ("k",)))


def assert_agrees(function, expression, args, *, exact=True, convert=lambda x: x):
    """Returns the pairs of results, which are none if both raised the same."""
    try:
        wanted = leaves(function_of(expression, numpy)(*args))
    except ERRORS as error:
        with pytest.raises(next(kind for kind in ERRORS if isinstance(error, kind))):
            function(*map(convert, args))
        return []
    pairs = list(zip(leaves(function(*map(convert, args))), wanted, strict=True))
    for got, want in pairs:
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if exact:
            np.testing.assert_array_equal(got, want, err_msg=str(args[0].dtype))
        else:
            np.testing.assert_allclose(got, want, rtol=1e-13, atol=1e-13)
    return pairs


@pytest.mark.usefixtures("either_way")
def test_eager_results_are_numpys_at_every_dtype(expression):
    for dtype in NAMES:
        assert_agrees(function_of(expression, xp), expression, operands(4, 5, dtype), convert=xp.asarray)


@pytest.mark.usefixtures("either_way")
def test_nans_and_tiny_sizes_are_treated_as_numpy_treats_them(expression):
    cases = [operands(4, 5, dtype, special=True) for dtype in ("float32", "complex128")]
    for args in [*cases, operands(1, 1), operands(0, 3), operands(3, 0)]:
        assert_agrees(function_of(expression, xp), expression, args, convert=xp.asarray)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.usefixtures("either_way")
def test_results_lie_in_memory_as_numpys_do(expression, order):
    args = operands(4, 5, "complex128", order)
    for got, want in assert_agrees(function_of(expression, xp), expression, args, convert=xp.asarray):
        if isinstance(want, int):
            continue
        assert (got._kind is Kind.SCALAR) == isinstance(want, np.generic)
        assert [np.shares_memory(np.asarray(got), x) for x in args] == [np.shares_memory(want, x) for x in args]
        if expression not in PRODUCTS.splitlines():  # NumPy lays out a stack of products like the operands' stacks.
            moving = [axis for axis, length in enumerate(want.shape) if length > 1]
            believed = got._strides() if got._data is None else got.strides
            ours, theirs = (np.abs([strides[axis] for axis in moving]) for strides in (believed, want.strides))
            assert list(np.argsort(ours)) == list(np.argsort(theirs))


def test_one_trace_serves_every_size_and_compiles(expression):
    compiled = tb.jit(function_of(expression, xp), strict=True)
    for n, k in [(4, 5), (7, 6)]:
        assert_agrees(compiled, expression, operands(n, k), exact=False)
    assert compiled.stats().traces == 1, compiled.explain()


def test_a_builder_needs_no_examples(expression):
    builder = tb.ProgramBuilder()
    program = builder.finish(function_of(expression, xp)(*map(builder.input, SPECS)))
    for n, k in [(4, 5), (2, 3), (1, 1), (0, 3)]:
        assert_agrees(lambda *args: tb.interpret(program, *args), expression, operands(n, k))


def test_the_ops_need_only_the_standard(expression):
    context = tb.Context(StrictBackend())
    with context:
        for dtype in ("bool", "int8", "complex64", "float64"):
            assert_agrees(function_of(expression, xp), expression, operands(4, 5, dtype), convert=xp.asarray)
