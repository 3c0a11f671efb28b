"""Python ints that stay symbolic: the entries of a traced shape, and integer arguments."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend.errors import DTypeError, ShapeError
from tensorbackend.ops.checks import AsSize, Holds, Require
from tensorbackend.ops.creation import Constant, SizeValue
from tensorbackend.ops.elementwise import UFUNCS, Cast
from tensorbackend.program.dtypes import FLOAT64, INT64
from tensorbackend.program.guards import Guards
from tensorbackend.program.respelling import age_of
from tensorbackend.program.sites import user_site
from tensorbackend.program.sizes import Extent, Relation, Size, product, symbols_of
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, Kind, implements, wrap
from tensorbackend.tracing.nested import is_undecided, state_of
from tensorbackend.tracing.trace import CURRENT, Trace, Value, check_alive, innermost, refuse

# Arithmetic in a Python loop can double an expression on each turn. Past this length, its value is taken instead.
_LONGEST = 400
# In a loop's body no value can be taken, and what nests deeper than this gets a symbol of its own.
_DEEPEST = 2
_HIGHEST_POWER = 4


_TIMES = next(bytes([i.opcode, i.arg or 0]) for i in dis.get_instructions(lambda a, b: a * b) if i.argrepr == "*")
_Binary = Callable[[Any, Any], Any]


def _arithmetic(name: str, function: _Binary | None, mixed: Callable[..., Any]) -> tuple[_Binary, ...]:
    """An operator and its reflection. `function` does it on extents; without one, Python does it on the values.

    `mixed` is `Array`'s operator, which takes any kind of number on either side.
    """

    def calculate(self: SymInt, left: Any, right: Any) -> Any:
        if not all(type(operand) in (int, bool, SymInt) for operand in (left, right)):
            if name == "multiply" and isinstance(left if right is self else right, list | tuple | str):
                # Otherwise Python repeats the sequence by `__index__`.
                frame = sys._getframe(2)
                is_product = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2] == _TIMES  # And not `*=`.
                if not (is_product and getattr(frame.f_globals, "is_users", False) and self._trace.rolls):
                    return NotImplemented
                return self._trace.root.frontend.flow.repeated(left if right is self else right, self)
            return mixed(left, right)
        if name == "divide":
            return mixed(left, right)
        if name in ("floor_divide", "remainder") and not holds(extent_of(right) != 0, self._trace):
            raise ZeroDivisionError("integer division or modulo by zero")
        if function is None:
            answer = _on_bits(name, extent_of(left), extent_of(right), self._trace)
            return _ON_VALUES[name](int(left), int(right)) if answer is None else public(answer, self._trace)
        return public(function(extent_of(left), extent_of(right)), self._trace)

    return lambda self, other: calculate(self, self, other), lambda self, other: calculate(self, other, self)


def _comparison(function: _Binary, mixed: Callable[..., Any]) -> _Binary:
    def compare(self: SymInt, other: Any) -> Any:
        if type(other) in (int, bool, SymInt, Size):
            return compared(function(self._extent, extent_of(other)), self._trace)
        if type(other) is Array or not isinstance(other, np.integer):
            return mixed(self, other)
        # NumPy's bool, whose `~` and `+` are logical.
        answer = compare(self, int(other))
        return wrap(answer._value, Kind.SCALAR) if type(answer) is Array else np.bool(answer)

    return compare


class SymInt:
    """Acts as an int. Arithmetic stays symbolic; a comparison, or a use that needs the value, adds a guard."""

    __slots__ = ("__weakref__", "_extent", "_home")
    __array_priority__ = 1000

    def __init__(self, extent: Size, trace: Trace) -> None:
        inside = [symbol for symbol in extent.symbols if symbol.name in trace.homes] if trace.homes else ()
        self._extent, self._home = extent, trace.homes[max(inside, key=age_of).name] if inside else trace.root
        trace.root.note(self)

    @property
    def _trace(self) -> Trace:
        return innermost(self._home)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __index__(self) -> int:
        return fix(self._extent, self._trace)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        if (root := self._trace.root).hashing in ("refused", "tried"):
            root.hashing = "tried"
            raise TypeError("a traced size is unhashable")
        return hash(int(self))

    def __bool__(self) -> bool:
        return decide(self._extent != 0, self._trace)

    def __repr__(self) -> str:
        # The text may be put to use, as a key for instance, so where there is a value it must be the value.
        known = self._trace.open and self._trace.guards._hint(self._extent) is not None
        return repr(int(self)) if known or self._trace.is_rolled else repr(self._extent)

    def __format__(self, specification: str) -> str:
        return format(int(self), specification) if specification else repr(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return int, (int(self),)

    def __neg__(self) -> int:
        return public(-self._extent, self._trace)

    def __invert__(self) -> int:
        return public(-self._extent - 1, self._trace)

    def __abs__(self) -> int:
        return public(larger(self._extent, -self._extent, self._trace.guards), self._trace)

    def __pos__(self) -> SymInt:
        return self

    __trunc__ = __floor__ = __ceil__ = __pos__

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(int(self), digits)

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        return self._raised(exponent) if modulus is None else pow(int(self), int(exponent), int(modulus))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __array_ufunc__, __array_function__ = Array.__array_ufunc__, Array.__array_function__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(int(self), dtype)

    __add__, __radd__ = _arithmetic("add", operator.add, Array.__add__)
    __sub__, __rsub__ = _arithmetic("subtract", operator.sub, Array.__sub__)
    __mul__, __rmul__ = _arithmetic("multiply", operator.mul, Array.__mul__)
    __floordiv__, __rfloordiv__ = _arithmetic("floor_divide", operator.floordiv, Array.__floordiv__)
    __mod__, __rmod__ = _arithmetic("remainder", operator.mod, Array.__mod__)
    __truediv__, __rtruediv__ = _arithmetic("divide", None, Array.__truediv__)
    _raised, __rpow__ = _arithmetic("power", None, Array.__pow__)
    __and__, __rand__ = _arithmetic("bitwise_and", None, Array.__and__)
    __or__, __ror__ = _arithmetic("bitwise_or", None, Array.__or__)
    __xor__, __rxor__ = _arithmetic("bitwise_xor", None, Array.__xor__)
    __lshift__, __rlshift__ = _arithmetic("left_shift", None, Array.__lshift__)
    __rshift__, __rrshift__ = _arithmetic("right_shift", None, Array.__rshift__)
    __eq__, __ne__ = _comparison(operator.eq, Array.__eq__), _comparison(operator.ne, Array.__ne__)
    __lt__, __le__ = _comparison(operator.lt, Array.__lt__), _comparison(operator.le, Array.__le__)
    __gt__, __ge__ = _comparison(operator.gt, Array.__gt__), _comparison(operator.ge, Array.__ge__)


_ON_VALUES: dict[str, Callable[[int, int], Any]] = {
    "power": operator.pow,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
}


def _on_bits(name: str, left: Extent, right: Extent, trace: Trace) -> Extent | None:
    """A power, a shift or a bitwise operator. None if Python is to do it on the values."""
    if name == "bitwise_and" and isinstance(left, int):
        left, right = right, left
    if isinstance(right, int) and right >= 0:
        if name == "power" and right <= _HIGHEST_POWER:
            return _power(left, right)
        if name == "bitwise_and" and not right & (right + 1):
            return left % (right + 1)
        if name.endswith("shift") and right < 128:
            return left * 2**right if name == "left_shift" else left // 2**right
    if not (trace.rolls and is_from_data(left, right)):
        return None
    if name == "power" and left == -1:
        _expect(right >= 0, trace)
        return 1 - 2 * (right % 2)
    if name.endswith("shift"):
        _expect(right >= 0, trace)
        _expect(right <= 62, trace)
        scale = _sized(apply(UFUNCS["left_shift"], int64_of(1), int64_of(right)))
        return left * scale if name == "left_shift" else left // scale
    if name == "power":
        _expect(right >= 0, trace)
        rough = apply(UFUNCS[name], *[apply(Cast(FLOAT64), int64_of(side)) for side in (left, right)])
        fits = apply(UFUNCS["less"], apply(UFUNCS["absolute"], rough), apply(Constant(np.float64(0.99 * 2**63))))
        apply(Require("body", _TOO_LARGE), fits)
    return _sized(apply(UFUNCS[name], int64_of(left), int64_of(right)))


_TOO_LARGE = "an integer must fit in int64"


def _expect(relation: Relation | bool, trace: Trace) -> None:
    if not holds(relation, trace, _TOO_LARGE):
        raise refuse(f"{_TOO_LARGE}, and a shift or a power of one must not be negative")


def int64_of(extent: Extent) -> Value:
    """A size as an int64 of the current trace."""
    if isinstance(extent, Size):
        return apply(SizeValue(extent))
    if not -(2**63) <= extent < 2**63:
        raise refuse(f"{_TOO_LARGE}, and {extent} does not")
    return apply(Constant(np.int64(extent)))


def _sized(value: Value) -> Extent:
    return apply(AsSize(), value).source.node.binds[0][0].size


def is_from_data(*extents: Extent) -> bool:
    return any(symbol.from_data for symbol in symbols_of(extents))


def _power(base: Extent, exponent: int) -> Extent:
    return 1 if exponent == 0 else base * _power(base, exponent - 1)


@implements("ndarray.shape")
def _shape(x: Array) -> tuple[int, ...]:
    trace = x._storage.value.trace
    return tuple([extent if type(extent) is int else public(extent, trace) for extent in x._spec.shape])


@implements("ndarray.size")
def _size(x: Array) -> int:
    return public(product(x._spec.shape), x._storage.value.trace)


def public(extent: Extent, trace: Trace | None = None) -> int:
    """An extent as users' code holds it: an int, or a `SymInt` that passes for one."""
    if not isinstance(extent, Size):
        return extent
    trace = trace or CURRENT.get()
    assert trace is not None
    trace = innermost(trace)
    extent = trace.guards._simplify(extent)
    if not isinstance(extent, Size):
        return extent
    if trace.is_rolled and is_from_data(extent) and (extent.depth > _DEEPEST or len(repr(extent)) > _LONGEST):
        return SymInt(_sized(int64_of(extent)), trace)  # type: ignore[arg-type, return-value]
    if len(repr(extent)) > _LONGEST and trace.guards._hint(extent) is not None:
        return fix(extent, trace)
    if trace.root.hashing == "fixed":
        return fix(extent, trace)
    return SymInt(extent, trace)  # type: ignore[return-value]


