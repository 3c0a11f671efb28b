"""The functions of `scipy.special` on the device.

A program that was written for CuPy gets CuPy's function as it is. Any other means SciPy's. For real operands that is
CuPy's too, in double precision, with a kernel after it that corrects the values at which the two differ. What is left
is rounding, the sign of a zero, and a NaN for some infinite orders and shapes to which SciPy gives a limit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np

from tensorbackend.kernels.scalars import Scalar
from tensorbackend.ops.elementwise.scalar_math import copysign, is_finite, is_infinite, is_nan
from tensorbackend.ops.elementwise.special import Special
from tensorbackend_cupy.library import Library
from tensorbackend_cupy.single_ops import SingleOps
from tensorbackend_cupy.ufuncs import Ufuncs

_AGREEING = (
    "_zeta bdtr bdtrc bdtri betainc binom boxcox boxcox1p chdtri cosm1 cotdg ellipeinc ellipj ellipk ellipkinc"
    " ellipkm1 entr erfcinv erfcx erfinv exp10 expn gamma gammainccinv gammaincinv huber inv_boxcox inv_boxcox1p k0 k1"
    " kl_div log_ndtr loggamma nbdtr nbdtrc nbdtri ndtri pdtri psi radian rel_entr rgamma shichi sici tandg"
    " wright_bessel zetac"
)
AGREEING = _AGREEING.split()
"""Those whose source gives SciPy's values at poles, infinities and NaNs, and outside the domain."""

# Beyond this a Bessel function or its scale overflows, and so few terms of the asymptotic series are exact.
_FAR, _TERMS = 700, 7


class SpecialFunctions:
    """Its public methods are among the `DeviceFunctions`."""

    def __init__(self, library: Library, single_ops: SingleOps, ufuncs: Ufuncs) -> None:
        self._library, self._single_ops = library, single_ops
        self._cast = partial(ufuncs.astype, copy=False)

    def as_in_cupy(self, *arrays: Any, name: str, output: int) -> Any:
        op, dtypes = Special(name, output), [x.dtype for x in arrays]
        if op.fuses(*dtypes) or not self._takes(name, dtypes):
            return self.as_in_scipy(*arrays, name=name, output=output)
        return self._cast(self._call(name, output, arrays), op.result_dtype(*dtypes))

    def as_in_scipy(self, *arrays: Any, name: str, output: int) -> Any:
        op, dtypes = Special(name, output), [x.dtype for x in arrays]
        if op.fuses(*dtypes):
            return self._single_ops.elementwise(op, *arrays)
        if (name not in AGREEING and name not in CORRECTIONS) or any(dtype.kind == "c" for dtype in dtypes):
            return NotImplemented
        first, *others = (self._cast(x, np.float64) for x in arrays)
        tamed = self._single_ops.formula(_TAMING[name], first) if name in _TAMING else first
        result = self._call(name, output, [tamed, *others])
        if name in CORRECTIONS:
            result = self._single_ops.formula(CORRECTIONS[name], result, first, *others)
        return self._cast(result, op.result_dtype(*dtypes))

    def _function(self, name: str) -> Any:
        return getattr(self._library.module("cupyx.scipy.special:"), name.lstrip("_"), None)

    def _takes(self, name: str, dtypes: list[np.dtype[Any]]) -> bool:
        loops = [loop.partition("->")[0] for loop in getattr(self._function(name), "types", ())]
        return any(len(loop) == len(dtypes) and all(map(np.can_cast, dtypes, loop)) for loop in loops)

    def _call(self, name: str, output: int, arrays: Any) -> Any:
        results = self._function(name)(*arrays)
        return results[output] if isinstance(results, tuple) else results


def _finite_or_one(x: Scalar) -> Scalar:
    return is_finite(x).select(x, 1)


def _within_a_turn(degrees: Scalar) -> Scalar:
    return degrees.call("rem", 360)


def _order(n: Scalar) -> Scalar:
    return abs(_finite_or_one(n))


_TAMING = {
    "exp1": _finite_or_one,  # For a NaN it would count to the largest integer.
    "yn": _order,  # CUDA's takes no negative one.
    "sindg": _within_a_turn,
    "cosdg": _within_a_turn,
}
"""What the first operand passes through on its way to CuPy's function."""


def _spreading_nan(result: Scalar, *operands: Scalar) -> Scalar:
    return reduce(or_, map(is_nan, operands)).select(math.nan, result)


def _only_finite(result: Scalar, *operands: Scalar) -> Scalar:
    return reduce(or_, (~is_finite(x) for x in operands)).select(math.nan, result)


