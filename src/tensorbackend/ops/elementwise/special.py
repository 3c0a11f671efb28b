"""The ufuncs of `scipy.special`, as one op. SciPy is imported only when one of them is used."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.errors import ArgumentError, DTypeError, UnsupportedError
from tensorbackend.kernels.scalars import Element, Scalar
from tensorbackend.ops.base import require_shape
from tensorbackend.ops.elementwise.base import Elementwise
from tensorbackend.ops.elementwise.chain import ChainMultiply, chain
from tensorbackend.ops.elementwise.scalar_math import is_nan
from tensorbackend.program.dtypes import DType, as_dtype, real_of
from tensorbackend.program.guards import Guards
from tensorbackend.program.spec import Spec


@dataclass(frozen=True)
class Special(Elementwise):
    """Result number `output` of the SciPy ufunc called `name`, on the dtypes of one of its loops.

    The name may come from a file, so it can only ever pick one of those ufuncs. `_RULES` has the derivatives and
    kernels of the common ones.
    """

    family = "tensorbackend.special.v1"
    name: str
    output: int = 0

    def infer(self, guards: Guards, *specs: Spec) -> Spec:
        if self.output not in range(_named(self.name).nout):
            raise ArgumentError(f"{self.name} has no result number {self.output!r}")
        dtypes = tuple(spec.dtype for spec in specs)
        if dtypes not in _loops(self.name):
            raise DTypeError(f"{self.name} cannot take operands of {', '.join(map(str, dtypes))}")
        for spec in specs[1:]:
            require_shape(guards, spec.shape, specs[0].shape)
        return Spec(self.result_dtype(*dtypes), specs[0].shape)

    def result_dtype(self, *dtypes: DType) -> DType:
        return as_dtype(_loops(self.name)[dtypes][self.output])

    def evaluate(self, xp: Any, *arrays: Any) -> Any:
        return xp.call(special_function, *arrays, name=self.name, output=self.output)

    def fuses(self, *dtypes: DType) -> bool:
        return self.name in _RULES and _RULES[self.name].on_real is not None and dtypes[0].kind == "f"

    def element(self, dtypes: tuple[DType, ...], *operands: Element) -> Element:
        on_real = _RULES[self.name].on_real
        assert on_real is not None
        return on_real(*operands)

    def cost(self, *dtypes: DType) -> int:
        return 40

    def vjp(self, xp: Any, cotangent: Any, result: Any, *operands: Any) -> tuple[Any, ...]:
        if self.name not in _RULES:
            raise UnsupportedError(_no_derivative(self.name, "any operand"))
        cotangents: list[Any] = []
        for position, (x, partial) in enumerate(zip(operands, _RULES[self.name].partials, strict=True)):
            if x.dtype.kind not in "fc":
                cotangents.append(None)
            elif partial is None:
                cotangents.append(MissingDerivative(self.name, position)(xp.astype(xp.real(cotangent), x.dtype)))
            else:
                cotangents.append(chain(xp, cotangent, partial(_Functions(xp), result, *operands)))
        return tuple(cotangents)


class NativeSpecial(Special):
    """The backend's own function of that name, as in `cupyx.scipy.special`, even at values where it is not SciPy's."""

    family = "tensorbackend.native_special.v1"

    def evaluate(self, xp: Any, *arrays: Any) -> Any:
        return xp.call(native_special_function, *arrays, name=self.name, output=self.output)


@dataclass(frozen=True)
class MissingDerivative(Elementwise):
    """Stands for a cotangent that has no formula, such as that of a Bessel function's order.

    Such an operand is nearly always a constant, and this is then pruned. Otherwise it raises, where None would
    have passed for zero.
    """

    family = "tensorbackend.missing_derivative.v1"
    kinds = "fc"
    name: str
    position: int

    def evaluate(self, xp: Any, cotangent: Any) -> Any:
        raise UnsupportedError(_no_derivative(self.name, f"operand {self.position}"), phase="run")

    def vjp(self, xp: Any, cotangent: Any, result: Any, x: Any) -> tuple[Any, ...]:
        return (self(cotangent),)


class _Functions:
    """The namespace with SciPy's ufuncs added, for the derivatives below. A number may stand for an order."""

    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def __getattr__(self, name: str) -> Any:
        return getattr(self._xp, name)

    def special(self, name: str, *operands: Any) -> Any:
        last = operands[-1]
        filled = [self.full_like(last, x, dtype=real_of(last.dtype)) if isinstance(x, int) else x for x in operands]
        return Special(name)(*filled)


class _Rules(NamedTuple):
    partials: tuple[Callable[..., Any] | None, ...]
    """For each operand, its derivative as a function of the namespace, the result and all the operands."""
    on_real: Callable[..., Scalar] | None = None


