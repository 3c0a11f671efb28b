"""Outside a trace, a call goes straight to NumPy, and nothing but its speed shows that."""

import copy

import numpy as np
import pytest

import tensorbackend as tb
from array_api.conftest import ComposingBackend
from array_api.expressions import EXPRESSIONS, function_of, operands
from tensorbackend import array_api as xp
from tensorbackend.tracing import apply

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_no_function_applies_a_primitive(monkeypatch):
    composed = []
    run_now = apply._run_now
    monkeypatch.setattr(apply, "_run_now", lambda *args: composed.append(expression) or run_now(*args))
    for expression in EXPRESSIONS:
        function_of(expression, xp)(*map(xp.asarray, operands(4, 5)))
    assert not composed


@pytest.mark.usefixtures("either_way")
def test_views_share_memory_with_their_base_and_with_numpys_array():
    data = np.zeros((3, 4), complex)
    x = xp.asarray(data)
    row, column = x[1], xp.flip(x.T[2])
    row += 1
    column.imag = xp.arange(3)
    xp.reshape(x, (-1,))[-1] = 7
    x.flat[0] = 5
    wanted = [[5, 0, 2j, 0], [1, 1, 1 + 1j, 1], [0, 0, 0, 7]]
    assert data.tolist() == x.tolist() == wanted and row.tolist() == wanted[1]
    with pytest.raises(ValueError, match="read-only"):
        xp.broadcast_arrays(x, row)[1][0] = 1


def test_a_view_that_numpy_made_is_followed_by_composed_calls():
    x = xp.reshape(xp.arange(12.0), (3, 4))
    view = x.T[::-2, 1:]
    view.flat[1] = -1
    assert float(x[2, 3]) == -1
    tb.jit(lambda y: y.__imul__(2), strict=True)(view)
    assert view.tolist() == [[14, -2], [10, 18]] and float(x[1, 1]) == 10
    x.shape = (4, 3)
    assert x.shape == (x + 0).shape == (4, 3)


def _write_to_results(x):
    total, first = xp.sum(x), x[0]
    copies = copy.copy(total), xp.astype(total, total.dtype), xp.asarray(total, copy=True), xp.sum(total)
    total[total > 0] = -1
    first[...] = 9
    before = total
    total += 10
    return x, total, before, first, *copies


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: tb.jit(f, strict=True)])
def test_a_result_with_no_axes_takes_writes_and_shares_nothing(wrap):
    x, *numbers = wrap(_write_to_results)(xp.asarray([1.0, 2.0]))
    assert x.tolist() == [1, 2] and list(map(float, numbers)) == [9, -1, 9, 3, 3, 3, 3]


def _write_to_what_would_be_views(x):
    total = xp.sum(x)
    others = total.T, total.real, total.imag, total.conj(), xp.reshape(total, ()), xp.squeeze(total, axis=())
    for other in others:
        other.fill(7)
    return total, *others


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: tb.jit(f, strict=True)])
def test_a_result_with_no_axes_has_no_views(wrap):
    assert list(map(float, wrap(_write_to_what_would_be_views)(xp.asarray([1.0, 2.0])))) == [3, *[7] * 6]


@pytest.mark.usefixtures("either_way")
def test_a_write_to_a_result_with_no_axes_is_never_dropped():
    z = xp.sum(xp.asarray([1 + 2j]))
    for write in lambda: np.put(z, 0, 7), lambda: z.put(0, 7), lambda: setattr(z, "imag", 7):
        with pytest.raises((TypeError, AttributeError)):
            write()
    part = z.real
    tb.jit(lambda x: x.fill(5), strict=True)(part)
    assert tb.grad(lambda x: x.fill(2 * x) or x * x)(part) == 40
    assert (complex(z), float(part)) == (1 + 2j, 10)


@pytest.mark.usefixtures("either_way")
def test_a_result_with_no_axes_need_not_be_copied_and_has_a_scalars_methods():
    total = xp.sum(xp.ones(2))
    assert total.is_integer() is True
    assert xp.astype(total, total.dtype, copy=False) is total and np.asarray(total, copy=False) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_shape_belongs_to_one_array_and_a_flag_holds_once_it_is_set():
    data = np.zeros((2, 3))
    x = xp.asarray(data)
    data.shape = np.asarray(x).shape = (6,)
    assert x.shape == (2, 3)
    x = x.T
    x.flat[0] = 1
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        x[0] = 2
    assert data.sum() == 1


def test_numpys_like_functions_follow_the_data():
    elsewhere = xp.asarray(np.ones(2), device=tb.Context(ComposingBackend()))
    assert (np.ones_like(xp.asarray(np.ones(2))) + elsewhere).device == elsewhere.device


def test_numpys_own_scalars_still_refuse_writes():
    with pytest.raises(TypeError, match="item assignment"):
        tb.jit(lambda x: x.sum().__setitem__(..., 0), strict=True)(np.ones(2))


def test_an_update_that_raises_is_not_done_twice():
    x = xp.asarray([1e308, 1.0])
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        x *= 10
    assert x.tolist() == [np.inf, 10]


def test_out_gives_back_what_was_passed():
    x, plain = xp.ones(2), np.zeros(2)
    alias = plain
    plain += x
    assert plain is alias and np.add(x, x, out=x) is x and x.tolist() == [2, 2]
    quotient, rest = np.divmod(x, 3, out=(None, plain))
    assert type(quotient) is xp.Array and rest is plain and plain.tolist() == [2, 2]
    assert np.clip(x, 0, 1, plain) is x.cumsum(out=plain) is plain


@pytest.mark.parametrize("call", ["xp.add(x, x, x)", "xp.sum(x, 0)", "xp.sin(x, out=x)", "xp.zeros(2, order='F')"])
def test_what_numpy_takes_beyond_the_standard_is_refused(call):
    with pytest.raises(TypeError, match="argument"):
        eval(call, {"xp": xp, "x": xp.ones(2)})


@pytest.mark.parametrize("call", ["xp.asarray(['a'])", "xp.zeros(2, dtype=object)", "xp.asarray(2**70)"])
def test_other_dtypes_are_refused(call):
    with pytest.raises(TypeError, match="not supported"):
        eval(call)


def test_the_bounds_of_clip_are_left_alone():
    bound = xp.asarray([1000, 1])
    assert xp.clip(xp.asarray([5, 5], dtype=xp.int8), max=bound).tolist() == [5, 1] and bound.tolist() == [1000, 1]


def test_a_builders_values_are_written_to_eager_arrays_and_their_views():
    earlier, viewed = xp.reshape(xp.arange(4.0), (2, 2)), xp.zeros(3)
    head = viewed[:2]
    builder = tb.ProgramBuilder()
    x, out = builder.input(tb.Spec("float64", (2,))), xp.zeros(3)
    tail, row = out[1:], earlier[1]
    tail += x
    row += x
    with pytest.raises(tb.UnsupportedError, match="before the builder"):
        head[:] = x
    results = tb.interpret(builder.finish([out, earlier]), np.ones(2))
    assert [result.tolist() for result in results] == [[0, 1, 1], [[0, 1], [3, 4]]]
    with pytest.raises(tb.TensorBackendError, match="outlived"):
        earlier + 1
