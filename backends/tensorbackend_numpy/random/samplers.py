"""The code that draws one number. A sampler is named for the method that it must agree with, and takes its parameters.

Most call NumPy's C function. The cheapest are written in line, and so are those of `RandomState`, which exports none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorbackend_numpy.native.ir import Value
from tensorbackend_numpy.random import exported, legacy, ziggurat
from tensorbackend_numpy.random.generators import Stream
from tensorbackend_numpy.random.reals import Real
from tensorbackend_numpy.random.uniform import by_mask, by_product, fraction

Write = Callable[..., Value]
"""Takes the address of a `Stream`, and the parameters, of which the doubles are `Real`."""


class Sampler(NamedTuple):
    ways: tuple[Write, ...]
    """The quickest first. Where NumPy was built to fuse a product with a sum, only its own function has its bits."""
    examples: tuple[tuple[float, ...], ...] = ((),)
    """Parameters that lead through each of its algorithms."""
    nanoseconds: int = 30


def write(way: Write, stream: Value, parameters: Sequence[Value]) -> Value:
    result = way(stream, *[Real(x) if x.scalar == "double" else x for x in parameters])
    return Value(result.code, result.scalar, 0, result.text)


def _numpys(name: str, returns: str = "double") -> Write:
    return lambda stream, *given: exported.call(name, stream.pointer(Stream.BITS.value), *given, returns=returns)


def _moved(standard: Write) -> Write:
    return lambda stream, location, scale: location + scale * standard(stream)


def _scaled(standard: Write) -> Write:
    return lambda stream, *parameters: parameters[-1] * standard(stream, *parameters[:-1])


def _binomial(stream: Value, n: Value, p: Real) -> Value:
    return _numpys("binomial", "i64")(stream, p, n, stream.word(Stream.BINOMIAL.value))


def _written(way: Write, *examples: tuple[float, ...]) -> Sampler:
    return Sampler((way,), examples or ((),))


def _exported(name: str, *examples: tuple[float, ...], returns: str = "double") -> Sampler:
    return _written(_numpys(name, returns), *examples)


_PLACES, _SCALES, _SHAPES = ((0.3, 1.7),), ((1.7,),), ((0.0,), (0.3,), (1.0,), (4.1,))
_PAIRS = (0.3, 0.7), (2.5, 1.7)
_RANGES = (0, 1), (-3, 7), (5, 3 * 2**30), (0, 2**32), (-9, 2**41)
_TRIALS = (0, 0.3), (9, 0.0), (9, 1.0), (20, 0.3), (20, 0.9), (900, 0.4), (900, 0.7)

_OF_BOTH = {
    "uniform": Sampler(
        (
            lambda s, low, high: low + (high - low) * fraction(s),
            lambda s, low, high: _numpys("uniform")(s, low, high - low),
        ),
        _PLACES,
        3,
    ),
    "permutation": Sampler((by_mask,), nanoseconds=8),
    "choice": Sampler((fraction,), nanoseconds=3),
    "poisson": _exported("poisson", (0.0,), (2.5,), (47.0,), returns="i64"),
    "triangular": _exported("triangular", (0.3, 0.9, 2.2)),
    **{name: _exported(name, *_PLACES) for name in ("laplace", "gumbel", "logistic")},
}
_OF_GENERATOR = {
    "distinct": Sampler((lambda s, most: by_product(s, most + 1),), nanoseconds=4),
    "random": Sampler((fraction,), nanoseconds=3),
    "integers": Sampler((lambda s, low, high: low + by_product(s, high - low),), _RANGES, 4),
    "standard_normal": Sampler((ziggurat.NORMAL, _numpys("standard_normal")), nanoseconds=4),
    "normal": Sampler((_moved(ziggurat.NORMAL), _numpys("normal")), _PLACES, 4),
    "exponential": Sampler((_scaled(ziggurat.EXPONENTIAL), _numpys("exponential")), _SCALES, 4),
    "standard_exponential": Sampler((ziggurat.EXPONENTIAL, _numpys("standard_exponential")), nanoseconds=4),
    "binomial": Sampler((_binomial,), _TRIALS),
    "random.float32": _exported("standard_uniform_f", returns="float"),
    "standard_normal.float32": _exported("standard_normal_f", returns="float"),
    "standard_exponential.float32": _exported("standard_exponential_f", returns="float"),
    "standard_cauchy": _exported("standard_cauchy"),
    **{name: _exported(name, *_SHAPES) for name in ("standard_gamma", "weibull")},
    **{name: _exported(name, *_SHAPES[1:]) for name in ("chisquare", "standard_t", "pareto", "power", "rayleigh")},
    **{
        name: _exported(name, *_PAIRS)
        for name in ("lognormal", "vonmises", "gamma", "beta", "f", "wald", "noncentral_chisquare")
    },
    "noncentral_f": _exported("noncentral_f", (0.7, 2.0, 1.5), (3.0, 2.0, 1.5)),
    "negative_binomial": _exported("negative_binomial", (3.5, 0.4), returns="i64"),
    "geometric": _exported("geometric", (0.1,), (0.6,), returns="i64"),
    "logseries": _exported("logseries", (0.6,), returns="i64"),
    "zipf": _exported("zipf", (1.7,), returns="i64"),
    "hypergeometric": _exported("hypergeometric", (5, 9, 4), (70, 90, 40), returns="i64"),
}
_OF_RANDOM_STATE = {
    "random_sample": Sampler((fraction,), nanoseconds=5),
    "randint": Sampler((lambda s, low, high: low + by_mask(s, high - low - 1),), _RANGES, 8),
    "standard_normal": _written(legacy.standard_normal),
    "normal": _written(_moved(legacy.standard_normal), *_PLACES),
    "lognormal": _written(lambda s, mean, sigma: (mean + sigma * legacy.standard_normal(s)).math("exp"), *_PLACES),
    "standard_cauchy": _written(lambda s: legacy.standard_normal(s) / legacy.standard_normal(s)),
    "standard_exponential": _written(legacy.standard_exponential),
    "exponential": _written(_scaled(legacy.standard_exponential), *_SCALES),
    "rayleigh": _written(lambda s, scale: scale * (-2 * (-fraction(s)).math("log1p")).sqrt(), *_SCALES),
    "pareto": _written(lambda s, a: (legacy.standard_exponential(s) / a).math("exp") - 1, *_SCALES),
    "power": _written(lambda s, a: (1 - (-legacy.standard_exponential(s)).math("exp")) ** (1 / a), *_SCALES),
    "weibull": _written(legacy.weibull, *_SHAPES),
    "standard_gamma": _written(legacy.standard_gamma, *_SHAPES),
    "gamma": _written(_scaled(legacy.standard_gamma), *_PAIRS),
    "chisquare": _written(legacy.chisquare, *_SHAPES[1:]),
    "standard_t": _written(legacy.standard_t, *_SHAPES[1:]),
    "f": _written(lambda s, a, b: legacy.chisquare(s, a) * b / (legacy.chisquare(s, b) * a), *_PAIRS),
    "beta": _written(legacy.beta, *_PAIRS, (1e-3, 1e-4)),
    "geometric": _written(legacy.geometric, (0.1,), (0.6,)),
    "binomial": _written(legacy.binomial, *_TRIALS),
    "negative_binomial": _written(
        lambda s, n, p: _numpys("poisson", "i64")(s, (1 - p) / p * legacy.standard_gamma(s, n)), (3.5, 0.4)
    ),
}
SAMPLERS = {
    f"{owner}.{method}": sampler
    for owner, own in (("Generator", _OF_GENERATOR), ("RandomState", _OF_RANDOM_STATE))
    for method, sampler in (_OF_BOTH | own).items()
}
