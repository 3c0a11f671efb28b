"""Fit the polynomials of the CPU backend's vector math, and write its `coefficients.py`.

Run `python tools/fit_polynomials.py`. A fit is weighted least squares at Chebyshev nodes, which is close to minimax.
Coefficients are rounded one at a time, lowest first, so that the later ones make up for the rounding.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mpmath import mp, mpf

mp.dps = 80
NODES = 64
PRECISION = {"float32": 24, "float64": 53}
TARGET = Path(__file__).parent.parent / "backends/tensorbackend_numpy/vector_math/coefficients.py"

Real = Callable[[mpf], mpf]


class Fit(NamedTuple):
    """Asks for P with `exact(x) = head(x) + factor(x) * P(x ** power)` on `interval`, to a small relative error."""

    formula: str
    terms: dict[str, int]
    interval: tuple[float, float]
    exact: Real
    head: Real
    factor: Real
    power: int = 1
    scale: Real | None = None
    """What an error is measured against, if not `exact`."""
    precision: int | None = None
    """Of the coefficients, if not that of the dtype."""


def both(single: int, double: int) -> dict[str, int]:
    return {"float32": single, "float64": double}


def odd(name: str, exact: Real, limit: float, terms: dict[str, int]) -> Fit:
    return Fit(f"{name}(x) = x + x^3 P(x^2)", terms, (0, limit), exact, lambda x: x, lambda x: x**3, 2)


def log_ratio(x: mpf) -> mpf:
    return 2 * mp.atanh(x)


def log_erfc(x: mpf) -> mpf:
    return mp.log(mp.erfc(1 + x)) + (1 + x) ** 2


def erfc_fit(dtype: str, terms: int, limit: float) -> Fit:
    formula = "log(erfc(1 + x)) = P(x) - (1 + x)^2"
    return Fit(formula, {dtype: terms}, (0, limit), log_erfc, lambda x: 0, lambda x: 1, 1, lambda x: 1 / mp.erfc(1 + x))


# Each a little over the ideal range, because the multiple that a reduction removes is chosen in rounded arithmetic.
HALF_LN2, QUARTER_PI, LOG_RATIO = 0.3467, 0.7925, 0.1716
AROUND_0, HALVES = (-HALF_LN2, HALF_LN2), (-0.5, 0.5)

EXP = Fit("exp(x) = 1 + x + x^2 P(x)", both(5, 10), AROUND_0, mp.exp, lambda x: 1 + x, lambda x: x**2)
EXP2 = Fit("2^x = 1 + x P(x)", both(6, 11), HALVES, lambda x: 2**x, lambda x: 1, lambda x: x)
LOG = Fit(
    "log((1 + x) / (1 - x)) = 2x + x^3 P(x^2)",
    both(3, 7),
    (0, LOG_RATIO),
    log_ratio,
    lambda x: 2 * x,
    lambda x: x**3,
    2,
)
COS = Fit(
    "cos(x) = 1 - x^2/2 + x^4 P(x^2)", both(3, 6), (0, QUARTER_PI), mp.cos, lambda x: 1 - x**2 / 2, lambda x: x**4, 2
)
FITS = [
    ("exp", EXP),
    ("exp2", EXP2),
    ("expm1", EXP._replace(terms=both(6, 11), scale=mp.expm1)),
    ("sinh", odd("sinh", mp.sinh, HALF_LN2, both(3, 5))),
    ("cosh", Fit("cosh(x) = 1 + x^2 P(x^2)", both(3, 5), (0, HALF_LN2), mp.cosh, lambda x: 1, lambda x: x**2, 2)),
    ("tanh", odd("tanh", mp.tanh, HALF_LN2 / 2, both(3, 6))),
    ("erf", Fit("erf(x) = x + x P(x^2)", both(7, 13), (0, 1), mp.erf, lambda x: x, lambda x: x, 2)),
    ("erfc", erfc_fit("float32", 7, 3)),
    ("erfc", erfc_fit("float64", 17, 5)),
    ("log", LOG),
    ("sin", odd("sin", mp.sin, QUARTER_PI, both(3, 6))),
    ("cos", COS),
    ("tan_sin", odd("sin", mp.sin, QUARTER_PI, both(4, 7))),
    ("atan", odd("atan", mp.atan, 0.5, both(6, 12))),
    ("asin", odd("asin", mp.asin, 0.5, both(6, 13))),
    ("pow_log", LOG._replace(terms={"float32": 4}, precision=53)),
    (
        "pow_log",
        Fit(
            "log((2 + x) / (2 - x)) = x + x^3/12 + x^5 P(x^2)",
            {"float64": 7},
            (0, 2 * LOG_RATIO),
            lambda x: log_ratio(x / 2),
            lambda x: x + x**3 / 12,
            lambda x: x**5,
            2,
        ),
    ),
    ("pow_exp", EXP2._replace(terms={"float32": 7}, precision=53)),
    (
        "pow_exp",
        Fit(
            "exp(x) = 1 + x + x^2/2 + x^3 P(x)",
            {"float64": 10},
            AROUND_0,
            mp.exp,
            lambda x: 1 + x + x**2 / 2,
            lambda x: x**3,
        ),
    ),
]


def solve(fit: Fit, terms: int, precision: int) -> tuple[list[float], mpf]:
    """The coefficients, lowest first, and the largest relative error at a node."""
    low, high = fit.interval
    nodes = [low + (high - low) * (1 + mp.cospi(mpf(2 * i + 1) / (2 * NODES))) / 2 for i in range(NODES)]
    if fit.power == 2:
        nodes = [mp.sqrt(x * high) for x in nodes]
    weights = [1 / (fit.scale or fit.exact)(x) for x in nodes]
    basis = mp.matrix(
        [[w * fit.factor(x) * x ** (fit.power * j) for j in range(terms)] for x, w in zip(nodes, weights, strict=True)]
    )
    residual = mp.matrix([w * (fit.exact(x) - fit.head(x)) for x, w in zip(nodes, weights, strict=True)])
    gram = basis.T * basis
    coefficients = []
    for j in range(terms):
        best = mp.lu_solve(gram[j:, j:], basis[:, j:].T * residual)[0]
        with mp.workprec(precision):
            coefficients.append(float(+best))
        residual -= basis[:, j] * coefficients[-1]
    return coefficients, mp.norm(residual, mp.inf)


def two_over_pi() -> list[str]:
    with mp.workprec(1300):
        digits = f"{int(mp.ldexp(2 / mp.pi, 1200)):x}"
    rows = [f'    "{digits[i : i + 100]}"' for i in range(0, len(digits), 100)]
    return ["_TWO_OVER_PI_DIGITS = (", *rows, ")", "TWO_OVER_PI = Fraction(int(_TWO_OVER_PI_DIGITS, 16), 2**1200)"]


def main() -> None:
    lines = [
        '"""Constants, and polynomials with their lowest coefficient first. Written by tools/fit_polynomials.py."""',
        "",
        "from fractions import Fraction",
        "",
        *(
            f'{name} = Fraction("{mp.nstr(x, 70)}")'
            for name, x in {"PI": mp.pi, "LN2": mp.ln2, "LN10": mp.ln10}.items()
        ),
        *two_over_pi(),
        "",
        "POLYNOMIALS: dict[tuple[str, str], tuple[float, ...]] = {",
    ]
    for name, fit in FITS:
        for dtype, terms in fit.terms.items():
            coefficients, error = solve(fit, terms, fit.precision or PRECISION[dtype])
            lines.append(f"    # {fit.formula} on {list(fit.interval)}, within 2^{float(mp.log(error, 2)):.1f}")
            lines.append(f'    ("{name}", "{dtype}"): (')
            lines += [f"        {', '.join(map(repr, coefficients[i : i + 4]))}," for i in range(0, terms, 4)]
            lines.append("    ),")
    TARGET.write_text("\n".join([*lines, "}  # fmt: skip", ""]))


if __name__ == "__main__":
    main()
