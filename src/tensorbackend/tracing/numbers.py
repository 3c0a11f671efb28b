"""Operators, and what happens when Python wants a number: traced Python numbers, and decisions on data."""

from __future__ import annotations

import dis
import enum
import math
import operator
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.ops.checks import Holds, Require
from tensorbackend.ops.reductions import Min
from tensorbackend.program.dtypes import BOOL, DTYPES, FLOAT64, INT64
from tensorbackend.program.sites import user_frame
from tensorbackend.program.sizes import product
from tensorbackend.runtime.context import owner_of_array, to_host
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, Kind, called, implements, wrap
from tensorbackend.tracing.compositions import ARITHMETIC
from tensorbackend.tracing.convert import PYTHON_NUMBERS, as_array, cast, filled
from tensorbackend.tracing.eager import eagerly
from tensorbackend.tracing.layout import failure, reshape, trace_for
from tensorbackend.tracing.nested import is_undecided, state_of
from tensorbackend.tracing.symint import SymInt, decide, extent_of, holds, public
from tensorbackend.tracing.trace import CURRENT, Value, check_alive, innermost, refuse
from tensorbackend.tracing.ufuncs import reduced, store, ufunc, weak_type

_DIVISIONS = ("divide", "floor_divide", "remainder", "divmod")
_OWN_OPERATORS = {"power": "operator.power"}
"""Operators that are not quite their ufunc."""
_EXACT = ("divide", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
"""Python does these on ints without first rounding them to floats."""
_LOGICAL = ("bitwise_and", "bitwise_or", "bitwise_xor", "equal", "not_equal")
_ON_COMPLEX = ("add", "subtract", "multiply", "divide", "power", "equal", "not_equal")
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "divmod": divmod,
    "power": pow,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "matmul": operator.matmul,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "negative": operator.neg,
    "positive": operator.pos,
    "absolute": abs,
    "invert": operator.invert,
}
_NUMBER = re.compile(r"\d+\.?\d*(?:e[-+]\d+)?")
_PERCENT = next(bytes([i.opcode, i.arg or 0]) for i in dis.get_instructions(lambda a, b: a % b) if i.argrepr == "%")


def operate(name: str, *operands: Any) -> Any:
    """A Python operator, by the name of its ufunc."""
    if not all(map(_is_operand, operands)):
        return _never_equal(name, *operands) if name in ("equal", "not_equal") else NotImplemented
    if any(isinstance(x, list | tuple) for x in operands) and _leaves_sequences_alone(name, operands):
        return NotImplemented
    if all(weak_type(x) or is_bool(x) for x in operands):
        return _between_numbers(name, *operands)
    if (numbers := _for_python(name, *operands)) is not None:
        return _OPERATORS[name](*numbers)
    return ufunc(_OWN_OPERATORS.get(name, name), *operands)


def _for_python(name: str, left: Any, right: Any = None) -> list[Any] | None:
    """The operands as Python's numbers, if one is of a subclass and yet Python's own operator takes it."""
    if weak_type(left) is complex and name in _ON_COMPLEX and isinstance(right, np.float64):
        # A float64 is a float, so `1j * np.float64(2)` never reaches NumPy.
        return [left, wrap(right._value, Kind.NUMBER) if type(right) is Array else float(right)]
    if type(left) is SymInt and isinstance(right, enum.Flag):
        return [int(left), right]  # It has operators of its own.
    numbers = [x if type(x) in (Array, SymInt, bool) else _as_base(x) for x in (left, right)]
    return numbers if all(weak_type(x) or is_bool(x) for x in numbers) else None


def _as_base(x: Any) -> Any:
    """A member of an `IntEnum` as an int, and so for any other subclass that is not NumPy's."""
    if isinstance(x, np.generic):
        return x
    return int(x) if isinstance(x, int) else float(x) if isinstance(x, float) else x