def _is_pole(x: Scalar) -> Scalar:
    """Of the gamma function."""
    return (x <= 0) & is_finite(x) & x.eq(x.call("floor"))


def _gamma_sign(x: Scalar) -> Scalar:
    return ((x < 0) & x.call("floor").call("rem", 2).ne(0)).select(-1, x.constant(1))


def _beta_vanishes(a: Scalar, b: Scalar) -> Scalar:
    return (a + b < 0) & _is_pole(a + b) & ~_is_pole(a) & ~_is_pole(b)


def _series(order: int, x: Scalar) -> Scalar:
    """The sum in the asymptotic series of the Bessel function K. With `-x`, it is that of I."""
    total = x.constant(1)
    for k in range(_TERMS, 0, -1):
        total = 1 + total * ((4 * order**2 - (2 * k - 1) ** 2) / (8 * k)) / x
    return total


def _scaled_i(order: int, result: Scalar, x: Scalar) -> Scalar:
    far = _series(order, -abs(x)) / (abs(x).call("sqrt") * math.sqrt(math.tau))
    return (abs(x) > _FAR).select(copysign(far, x) if order else far, result)


def _scaled_k(order: int, result: Scalar, x: Scalar) -> Scalar:
    return (x > _FAR).select(_series(order, x) * math.sqrt(math.pi / 2) / x.call("sqrt"), result)


def _in_degrees(zero: int, result: Scalar, x: Scalar) -> Scalar:
    """SciPy's sine and cosine have exact zeros, and give up on long angles."""
    return (abs(x) > 1e14).select(0, abs(x).call("rem", 180).eq(zero).select(0, result))


def _of_signed_order(result: Scalar, n: Scalar, x: Scalar) -> Scalar:
    return _only_finite(n.call("trunc").call("rem", 2).eq(-1).select(-result, result), n, x)


def _pseudo_huber(result: Scalar, delta: Scalar, r: Scalar) -> Scalar:
    """CuPy's takes 1 from a root that may be near it."""
    squared = (r / delta) * (r / delta)
    return ((delta > 0) & (squared < 1) & r.ne(0)).select(
        delta * delta * (squared / (1 + (1 + squared).call("sqrt"))), result
    )


def _f_distribution(at_infinity: int, result: Scalar, m: Scalar, n: Scalar, x: Scalar) -> Scalar:
    return ((m > 0) & (n > 0) & x.eq(math.inf)).select(at_infinity, _only_finite(result, m, n))


CORRECTIONS: dict[str, Callable[..., Scalar]] = {
    **dict.fromkeys(("chdtr", "chdtrc", "gammainc", "gammaincc"), _spreading_nan),
    **dict.fromkeys(("pdtr", "pdtrc"), lambda r, k, m: m.eq(0).select(r, _spreading_nan(r, k, m))),
    **dict.fromkeys(("i0", "i1", "j0", "j1", "y0", "y1"), _only_finite),
    **dict.fromkeys(("gdtr", "gdtrc"), lambda r, a, b, x: _spreading_nan(r, b, a * x)),
    **dict.fromkeys(("expi", "exprel"), lambda r, x: (x < math.inf).select(r, x)),
    **{f"i{order}e": partial(_scaled_i, order) for order in (0, 1)},
    **{f"k{order}e": partial(_scaled_k, order) for order in (0, 1)},
    "beta": lambda r, a, b: _beta_vanishes(a, b).select(_gamma_sign(a) * _gamma_sign(b) * 0, r),
    "betaln": lambda r, a, b: _beta_vanishes(a, b).select(-math.inf, r),
    "betaincinv": lambda r, a, b, y: (y.eq(0) | y.eq(1)).select(r, _only_finite(r, a, b)),
    "cosdg": partial(_in_degrees, 90),
    "sindg": partial(_in_degrees, 0),
    "exp1": lambda r, x: x.eq(math.inf).select(0, _only_finite(r, x)),
    "fdtr": partial(_f_distribution, 1),
    "fdtrc": partial(_f_distribution, 0),
    "fdtri": lambda r, m, n, p: _only_finite(((m > 0) & (n > 0) & p.eq(0)).select(0, r), m, n),
    "gammaln": lambda r, x: is_infinite(1 / x).select(math.inf, r),
    "gammasgn": lambda r, x: x.eq(0).select(copysign(1, x), x.eq(-math.inf).select(math.nan, r)),
    "pseudo_huber": _pseudo_huber,
    "yn": _of_signed_order,
    "poch": lambda r, x, m: (m.eq(-math.inf) & ~_is_pole(x)).select(math.nan, r),
}
"""Each takes CuPy's result and the operands, and gives SciPy's."""
