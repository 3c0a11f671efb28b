"""Uniform numbers from a stream's bits: fractions, and integers in a range."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorbackend_numpy.native.ir import Value, Variable
from tensorbackend_numpy.random import exported
from tensorbackend_numpy.random.generators import Bits, Stream, next_of
from tensorbackend_numpy.random.reals import Real


class Outcome:
    """A number that may be settled at several places in the code."""

    def __init__(self, like: Value) -> None:
        self._code, self._variable, self._end = like.code, Variable(like), like.code.name()

    def settle(self, value: Value) -> None:
        self._variable.set(value)
        self._code.jump(self._end)

    def settle_if(self, condition: Value, value: Callable[[], Value], is_rare: bool = False) -> None:
        with self._code.when(condition, is_rare):
            self.settle(value())

    @contextmanager
    def attempts(self) -> Iterator[None]:
        """Repeat the block until it is settled."""
        with self._code.forever():
            yield

    def get(self) -> Value:
        """Once, after all that may settle it."""
        self._code.place(self._end)
        return self._variable.get()


def _next(stream: Value, kind: Bits) -> Value:
    return next_of(stream.pointer(Stream.BITS.value), kind)


def fraction(stream: Value) -> Real:
    outcome = Outcome(stream.code.real(0))
    # The generators' own conversion waits for a register that holds the loop's last result, which doubles its cost.
    has_top_bits = stream[Stream.HAS_TOP_BITS.value].ne(0)
    outcome.settle_if(has_top_bits, lambda: Real(_next(stream, Bits.UINT64).binary("lshr", 11)) * 2.0**-53)
    outcome.settle(_next(stream, Bits.DOUBLE))
    return Real(outcome.get())


def by_product(stream: Value, count: Value) -> Value:
    """Below `count`, by Lemire's method: the high half of a product, unless the low half shows it to be surplus."""
    outcome = Outcome(count)
    outcome.settle_if(~_is_narrow(count - 1), lambda: _by_numpy(stream, count - 1, None), is_rare=True)
    with outcome.attempts():
        product = _next(stream, Bits.UINT32).convert("zext", "i64") * count
        high, low = product.binary("lshr", 32), product & 2**32 - 1
        with stream.code.when(low < count, is_rare=True):
            stream.code.jump_if(low < count.like(2**32) % count, again := stream.code.name())
        outcome.settle(high)
        stream.code.place(again)
    return outcome.get()


def by_mask(stream: Value, most: Value) -> Value:
    """Up to `most`: as many bits as that has, until they are no more than it."""
    code, outcome = stream.code, Outcome(most)
    mask = most.like(-1).binary("lshr", code.call("llvm.ctlz.i64", most | 1, code.constant(0, "i1"), returns="i64"))
    outcome.settle_if(~_is_narrow(most), lambda: _by_numpy(stream, most, mask), is_rare=True)
    with outcome.attempts():
        bits = _next(stream, Bits.UINT32).convert("zext", "i64") & mask
        outcome.settle_if(~(bits > most), lambda: bits)
    return outcome.get()


def _is_narrow(most: Value) -> Value:
    """Whether it takes 32 bits, some of which may be rejected. `most` is unsigned."""
    return (most - 1).binary("icmp ult", 2**32 - 2, "i1")


def _by_numpy(stream: Value, most: Value, mask: Value | None) -> Value:
    bits, is_masked = stream.pointer(Stream.BITS.value), stream.code.constant(int(mask is not None), "i32")
    return exported.call("bounded_uint64", bits, 0, most, 0 if mask is None else mask, is_masked, returns="i64")
