"""SciPy's ufuncs on traced arrays."""

import numpy as np
import pytest
from scipy import special

import tensorbackend as tb
from elementwise.comparing import assert_same, compiled, interpreted, operands, plainly
from tensorbackend.ops.elementwise import Special


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["erf", "expit", "log_expit", "logit", "xlogy", "xlog1py"])
def test_fused_special_functions_agree_with_scipy(name, dtype):
    ufunc = getattr(special, name)
    arrays = operands(*[dtype] * ufunc.nin)
    assert Special(name).fuses(*(x.dtype for x in arrays))
    assert_same(compiled(lambda *arrays: getattr(special, name)(*arrays), *arrays), plainly(ufunc, *arrays), ulps=6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-7), ("float64", 1e-14)])
def test_the_normal_distribution_keeps_its_digits_in_the_tail(dtype, tolerance):
    x = np.linspace(-12, 6, 200, dtype=dtype)
    np.testing.assert_allclose(compiled(lambda x: special.ndtr(x), x), special.ndtr(x), rtol=tolerance)


CALLS = {
    "an alias": lambda x: special.digamma(x),
    "a number for an order": lambda x: special.jv(1, x),
    "an integer loop": lambda x: special.yn(np.arange(4), x),
    "a mixed loop": lambda x: special.hankel1(0.5, x),
    "several results": lambda x: special.sici(x),
    "a ufunc behind a wrapper": lambda x: special.zeta(2.0, x),
    "a name that numpy has too": lambda x: special.log1p(1e-20j * x - 1e-20),
    "polygamma": lambda x: special.polygamma(np.arange(4), x),
    "out": lambda x: special.gammaln(x, out=x * 2),
}


@pytest.mark.parametrize("run", [interpreted, compiled])
@pytest.mark.parametrize("case", CALLS)
def test_any_special_ufunc_is_a_library_call(run, case):
    x = np.array([0.5, 1, 2.5, 7])
    assert_same(run(CALLS[case], x), CALLS[case](x))


@pytest.mark.parametrize(
    "op", [Special("seterr"), Special("__class__"), Special("jv"), Special("erf", 1), Special("erf", -1)], ids=repr
)
def test_a_payload_can_only_name_a_result_of_a_special_ufunc(op):
    with pytest.raises(tb.TensorBackendError):
        tb.trace(op, tb.Spec("float64", (3,)))