def extent_of(number: Any) -> Extent:
    """Anything that can be a size, as one. A traced integer becomes a size that comes from data."""
    if type(number) is SymInt:
        check_alive(number._home)
        return number._extent
    if is_undecided(number):
        number = state_of(number).converted(None)
    if type(number) is Size:
        return number
    if type(number) is Array and number._value.trace is not None and number._value.varies:
        if number.ndim or number.dtype.kind not in ("iub" if number._kind is Kind.NUMBER else "iu"):
            raise DTypeError(f"only an integer scalar can be a size or an index, not {number._spec}")
        if (source := number._value.source) is not None and type(source.node.op) is SizeValue:
            return source.node.op.size
        size = _sized(number._value if number.dtype == INT64 else apply(Cast(INT64), number._value))
        if number.dtype == np.uint64 and not holds(size >= 0, number._value.trace, _TOO_LARGE):
            raise refuse(_TOO_LARGE)
        return size
    try:
        return int(operator.index(number))
    except TypeError as error:
        raise DTypeError(str(error)) from None


def shape_of(shape: Any) -> tuple[Extent, ...]:
    """One length or a sequence of them, as extents."""
    is_sequence = isinstance(shape, tuple | list | range) or getattr(shape, "ndim", 0) > 0
    return tuple([extent_of(length) for length in (shape if is_sequence else [shape])])


