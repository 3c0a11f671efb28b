"""The distributions of `RandomState`, for which NumPy exports no functions. It has promised never to change them.

These are the published algorithms that it uses, with their roundings in its order.
"""

from __future__ import annotations

import numpy as np

from tensorbackend_numpy.native.ir import WORD, Value, Variable
from tensorbackend_numpy.random import exported
from tensorbackend_numpy.random.generators import Stream, gauss_offset
from tensorbackend_numpy.random.reals import Real
from tensorbackend_numpy.random.uniform import Outcome, fraction


def standard_normal(stream: Value) -> Real:
    """Marsaglia's polar method gives two numbers, of which one is kept for the next draw."""
    if gauss_offset() is None:
        raise exported.Unavailable("the spare normal number of a RandomState")
    code, flag = stream.code, stream.pointer(Stream.GAUSS.value)
    spare, had_spare = flag + WORD, flag.load("i32").ne(0)
    outcome = Outcome(kept := spare.load("double"))
    flag.store((~had_spare).convert("zext", "i32"))
    spare.store(code.real(0))
    outcome.settle_if(had_spare, lambda: kept)
    with outcome.attempts():
        x, y = 2 * fraction(stream) - 1, 2 * fraction(stream) - 1
        with code.when(((square := x * x + y * y) < 1) & (square > 0)):
            factor = (-2 * square.math("log") / square).sqrt()
            spare.store(factor * x)
            outcome.settle(factor * y)
    return Real(outcome.get())


def standard_exponential(stream: Value) -> Real:
    return -(1 - fraction(stream)).math("log")


def standard_gamma(stream: Value, shape: Real) -> Real:
    """It is long, so each module has it once."""
    module = stream.code.module
    if "legacy_gamma" not in module.definitions:
        with module.function("legacy_gamma", "ptr", "double", returns="double") as code:
            given, k = code.arguments[0], Real(code.arguments[1])
            with code.when(k.eq(0)):
                code.give(code.real(0))
            with code.when(k.eq(1)):
                code.give(standard_exponential(given))
            with code.when(k < 1):
                code.give(_gamma_below_one(given, k))
            code.give(_gamma_above_one(given, k))
    return Real(stream.code.call("legacy_gamma", stream, shape, returns="double"))


def _gamma_below_one(stream: Value, k: Real) -> Value:
    """Rejection from a power law near 0 and an exponential tail."""
    outcome = Outcome(k)
    with outcome.attempts():
        u, slack = fraction(stream), standard_exponential(stream)
        with stream.code.when(is_near := u <= 1 - k):
            near = u ** (1 / k)
            outcome.settle_if(near <= slack, lambda: near)
        with stream.code.when(~is_near):
            tail = -((1 - u) / k).math("log")
            far = (1 - k + k * tail) ** (1 / k)
            outcome.settle_if(far <= slack + tail, lambda: far)
    return outcome.get()


def _gamma_above_one(stream: Value, k: Real) -> Value:
    """Marsaglia and Tsang's method."""
    outcome, d = Outcome(k), k - 1 / 3
    c = 1 / (9 * d).sqrt()
    with outcome.attempts():
        root = 1 + c * (x := standard_normal(stream))
        with stream.code.when(~(root <= 0)):
            v, u = root * root * root, fraction(stream)
            outcome.settle_if(u < 1 - 0.0331 * (x * x) * (x * x), lambda: d * v)
            outcome.settle_if(u.math("log") < 0.5 * x * x + d * (1 - v + v.math("log")), lambda: d * v)
    return outcome.get()


def chisquare(stream: Value, df: Real) -> Real:
    return 2 * standard_gamma(stream, df / 2)


def standard_t(stream: Value, df: Real) -> Real:
    return (df / 2).sqrt() * standard_normal(stream) / standard_gamma(stream, df / 2).sqrt()


def weibull(stream: Value, a: Real) -> Value:
    outcome = Outcome(a)
    outcome.settle_if(a.eq(0), lambda: a.number(0))
    outcome.settle(standard_exponential(stream) ** (1 / a))
    return outcome.get()


def beta(stream: Value, a: Real, b: Real) -> Value:
    """A ratio of gammas, or for small parameters Jöhnk's method, in logarithms where its powers underflow."""
    code, outcome = stream.code, Outcome(a)
    with code.when(~((a <= 1) & (b <= 1))):
        first, second = standard_gamma(stream, a), standard_gamma(stream, b)
        outcome.settle(first / (first + second))
    with outcome.attempts():
        u, v = fraction(stream), fraction(stream)
        x, y = u ** (1 / a), v ** (1 / b)
        with code.when(x + y <= 1):
            outcome.settle_if(x + y > 0, lambda: x / (x + y))
            log_x, log_y = u.math("log") / a, v.math("log") / b
            larger = (log_x > log_y).select(log_x, log_y)
            log_x, log_y = log_x - larger, log_y - larger
            outcome.settle((log_x - (log_x.math("exp") + log_y.math("exp")).math("log")).math("exp"))
    return outcome.get()


def geometric(stream: Value, p: Real) -> Value:
    code, outcome, bits = stream.code, Outcome(stream.code.constant(0)), stream.pointer(Stream.BITS.value)
    outcome.settle_if(~(p < 1 / 3), lambda: exported.call("geometric_search", bits, p, returns="i64"))
    trials = (-fraction(stream)).math("log1p") / (1 - p).math("log")
    outcome.settle(code.intrinsic("ceil", trials).convert("fptosi", "i64"))
    return outcome.get()


def binomial(stream: Value, n: Value, p: Real) -> Value:
    """Counts the rarer outcome: by inversion if few are expected, and else by NumPy's function for BTPE."""
    if np.lib.NumpyVersion(np.__version__) >= "2.5.0.dev0":
        raise exported.Unavailable("the old BTPE, which differs too seldom for a check to show")
    code, outcome, is_flipped = stream.code, Outcome(n), p > 0.5
    p = Real(is_flipped.select(1 - p, p))
    q, mean = 1 - p, p * n
    arguments = stream.pointer(Stream.BITS.value), n, p, stream.word(Stream.BINOMIAL.value)
    outcome.settle_if(mean > 30, lambda: exported.call("binomial_btpe", *arguments, returns="i64"))
    of_none, most = (
        (q.math("log") * n).math("exp"),
        n.at_most((mean + 10 * (mean * q + 1).sqrt()).convert("fptosi", "i64")),
    )
    with outcome.attempts():
        count, left, chance = Variable(n.like(0)), Variable(fraction(stream)), Variable(of_none)
        with code.forever() as too_far:
            outcome.settle_if(~(Real(left.get()) > chance.get()), count.get)
            count.set(k := count.get() + 1)
            code.jump_if(k > most, too_far)
            left.set(Real(left.get()) - chance.get())
            chance.set(p * (n - k + 1) * chance.get() / (q * k))
    rarer = outcome.get()
    return is_flipped.select(n - rarer, rarer)
