"""The code that draws one number. A sampler is named for the method that it must agree with, and takes its parameters.

Most call NumPy's C function. The cheapest are written in line, and so are those of `RandomState`, which exports none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorbackend_numpy.native.ir import WORD, Value, Variable
from tensorbackend_numpy.random import exported, ziggurat
from tensorbackend_numpy.random.generators import Bits, Stream, gauss_offset, next_of

Write = Callable[..., Value]
"""Takes the address of a `Stream`, and the parameters."""


class Sampler(NamedTuple):
    ways: tuple[Write, ...]
    """The quickest first. Where NumPy was built to fuse a product with a sum, only its own function has its bits."""
    examples: tuple[tuple[float, ...], ...] = ((),)
    """Parameters that lead through each of its algorithms."""
    nanoseconds: int = 30


def _bits(stream: Value) -> Value:
    return stream.pointer(Stream.BITS.value)


def _numpys(name: str, returns: str = "double") -> Write:
    return lambda stream, *parameters: exported.call(name, _bits(stream), *parameters, returns=returns)


def _math(name: str, *operands: Value) -> Value:
    """The C library's, which is the one that NumPy's generators call."""
    return operands[0].code.call(name, *operands, returns="double", attributes="nobuiltin")


def _is(x: Value, comparison: str, y: Value | float) -> Value:
    return x.binary(f"fcmp {comparison}", y if isinstance(y, Value) else x.code.real(y), "i1")


def _times(x: Value, y: Value | float) -> Value:
    return x.binary("fmul", y if isinstance(y, Value) else x.code.real(y))


def _plus(x: Value, y: Value | float) -> Value:
    return x.binary("fadd", y if isinstance(y, Value) else x.code.real(y))


def _complement(x: Value) -> Value:
    return x.code.real(1).binary("fsub", x)


def _random(stream: Value) -> Value:
    return next_of(_bits(stream), Bits.DOUBLE)


def _uniform(stream: Value, low: Value, high: Value) -> Value:
    return _plus(low, _times(high.binary("fsub", low), _random(stream)))


def _numpys_uniform(stream: Value, low: Value, high: Value) -> Value:
    return _numpys("uniform")(stream, low, high.binary("fsub", low))


def _standard_normal(stream: Value) -> Value:
    return ziggurat.standard_normal(_bits(stream))


def _moved(standard: Write) -> Write:
    return lambda stream, location, scale: _plus(location, _times(scale, standard(stream)))


def _scaled(standard: Write) -> Write:
    return lambda stream, *parameters: _times(parameters[-1], standard(stream, *parameters[:-1]))


def _below(stream: Value, most: Value, is_masked: bool) -> Value:
    """From 0 to `most`, which is unsigned."""
    code = stream.code
    mask = _mask(most) if is_masked else code.constant(0)
    return _numpys("bounded_uint64", "i64")(stream, 0, most, mask, code.constant(int(is_masked), "i32"))


def _mask(most: Value) -> Value:
    zeros = most.code.call("llvm.ctlz.i64", most | 1, most.code.constant(0, "i1"), returns="i64")
    return most.like(-1).binary("lshr", zeros)


def _is_narrow(most: Value) -> Value:
    """Whether it takes 32 bits, some of which may be rejected."""
    return (most - 1).binary("icmp ult", 2**32 - 2, "i1")


def _word(stream: Value) -> Value:
    return next_of(_bits(stream), Bits.UINT32).convert("zext", "i64")


def _integers(stream: Value, low: Value, high: Value) -> Value:
    """Lemire's method: the high half of a product, unless the low half shows it to be one of the surplus."""
    code, count = stream.code, high - low
    result, done = Variable(low), code.name()
    with code.when(~_is_narrow(count - 1), is_rare=True):
        result.set(_below(stream, count - 1, is_masked=False))
        code.jump(done)
    with code.forever():
        product = _word(stream) * count
        result.set(product.binary("lshr", 32))
        with code.when((rest := product & 2**32 - 1) < count, is_rare=True):
            is_surplus = rest < count.like(2**32) % count
            code.jump_if(is_surplus, again := code.name())
        code.jump(done)
        code.place(again)
    code.place(done)
    return low + result.get()


def _masked(stream: Value, most: Value) -> Value:
    """As many bits as `most` has, until they are no more than it."""
    code, mask = stream.code, _mask(most)
    result, done = Variable(most), code.name()
    with code.when(~_is_narrow(most), is_rare=True):
        result.set(_below(stream, most, is_masked=True))
        code.jump(done)
    with code.forever():
        result.set(_word(stream) & mask)
        code.jump_if(~(result.get() > most), done)
    code.place(done)
    return result.get()


def _binomial(stream: Value, n: Value, p: Value) -> Value:
    return _numpys("binomial", "i64")(stream, p, n, stream.word(Stream.BINOMIAL.value))


# The algorithms of `RandomState`, which NumPy has promised never to change.


def _gauss(stream: Value) -> Value:
    """Marsaglia's polar method gives two numbers, of which one is kept for the next draw."""
    if gauss_offset() is None:
        raise exported.Unavailable("the spare normal number of a RandomState")
    code, flag = stream.code, stream.pointer(Stream.GAUSS.value)
    spare, had_spare = flag + WORD, flag.load("i32").ne(0)
    result = Variable(spare.load("double"))
    flag.store((~had_spare).convert("zext", "i32"))
    spare.store(code.real(0))
    with code.when(~had_spare), code.forever() as done:
        x, y = [_plus(_times(_random(stream), 2), -1) for _ in range(2)]
        square = _plus(_times(x, x), _times(y, y))
        with code.when(_is(square, "olt", 1) & _is(square, "ogt", 0)):
            factor = code.intrinsic("sqrt", _times(_math("log", square), -2).binary("fdiv", square))
            spare.store(_times(factor, x))
            result.set(_times(factor, y))
            code.jump(done)
    return result.get()