def is_bool(x: Any) -> bool:
    """Whether it is Python's own, traced or not."""
    return type(x) is bool or (type(x) is Array and x._kind is Kind.NUMBER and x.dtype == BOOL)


def _never_equal(name: str, x: Any, other: Any) -> Any:
    """NumPy compares each element with None or a text."""
    if type(x) is not Array or x._kind is Kind.NUMBER or not (other is None or isinstance(other, str | bytes)):
        return NotImplemented
    if x._kind is Kind.SCALAR:
        return _OPERATORS[name](x.dtype.type(), other)
    answer = as_array(name == "not_equal")
    return filled(x._spec.shape, answer._value, trace_for(x)) if x.ndim else answer


def _leaves_sequences_alone(name: str, operands: tuple[Any, ...]) -> bool:
    """A Python number does no arithmetic with a list, and a NumPy scalar lets `*` repeat one."""
    kinds = [x._kind if type(x) is Array else Kind.NUMBER for x in operands if type(x) in (Array, SymInt)]
    return kinds == [Kind.NUMBER] or (kinds == [Kind.SCALAR] and name == "multiply")


def _operate_in_place(name: str, target: Array, other: Any) -> Any:
    if target._kind is Kind.ARRAY and is_undecided(other):
        return called(partial(_operate_in_place, name), (target, other), {})
    if target._kind is Kind.ARRAY and _is_foreign(other) and getattr(other.__class__, "__array_ufunc__", 0) is not None:
        other = as_array(other)
    if target._kind is not Kind.ARRAY or not _is_operand(other):
        return operate(name, target, other)
    store(target, ufunc(_OWN_OPERATORS.get(name, name), target, other), name)
    return target


def _reflected(name: str, x: Any, other: Any) -> Any:
    return operate(name, other, x)


def _register(name: str, method: str) -> None:
    """The forms of the operator for a ufunc that `ndarray` has: `__add__`, `__radd__` and `__iadd__`."""
    for prefix, form in ("", operate), ("r", _reflected), ("i", _operate_in_place):
        if hasattr(np.ndarray, special := f"__{prefix}{method}__"):
            function = partial(form, name)
            registered = implements(f"ndarray.{special}")(partial(eagerly, function))
            ARITHMETIC.update([function, registered] if name in ("add", "subtract", "multiply", "divide") else [])


for _name, _function in _OPERATORS.items():
    _register(_name, _function.__name__.rstrip("_"))


def _is_foreign(x: Any) -> bool:
    """Whether it is the shadow of an object that has its own way with operators."""
    return (state := state_of(x)) is not None and state.kind is not list and state.is_foreign and state.kind is not str


def _is_operand(x: Any) -> bool:
    if (state := state_of(x)) is not None:
        return state.kind is list
    if type(x) in (Array, SymInt, *PYTHON_NUMBERS) or isinstance(
        x, list | tuple | range | np.number | np.bool | float | int
    ):
        return True
    return isinstance(x, np.ndarray) or owner_of_array(x) is not None


def _between_numbers(name: str, *operands: Any) -> Any:
    """Python's arithmetic, which raises where NumPy's gives an infinity or a NaN."""
    if name in _LOGICAL and all(map(is_bool, operands)):
        return as_number(ufunc(name, *operands))
    if not {float, complex} & set(map(weak_type, operands)) and any(type(x) is Array for x in operands):
        return _OPERATORS[name](*[as_integer(x) if type(x) is Array else x for x in operands])
    if name in _DIVISIONS and not _nonzero(operands[1]):
        raise ZeroDivisionError("division by zero")
    dtype = DTYPES["complex128"] if complex in map(weak_type, operands) else FLOAT64
    if dtype.kind == "c" and name in ("less", "less_equal", "greater", "greater_equal"):
        return NotImplemented
    arrays = [x if type(x) in PYTHON_NUMBERS else as_array(x, dtype) for x in operands]
    if name in _EXACT and dtype == FLOAT64 and not _round_alike(name, operands, arrays):
        return _OPERATORS[name](
            *[look_at(x).item() if type(x) is Array else int(x) if type(x) is SymInt else x for x in operands]
        )
    answer = ufunc(_OWN_OPERATORS.get(name, name), *arrays)
    if name == "power" and not expect(ufunc("isfinite", answer)):
        # An overflow, a division by zero or a complex root: Python knows which.
        return operator.pow(*(look_at(as_array(x)).item() for x in operands))
    if isinstance(answer, tuple):
        return tuple(map(as_number, answer))
    trace = trace_for(answer)
    is_in_scan = trace is not None and trace.parent is not None and not trace.is_rolled
    return answer if answer.dtype == BOOL and is_in_scan else as_number(answer)