def trace_in(*numbers: Any) -> Trace | None:
    """The trace of the first `SymInt` or traced array, in tuples and lists too. For ops that have no operand."""
    for number in numbers:
        if type(number) is SymInt:
            return number._trace
        if type(number) is Array and number._storage.value.trace is not None:
            return number._storage.value.trace
        if isinstance(number, tuple | list) and (trace := trace_in(*number)):
            return trace
    return None


def compared(relation: Relation | bool, trace: Trace) -> Any:
    """The answer of a comparison. It stays traced, for a branch to take, where a guard would be dear.

    That is where it depends on data; or on an int argument, if another trace would have to compile a loop again.
    """
    symbols = symbols_of([relation.slack]) if isinstance(relation, Relation) else ()
    has_loop = trace.is_rolled or trace.root.has_looped
    if isinstance(relation, Relation) and trace.rolls and any(s.from_data or (s.signed and has_loop) for s in symbols):
        if (verdict := trace.guards._prove(relation)) is not None:
            return verdict
        return wrap(apply(Holds(relation.left, relation.operator, relation.right), trace=trace), Kind.NUMBER)  # type: ignore[arg-type]
    return decide(relation, trace)


def decide(relation: Relation | bool, trace: Trace | None) -> bool:
    """Whether `relation` holds; guarded, unless it can be proved."""
    if not isinstance(relation, Relation):
        return relation
    assert trace is not None
    check_alive(trace)
    trace = innermost(trace)
    verdict = trace.guards._decide(relation, "a comparison of sizes")
    if verdict is None and trace.is_rolled:
        return _as_usual(relation, trace)
    if verdict is None:
        raise ShapeError(
            f"whether {relation} depends on the sizes, and there are no examples to go by. "
            f"Declare that axis as an int, or trace with example arrays.\n  at {user_site()}"
        )
    return verdict


