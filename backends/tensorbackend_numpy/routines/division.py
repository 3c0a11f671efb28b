"""Python's `//` and `%` on signed integers of any width.

LLVM leaves a division of 128 bits to a helper that not every process has, and does wider ones bit by bit.
"""

from __future__ import annotations

from tensorbackend_numpy.native.ir import Module, Value, Variable

_PURE = "noinline willreturn memory(none)"
_HALF = 32


def bits_of(scalar: str) -> int:
    return int(scalar[1:])


def resized(value: Value, bits: int, extension: str = "sext") -> Value:
    old = bits_of(value.scalar)
    return value if old == bits else value.convert(extension if bits > old else "trunc", f"i{bits}")


def floor_divided(a: Value, divisor: Value, is_constant: bool) -> tuple[Value, Value]:
    """The quotient and the remainder. `divisor` is as wide as `a`, or has 64 bits."""
    code, bits = a.code, bits_of(a.scalar)
    b, quotient, rest, done = resized(divisor, bits), Variable(a.like(0)), Variable(a), code.name()
    if not is_constant:
        # An index that may wrap round mostly does not, and dividing is slow.
        code.jump_if((b > 0) & a.binary("icmp ult", b, "i1"), done)
    x, y = resized(a, 64), resized(divisor, 64)
    with code.when((y > 0) & resized(x, bits).eq(a) & resized(y, bits).eq(b)):
        q, r = x.binary("sdiv", y), x.binary("srem", y)
        quotient.set(resized((r < 0).select(q - 1, q), bits))
        rest.set(resized((r < 0).select(r + y, r), bits))
        code.jump(done)
    with code.when(b.ne(0)):
        q = _unsigned_quotient(_magnitude(a), _magnitude(divisor))
        q = (a.binary("xor", b) < 0).select(q.like(0) - q, q)
        r = a - q * b
        is_above = r.ne(0) & (r.binary("xor", b) < 0)
        quotient.set(is_above.select(q - 1, q))
        rest.set(is_above.select(r + b, r))
    code.place(done)
    return quotient.get(), rest.get()


def _magnitude(x: Value) -> Value:
    return (x < 0).select(x.like(0) - x, x)


def _unsigned_quotient(a: Value, b: Value) -> Value:
    code, bits = a.code, bits_of(a.scalar)
    if bits == 64:
        return a // b
    if b.scalar != "i64":
        wide = max(bits, 192)
        operands = [resized(x, wide, "zext") for x in (a, b)]
        return resized(code.call(_define_bit_by_bit(code.module, wide), *operands, returns=f"i{wide}"), bits)
    quotient, rest = a.like(0), b.like(0)
    for shift in reversed(range(0, bits, 64)):
        word = resized(a.binary("lshr", shift), 64)
        digit = (
            word // b if shift == bits - 64 else code.call(_define_two_words(code.module), rest, word, b, returns="i64")
        )
        quotient, rest = quotient | resized(digit, bits, "zext").binary("shl", shift), word - digit * b
    return quotient


def _define_bit_by_bit(module: Module, bits: int) -> str:
    name, scalar = f"quotient{bits}", f"i{bits}"
    if name not in module.definitions:
        with module.function(name, scalar, scalar, returns=scalar, attributes=f"{_PURE} optnone") as code:
            code.give(code.arguments[0] // code.arguments[1])
    return name


def _define_two_words(module: Module) -> str:
    """Divides two words by a third that is greater than the first, in digits of half a word: Knuth's algorithm D."""
    name = "quotient_of_two_words"
    if name in module.definitions:
        return name
    with module.function(name, "i64", "i64", "i64", returns="i64", attributes=_PURE) as code:
        high, low, divisor = code.arguments
        shift = code.call("llvm.ctlz.i64", divisor, code.constant("true", "i1"), returns="i64")
        rest, low, divisor = (
            code.intrinsic("fshl", high, low, shift),
            low.binary("shl", shift),
            divisor.binary("shl", shift),
        )
        upper, lower, quotient = divisor.binary("lshr", _HALF), divisor & (2**_HALF - 1), code.constant(0)
        for next_digit in low.binary("lshr", _HALF), low & (2**_HALF - 1):
            guess = rest // upper
            taken, left = guess * lower, (rest - guess * upper).binary("shl", _HALF) | next_digit
            # The guess is at most two too large.
            excess = (taken - left).binary("icmp ugt", divisor, "i1").select(code.constant(2), code.constant(1))
            digit = taken.binary("icmp ugt", left, "i1").select(guess - excess, guess)
            rest = (rest.binary("shl", _HALF) | next_digit) - digit * divisor
            quotient = quotient.binary("shl", _HALF) | digit
        code.give(quotient)
    return name