def _round_alike(name: str, operands: tuple[Any, ...], floats: list[Any]) -> bool:
    """Whether `floats` will do. Python compares an int with a float, and divides two ints, before it rounds either."""
    ints = [x for x in operands if type(x) in (int, SymInt)]
    if name == "divide":
        is_exact = len(ints) < 2 or (type(ints[1]) is int and ints[1].bit_count() == 1)
        return is_exact or all(_is_a_float(x, holds) for x in ints)
    if any(type(x) is float and not 2**53 <= abs(x) < math.inf for x in operands):
        return True
    if all(_is_a_float(x, lambda fact, trace, why: trace.guards._decide(fact, why)) for x in ints):
        return True
    # Rounding keeps the order, so only a tie can be false.
    first, second = [float(x) if type(x) is int else x for x in floats]
    return expect(ufunc("logical_or", ufunc("not_equal", first, second), ufunc("less", abs(first), 2.0**53)))


def _is_a_float(x: Any, ask: Callable[..., Any]) -> bool:
    if type(x) is int:
        return abs(x) < 2**1000 and float(x) == x
    return all(ask(side <= 2**53, x._trace, "an int as a float") for side in (x._extent, -x._extent))


def _nonzero(x: Any) -> bool:
    if type(x) is SymInt:
        return holds(x._extent != 0, x._trace, "division")
    return expect(ufunc("not_equal", x, 0)) if type(x) is Array else x != 0


def expect(condition: Array) -> bool:
    """As `bool`, for what is an error if false: where there are no data to look at, it is checked on each call."""
    trace = trace_for(condition)
    if trace is not None and (trace.context is None or trace.parent is not None) and condition._value.varies:
        apply(Require("value", "a Python number was divided by zero, or left its range"), condition._value)
        return True
    return bool(condition)


@implements("ndarray.item")
def _item(x: Array, *index: Any) -> Any:
    if not index:
        return as_number(_only_element(x))
    place = index[0] if len(index) == 1 else index
    return as_number(x[place] if isinstance(place, tuple) else reshape(x, (-1,))[place])


@implements("ndarray.tolist")
def _tolist(x: Array) -> Any:
    if not (x._value.varies and trace_for(x)):
        return look_at(x).tolist()
    return [_tolist(row) for row in x] if x.ndim else as_number(x)


def as_number(x: Array) -> Any:
    """A 0-d array as the Python number that `item` gives. It stays traced, a bool only where a branch can take it."""
    value = x._value
    trace = value.trace and innermost(value.trace)
    if trace is None or not value.varies or (x.dtype in (BOOL, np.uint64) and not trace.rolls):
        return look_at(x).item()
    if value.side == "device" and trace.parent is None:
        trace.sides.waited_for = value.number
    if x.dtype == BOOL:
        return wrap(value, Kind.NUMBER)
    if x.dtype == np.uint64 and not expect(ufunc("less", x, 2**63)):
        return look_at(x).item()
    if x.dtype.kind in "iu":
        return public(extent_of(x), value.trace)
    return wrap(cast(x, DTYPES["complex128"] if x.dtype.kind == "c" else FLOAT64)._value, Kind.NUMBER)