def _logit(x: Scalar) -> Scalar:
    # Near one half the quotient is near 1, and its logarithm would have few digits.
    return (x < 0.3).select((x / (1 - x)).call("log"), ((x + x - 1) / (1 - x)).call("log1p"))


def _log_expit(x: Scalar) -> Scalar:
    excess = (-abs(x)).call("exp").call("log1p")
    return (x < 0).select(x - excess, -excess)


def _ndtr(x: Scalar) -> Scalar:
    # The tail magnifies the rounding of the argument, so SciPy too does float32 in float64.
    return ((x.cast("float64") * -math.sqrt(0.5)).call("erfc") * 0.5).cast(x.dtype)


def _times_log(logarithm: str) -> Callable[[Scalar, Scalar], Scalar]:
    return lambda x, y: (x.eq(0) & ~is_nan(y)).select(0, x * y.call(logarithm))


def _bessel(name: str, below: float, above: float) -> _Rules:
    """The derivative is a mix of the neighbouring orders."""
    return _Rules((None, lambda xp, r, v, x: below * xp.special(name, v - 1, x) + above * xp.special(name, v + 1, x)))


def _gamma_density(xp: _Functions, a: Any, x: Any) -> Any:
    return xp.exp(xp.special("xlogy", a - 1, x) - x - xp.special("gammaln", a))


def _beta_density(xp: _Functions, a: Any, b: Any, x: Any) -> Any:
    return xp.exp(xp.special("xlogy", a - 1, x) + xp.special("xlog1py", b - 1, -x) - xp.special("betaln", a, b))


def _student_density(xp: _Functions, df: Any, t: Any) -> Any:
    scale = xp.special("gammaln", (df + 1) / 2) - xp.special("gammaln", df / 2) - xp.log(df * math.pi) / 2
    return xp.where(xp.isinf(df), xp.exp(-t * t / 2) / _ROOT_TAU, xp.exp(scale - (df + 1) / 2 * xp.log1p(t * t / df)))


def _chi_square_density(xp: _Functions, df: Any, x: Any) -> Any:
    return _gamma_density(xp, df / 2, x / 2) / 2


def _fisher_density(xp: _Functions, m: Any, n: Any, x: Any) -> Any:
    return _beta_density(xp, m / 2, n / 2, m * x / (m * x + n)) * m * n / (m * x + n) ** 2


def _binomial_slope(xp: _Functions, k: Any, n: Any, p: Any) -> Any:
    """Of the chance of at most `k` successes."""
    k, is_inside = xp.floor(k), (k >= 0) & (k < n)
    return xp.where(is_inside, -_beta_density(xp, xp.where(is_inside, k + 1, 1), xp.where(is_inside, n - k, 1), p), 0)


def _waiting_slope(xp: _Functions, k: Any, n: Any, p: Any) -> Any:
    """Of the chance of at most `k` failures before the `n`th success."""
    return xp.where(k >= 0, _beta_density(xp, n, xp.where(k >= 0, xp.floor(k), 0) + 1, p), 0)


def _by_last(count: int, slope: Callable[..., Any], sign: int = 1) -> _Rules:
    """For a distribution function of `count` operands, whose derivative is known for the last alone."""
    return _Rules((*[None] * (count - 1), lambda xp, r, *operands: sign * slope(xp, *operands)))


def _quantile(count: int, density: Callable[..., Any], sign: int = 1) -> _Rules:
    return _Rules((*[None] * (count - 1), lambda xp, r, *operands: sign / density(xp, *operands[:-1], r)))


def _mass(slope: Callable[..., Any]) -> _Rules:
    return _by_last(3, lambda xp, k, n, p: slope(xp, k, n, p) - slope(xp, k - 1, n, p))


def _poisson_slope(xp: _Functions, k: Any, mean: Any) -> Any:
    return -_gamma_density(xp, xp.floor(k) + 1, mean)


def _trigamma(xp: _Functions, result: Any, x: Any) -> Any:
    if x.dtype.kind == "c":
        raise UnsupportedError(_no_derivative("psi", "a complex operand"))
    return xp.special("_zeta", 2, x)


def _psi_gap(xp: _Functions, a: Any, b: Any) -> Any:
    return xp.special("psi", a) - xp.special("psi", a + b)


_ERF_SLOPE = 2 / math.sqrt(math.pi)
_ROOT_TAU = math.sqrt(math.tau)