def _as_usual(relation: Relation, trace: Trace) -> bool:
    """Guess a comparison that varies in a loop, and check it at run time: sizes differ, and exceed any constant."""
    slack, is_equality = relation.slack, relation.operator in ("==", "!=")
    assert isinstance(slack, Size)
    lengths = not any(symbol.signed for symbol in slack.symbols)
    if not getattr(trace.guards, "counters", ()) or not (is_equality or (lengths and isinstance(relation.right, int))):
        raise refuse(f"Python needs to know whether {relation}, which changes from turn to turn")
    verdict = relation.operator == "!=" if is_equality else relation.operator == ">="
    trace.guards.require(relation if verdict else relation.negated(), "a comparison of sizes")
    return verdict


def holds(relation: Relation | bool, trace: Trace | None, reason: str = "") -> bool:
    """As `decide`, for what is an error if false: with no examples to go by, it is required."""
    if isinstance(relation, Relation):
        assert trace is not None
        trace = innermost(trace)
        if (verdict := trace.guards._decide(relation, reason)) is not None:
            return verdict
        trace.guards.require(relation, reason)
        return True
    return relation


def can_assume(relation: Relation | bool, trace: Trace | None, reason: str) -> bool:
    """Whether a shortcut that needs `relation` may be taken, under a guard. Never for sizes that come from data."""
    if not isinstance(relation, Relation):
        return relation
    if trace is None or any(symbol.from_data for symbol in symbols_of([relation.left, relation.right])):
        return False
    return bool(trace.guards._decide(relation, reason))


def fix(extent: Extent, trace: Trace | None) -> int:
    """The value of `extent`, which the program is from now on good for alone."""
    if not isinstance(extent, Size):
        return extent
    assert trace is not None
    check_alive(trace)
    trace = innermost(trace)
    if isinstance(simple := trace.guards._simplify(extent), int):
        return simple
    value = trace.guards._hint(extent)
    if value is None and trace.is_rolled:
        raise refuse("Python needs the value of an integer that changes from turn to turn")
    if value is None:
        raise ShapeError(
            f"Python needs the value of the size {extent}, and there is none. "
            f"Declare that axis as an int, or trace with example arrays.\n  at {user_site()}"
        )
    trace.guards.require(extent == value, "the trace used an int's value, so it")
    return value


def smaller(a: Extent, b: Extent, guards: Guards) -> Extent:
    """The minimum, with no new guard."""
    return guards._extreme("min", a, b)


def larger(a: Extent, b: Extent, guards: Guards) -> Extent:
    return guards._extreme("max", a, b)