def as_integer(x: Array) -> int:
    """What `int(x)` gives, still traced."""
    x = _scalar(x, "int", "biuf")
    if x.dtype.kind == "f" and not expect(ufunc("less", ufunc("absolute", cast(x, FLOAT64)), 2.0**63)):
        return int(look_at(x))
    return as_number(x if x.dtype.kind in "iu" else cast(x, INT64))


def as_float(x: Array) -> Any:
    """What `float(x)` gives, still traced."""
    return as_number(cast(_scalar(x, "float", "biuf"), FLOAT64))


def look_at(x: Array, *, for_text: bool = False) -> np.ndarray:
    """The data of `x`, on the host. Every later call checks that they are the same, bit for bit but for NaNs.

    A derivative would be lost through them, which is an error unless they are only `for_text`.
    """
    value = x._value
    if value.trace is None:
        return to_host(value.data)
    check_alive(value.trace)
    data = to_host(value.trace.example(value))
    if value.varies and not value.trace.root.is_single_use:
        same = _same(x, np.array(data))
        apply(
            Require("guard", "Python took a decision on data that have changed"),
            reduced(Min, same, range(x.ndim))._value,
        )
    if value.varies and x.dtype.kind in "fc" and value.trace.tape is not None and not for_text:
        value.trace.tape.note_look(value)
    return data


def _same(x: Array, data: np.ndarray) -> Array:
    if x.dtype.kind == "c":
        return _same(x.real, data.real.copy()) & _same(x.imag, data.imag.copy())
    if x.dtype == BOOL and not x.ndim:
        return x if data else ufunc("logical_not", x)
    seen = as_array(data.tolist(), x.dtype) if data.size else x
    if x.dtype.kind != "f":
        return x == seen
    return ((x == seen) & (ufunc("signbit", x) == ufunc("signbit", seen))) | ((x != x) & (seen != seen))


def _only_element(x: Array) -> Array:
    if not holds(product(x._spec.shape) == 1, trace_for(x)):
        raise failure(ArgumentError("can only convert an array of size 1 to a Python scalar"), "item", x)
    return reshape(x, ()) if x.ndim else x


def _scalar(x: Array, wanted: str, kinds: str) -> Array:
    if x.ndim:
        raise failure(DTypeError("only 0-dimensional arrays can be converted to Python scalars"), wanted, x)
    if x.dtype.kind not in kinds:
        raise failure(DTypeError(f"cannot convert {x.dtype} to {wanted}"), wanted, x)
    return x


def truth_of(x: Array) -> Array:
    """What `bool(x)` gives, still traced."""
    if not holds(product(x._spec.shape) == 1, trace_for(x)):
        problem = "the truth value of an array without exactly one element is ambiguous. Use a.any() or a.all()"
        raise failure(ArgumentError(problem), "bool", x)
    return wrap(cast(_only_element(x), BOOL)._value, Kind.NUMBER)


@implements("ndarray.__bool__")
def _truth(x: Array) -> bool:
    x = truth_of(x)
    if (source := x._value.source) is not None and type(op := source.node.op) is Holds:
        return decide(op.relation, x._value.trace)
    return bool(look_at(x))


@implements("ndarray.__int__")
def _int(x: Array) -> int:
    return int(as_integer(x))


@implements("ndarray.__index__")
def _index(x: Array) -> int:
    return int(bool(x) if is_bool(x) else look_at(_scalar(x, "index", "iu")))


@implements("ndarray.__float__")
def _float(x: Array) -> float:
    return float(look_at(_scalar(x, "float", "biuf"), for_text=_is_percent_formatting()))


def _is_percent_formatting() -> bool:
    """Whether the caller is at the `%` of `"%f" % x`, which asks for a float as any arithmetic would."""
    frame = sys._getframe(1)
    while frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2] != _PERCENT:
        if frame.f_back is None or not frame.f_globals.get("__name__", "").startswith("tensorbackend."):
            return False
        frame = frame.f_back
    return True


@implements("ndarray.__complex__")
def _complex(x: Array) -> complex:
    return complex(look_at(_scalar(x, "complex", "biufc")))