_RULES: dict[str, _Rules] = {
    "erf": _Rules((lambda xp, r, x: _ERF_SLOPE * xp.exp(-x * x),), lambda x: x.call("erf")),
    "erfc": _Rules((lambda xp, r, x: -_ERF_SLOPE * xp.exp(-x * x),), lambda x: x.call("erfc")),
    "erfcx": _Rules((lambda xp, r, x: 2 * x * r - _ERF_SLOPE,)),
    "erfi": _Rules((lambda xp, r, x: _ERF_SLOPE * xp.exp(x * x),)),
    "erfinv": _Rules((lambda xp, r, x: xp.exp(r * r) / _ERF_SLOPE,)),
    "erfcinv": _Rules((lambda xp, r, x: -xp.exp(r * r) / _ERF_SLOPE,)),
    "dawsn": _Rules((lambda xp, r, x: 1 - 2 * x * r,)),
    "wofz": _Rules((lambda xp, r, z: 1j * _ERF_SLOPE - 2 * z * r,)),
    "ndtr": _Rules((lambda xp, r, x: xp.exp(-0.5 * x * x) / _ROOT_TAU,), _ndtr),
    "ndtri": _Rules((lambda xp, r, x: xp.exp(0.5 * r * r) * _ROOT_TAU,)),
    "log_ndtr": _Rules((lambda xp, r, x: (2 / _ROOT_TAU) / xp.special("erfcx", -math.sqrt(0.5) * x),)),
    "expit": _Rules((lambda xp, r, x: r * (1 - r),), lambda x: 1 / (1 + (-x).call("exp"))),
    "log_expit": _Rules((lambda xp, r, x: xp.special("expit", -x),), _log_expit),
    "logit": _Rules((lambda xp, r, x: 1 / (x * (1 - x)),), _logit),
    "xlogy": _Rules((lambda xp, r, x, y: xp.log(y), lambda xp, r, x, y: ChainMultiply()(x, 1 / y)), _times_log("log")),
    "xlog1py": _Rules(
        (lambda xp, r, x, y: xp.log1p(y), lambda xp, r, x, y: ChainMultiply()(x, 1 / (1 + y))), _times_log("log1p")
    ),
    "entr": _Rules((lambda xp, r, x: -xp.log(x) - 1,)),
    "rel_entr": _Rules((lambda xp, r, x, y: xp.log(x / y) + 1, lambda xp, r, x, y: -ChainMultiply()(x, 1 / y))),
    "log1p": _Rules((lambda xp, r, x: 1 / (1 + x),), lambda x: x.call("log1p")),
    "expm1": _Rules((lambda xp, r, x: xp.exp(x),), lambda x: x.call("expm1")),
    "exp2": _Rules((lambda xp, r, x: r * math.log(2),), lambda x: x.call("exp2")),
    "exp10": _Rules((lambda xp, r, x: r * math.log(10),)),
    "cbrt": _Rules((lambda xp, r, x: (1 / r) * (1 / r) * (1 / 3),), lambda x: x.call("cbrt")),
    "exp1": _Rules((lambda xp, r, x: -xp.exp(-x) / x,)),
    "expi": _Rules((lambda xp, r, x: xp.exp(x) / x,)),
    "gamma": _Rules((lambda xp, r, x: r * xp.special("psi", x),)),
    "gammaln": _Rules((lambda xp, r, x: xp.special("psi", x),)),
    "loggamma": _Rules((lambda xp, r, x: xp.special("psi", x),)),
    "psi": _Rules((_trigamma,)),
    "_zeta": _Rules((None, lambda xp, r, s, q: -s * xp.special("_zeta", s + 1, q))),
    "gammainc": _Rules((None, lambda xp, r, a, x: _gamma_density(xp, a, x))),
    "gammaincc": _Rules((None, lambda xp, r, a, x: -_gamma_density(xp, a, x))),
    "beta": _Rules((lambda xp, r, a, b: r * _psi_gap(xp, a, b), lambda xp, r, a, b: r * _psi_gap(xp, b, a))),
    "betaln": _Rules((lambda xp, r, a, b: _psi_gap(xp, a, b), lambda xp, r, a, b: _psi_gap(xp, b, a))),
    "betainc": _Rules((None, None, lambda xp, r, a, b, x: _beta_density(xp, a, b, x))),
    "betaincc": _by_last(3, _beta_density, -1),
    "stdtr": _by_last(2, _student_density),
    "chdtr": _by_last(2, _chi_square_density),
    "chdtrc": _by_last(2, _chi_square_density, -1),
    "fdtr": _by_last(3, _fisher_density),
    "fdtrc": _by_last(3, _fisher_density, -1),
    "pdtr": _by_last(2, _poisson_slope),
    "pdtrc": _by_last(2, _poisson_slope, -1),
    "_binom_cdf": _by_last(3, _binomial_slope),
    "_binom_sf": _by_last(3, _binomial_slope, -1),
    "_binom_pmf": _mass(_binomial_slope),
    "_nbinom_cdf": _by_last(3, _waiting_slope),
    "_nbinom_sf": _by_last(3, _waiting_slope, -1),
    "_nbinom_pmf": _mass(_waiting_slope),
    "gammaincinv": _quantile(2, _gamma_density),
    "gammainccinv": _quantile(2, _gamma_density, -1),
    "chdtri": _quantile(2, _chi_square_density, -1),
    "betaincinv": _quantile(3, _beta_density),
    "stdtrit": _quantile(2, _student_density),
    "fdtri": _quantile(3, _fisher_density),
    "ndtri_exp": _Rules((lambda xp, r, x: xp.exp(x + r * r / 2) * _ROOT_TAU,)),
    "_beta_ppf": _Rules((lambda xp, r, q, a, b: 1 / _beta_density(xp, a, b, r), None, None)),
    "_cauchy_ppf": _Rules((lambda xp, r, q, at, scale: math.pi * (scale + (r - at) ** 2 / scale), None, None)),
    "_beta_pdf": _Rules(
        (
            lambda xp, r, x, a, b: r * (ChainMultiply()(a - 1, 1 / x) - ChainMultiply()(b - 1, 1 / (1 - x))),
            lambda xp, r, x, a, b: r * (xp.log(x) - _psi_gap(xp, a, b)),
            lambda xp, r, x, a, b: r * (xp.log1p(-x) - _psi_gap(xp, b, a)),
        )
    ),
    "poch": _Rules((lambda xp, r, z, m: -r * _psi_gap(xp, z, m), lambda xp, r, z, m: r * xp.special("psi", z + m))),
    "cosm1": _Rules((lambda xp, r, x: -xp.sin(x),)),
    "j0": _Rules((lambda xp, r, x: -xp.special("j1", x),)),
    "j1": _Rules((lambda xp, r, x: 0.5 * (xp.special("j0", x) - xp.special("jv", 2, x)),)),
    "y0": _Rules((lambda xp, r, x: -xp.special("y1", x),)),
    "y1": _Rules((lambda xp, r, x: xp.special("y0", x) - r / x,)),
    "i0": _Rules((lambda xp, r, x: xp.special("i1", x),)),
    "i1": _Rules((lambda xp, r, x: 0.5 * (xp.special("i0", x) + xp.special("iv", 2, x)),)),
    "k0": _Rules((lambda xp, r, x: -xp.special("k1", x),)),
    "k1": _Rules((lambda xp, r, x: -xp.special("k0", x) - r / x,)),
    "i0e": _Rules((lambda xp, r, x: xp.special("i1e", x) - xp.sign(x) * r,)),
    "k0e": _Rules((lambda xp, r, x: r - xp.special("k1e", x),)),
    "k1e": _Rules((lambda xp, r, x: r - xp.special("k0e", x) - r / x,)),
    # The quotient tends to one half.
    "i1e": _Rules((lambda xp, r, x: xp.special("i0e", x) - xp.sign(x) * r - xp.where(x == 0, 0.5, r / x),)),
    **{name: _bessel(name, 0.5, -0.5) for name in ("jv", "yv", "yn", "hankel1", "hankel2")},
    **{name: _bessel(name, -0.5, -0.5) for name in ("kv", "kn")},
    "iv": _bessel("iv", 0.5, 0.5),
}