def _inverted_exponential(stream: Value) -> Value:
    return _times(_math("log", _complement(_random(stream))), -1)


def _legacy_binomial(stream: Value, n: Value, p: Value) -> Value:
    """Counts the rarer outcome: by inversion if few are expected, and else by NumPy's function for BTPE."""
    if np.lib.NumpyVersion(np.__version__) >= "2.5.0.dev0":
        raise exported.Unavailable("the old BTPE, which differs too seldom for a check to show")
    code, is_flipped, trials = stream.code, _is(p, "ogt", 0.5), n.convert("sitofp", "double")
    p = is_flipped.select(_complement(p), p)
    q, mean, count, done = _complement(p), _times(trials, p), Variable(n), code.name()
    with code.when(_is(mean, "ogt", 30)):
        count.set(_numpys("binomial_btpe", "i64")(stream, n, p, stream.word(Stream.BINOMIAL.value)))
        code.jump(done)
    of_none = _math("exp", _times(trials, _math("log", q)))
    far = _plus(mean, _times(code.intrinsic("sqrt", _plus(_times(mean, q), 1)), 10))
    most = n.at_most(far.convert("fptosi", "i64"))
    with code.forever():
        count.set(n.like(0))
        left, chance = Variable(_random(stream)), Variable(of_none)
        with code.forever() as again:
            code.jump_if(~_is(left.get(), "ogt", chance.get()), done)
            count.set(k := count.get() + 1)
            code.jump_if(k > most, again)
            left.set(left.get().binary("fsub", chance.get()))
            above = _times(_times((n - k + 1).convert("sitofp", "double"), p), chance.get())
            chance.set(above.binary("fdiv", _times(k.convert("sitofp", "double"), q)))
    code.place(done)
    return is_flipped.select(n - count.get(), count.get())


def _exported(name: str, *examples: tuple[float, ...], returns: str = "double") -> Sampler:
    return Sampler((_numpys(name, returns),), examples or ((),))


_PLACES, _SCALES, _SHAPES = ((0.3, 1.7),), ((1.7,),), ((0.0,), (0.3,), (1.0,), (4.1,))
_RANGES = (0, 1), (-3, 7), (5, 3 * 2**30), (0, 2**32), (-9, 2**41)
_TRIALS = (0, 0.3), (9, 0.0), (9, 1.0), (20, 0.3), (20, 0.9), (900, 0.4), (900, 0.7)

_OF_BOTH = {
    "uniform": Sampler((_uniform, _numpys_uniform), _PLACES, 3),
    "permutation": Sampler((_masked,), nanoseconds=8),
    "choice": Sampler((_random,), nanoseconds=3),
    "poisson": _exported("poisson", (0.0,), (2.5,), (47.0,), returns="i64"),
    "triangular": _exported("triangular", (0.3, 0.9, 2.2)),
    **{name: _exported(name, *_PLACES) for name in ("laplace", "gumbel", "logistic")},
}
_OF_GENERATOR = {
    "random": Sampler((_random,), nanoseconds=3),
    "integers": Sampler((_integers,), _RANGES, 4),
    "standard_normal": Sampler((_standard_normal, _numpys("standard_normal")), nanoseconds=4),
    "normal": Sampler((_moved(_standard_normal), _numpys("normal")), _PLACES, 4),
    "exponential": Sampler((_scaled(_numpys("standard_exponential")),), _SCALES, 6),
    "binomial": Sampler((_binomial,), _TRIALS),
    "random.float32": _exported("standard_uniform_f", returns="float"),
    "standard_normal.float32": _exported("standard_normal_f", returns="float"),
    "standard_exponential.float32": _exported("standard_exponential_f", returns="float"),
    **{name: _exported(name) for name in ("standard_exponential", "standard_cauchy")},
    **{name: _exported(name, *_SHAPES) for name in ("standard_gamma", "weibull")},
    **{name: _exported(name, *_SHAPES[1:]) for name in ("chisquare", "standard_t", "pareto", "power", "rayleigh")},
    **{
        name: _exported(name, (0.3, 0.7), (2.5, 1.7))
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
    "random_sample": Sampler((_random,), nanoseconds=5),
    "randint": Sampler((lambda stream, low, high: low + _masked(stream, high - low - 1),), _RANGES, 8),
    "standard_normal": Sampler((_gauss,)),
    "normal": Sampler((_moved(_gauss),), _PLACES),
    "lognormal": Sampler((lambda *given: _math("exp", _moved(_gauss)(*given)),), _PLACES),
    "standard_exponential": Sampler((_inverted_exponential,)),
    "exponential": Sampler((_scaled(_inverted_exponential),), _SCALES),
    "binomial": Sampler((_legacy_binomial,), _TRIALS),
}
SAMPLERS = {
    f"{owner}.{method}": sampler
    for owner, own in (("Generator", _OF_GENERATOR), ("RandomState", _OF_RANDOM_STATE))
    for method, sampler in (_OF_BOTH | own).items()
}