@implements("ndarray.__hash__")
def _hash(x: Array) -> int:
    if x._kind is Kind.ARRAY:
        raise DTypeError("unhashable type: 'numpy.ndarray'")
    return hash(look_at(x).item())


def _rounding(name: str) -> Callable[[Array], int]:
    special = "__round__" if name == "rint" else f"__{name}__"

    def rounded(x: Array) -> int:
        if issubclass(kind := x.__class__, np.generic) and not hasattr(kind, special):
            if name in ("rint", "trunc"):
                raise DTypeError(f"type numpy.{kind.__name__} doesn't define {special} method")
            if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
                x = cast(x, FLOAT64)  # `math` takes it as a float.
        return as_integer(ufunc(name, x) if x.dtype.kind == "f" else x)

    return rounded


for _method in ("floor", "ceil", "trunc"):
    implements(f"ndarray.__{_method}__")(_rounding(_method))


@implements("ndarray.__round__")
def _round(x: Array, digits: int | None = None) -> Any:
    if digits is None:
        return _rounding("rint")(x)
    return round(look_at(x).item(), digits) if x._kind is Kind.NUMBER else x.round(digits)


@implements("ndarray.__format__", "ndarray.__str__")
def _format(x: Array, specification: str = "") -> str:
    text = _text(format, x, specification)
    # A rounded text is constant between its jumps, so no derivative is lost through it.
    if not specification:
        note_text(x._value, text)
    return text


@implements("ndarray.__repr__")
def _represent(x: Array) -> str:
    if (trace := x._storage.value.trace) is None:
        return "Array" + np.array_repr(np.asarray(x)).removeprefix("array")
    text = _text(repr, x)
    if trace.open:
        note_text(x._value, text)
    return text


def _text(function: Callable[..., str], x: Array, *rest: str) -> str:
    """A text may be put to use, so wherever there are data it is the real one."""
    if (trace := x._storage.value.trace) is not None:
        if any(around.is_rolled for around in innermost(trace).around()):
            raise refuse("Python needs the text of a value that changes from turn to turn")
        if not trace.open or trace.parent is not None or (trace.context is None and x._storage.value.varies):
            return f"<traced {x._spec}>"
        if trace.frontend is not None and (text := trace.frontend.text_of(function, x, *rest)) is not None:
            return text
        if x.ndim and x._storage.value.varies and not trace.is_single_use:
            return f"<traced {x._spec}>"
    data = look_at(x, for_text=True)
    return function(data.item() if x._kind is Kind.NUMBER else data if x._kind is Kind.ARRAY else data[()], *rest)


def note_text(value: Value, text: str) -> None:
    """`value` has been spelled in full, in `text`."""
    trace = value.trace
    if trace is not None and trace.tape is not None and not value.has_derivative:
        trace.other_texts[id(text)] = text
    if value.has_derivative and not value.spec.shape and trace and trace.parent is None and trace.context is not None:
        number = to_host(trace.example(value))[()]
        trace.texts.update(dict.fromkeys(_NUMBER.findall(str(number)), value))


def read_back(text: Any) -> Any:
    """`text`, which may be about to be parsed. If it spells a float that has a derivative, that counts as a look."""
    if type(text) is str and (trace := CURRENT.get()) is not None and (spelled := trace.root.texts):
        frame = user_frame()
        if id(text) not in trace.root.other_texts and not (frame and any(text is c for c in frame.f_code.co_consts)):
            for digits in spelled.keys() & _NUMBER.findall(text):
                look_at(wrap(spelled[digits]))
    return text


def may_have_derivative(x: Any) -> bool:
    """In a loop's body, that may only show once the loop has been traced."""
    if type(x) is not Array or x.dtype.kind not in "fc" or (trace := CURRENT.get()) is None:
        return False
    return x._value.has_derivative or (trace.tape is not None and trace.parent is not None and x._value.varies)