@cache
def scipy_ufuncs() -> dict[str, np.ufunc]:
    """By their own names, which are not always the public ones: `digamma` is "psi"."""
    import scipy.special

    # Some public functions, such as `zeta`, wrap a ufunc that only this submodule holds.
    found = [*vars(scipy.special._ufuncs).values(), *vars(scipy.special).values()]
    return {ufunc.__name__: ufunc for ufunc in found if isinstance(ufunc, np.ufunc) and ufunc.signature is None}


def special_function(*arrays: np.ndarray, name: str, output: int) -> np.ndarray:
    results = _named(name)(*arrays)
    return results[output] if isinstance(results, tuple) else results


def native_special_function(*arrays: np.ndarray, name: str, output: int) -> np.ndarray:
    """NumPy's are SciPy's."""
    return special_function(*arrays, name=name, output=output)


def _named(name: str) -> np.ufunc:
    if name not in scipy_ufuncs():
        raise UnsupportedError(f"scipy.special has no ufunc {name!r}")
    return scipy_ufuncs()[name]


@cache
def _loops(name: str) -> dict[tuple[DType, ...], tuple[DType, ...]]:
    """The dtypes of the results by those of the operands. Of two loops for the same operands, the first counts."""
    signatures = [signature.split("->") for signature in reversed(_named(name).types)]
    return {tuple(map(np.dtype, takes)): tuple(map(np.dtype, gives)) for takes, gives in signatures}


def _no_derivative(name: str, operand: str) -> str:
    return f"scipy.special.{name} has no derivative with respect to {operand}. Give it one with custom_vjp."
