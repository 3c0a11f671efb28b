"""What a variable holds when its very type depends on data, as a sum does that starts from the int 0.

Whatever is done to it is done to each thing that it may be, and the answers are merged. Mostly those have one type.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product
from types import FrameType
from typing import TYPE_CHECKING, Any

from tensorbackend.frontend.calls import call_method
from tensorbackend.frontend.control import conditions
from tensorbackend.frontend.control.cases import number_key
from tensorbackend.frontend.control.conditions import Condition
from tensorbackend.frontend.control.patterns import Alternatives, Pattern, Scope, alternatives_of
from tensorbackend.frontend.control.slots import UNBOUND
from tensorbackend.frontend.shadows import OPERATORS, NotReal, State, forwarders, real_part, replace_state
from tensorbackend.program.dtypes import DType
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import as_array, as_element
from tensorbackend.tracing.nested import Undecided, is_undecided, state_of
from tensorbackend.tracing.trace import current
from tensorbackend.tracing.ufuncs import common_dtype

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture
    from tensorbackend.frontend.results import Results

_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
_NEVER_FAIL = frozenset(
    f"__{name}__"
    for name in (*_COMPARISONS, "neg", "pos", "abs", *(p + op for op in ("add", "sub", "mul") for p in ("", "r", "i")))
)
_ARITHMETIC = _NEVER_FAIL | {f"__{p}{op}__" for op in ("truediv", "floordiv", "mod", "pow") for p in ("", "r", "i")}
_NEED_A_VALUE = frozenset(
    f"__{name}__"
    for name in ("bool", "int", "float", "complex", "index", "str", "repr", "format", "hash", "len", "iter", "next")
) | {"__contains__", "__array__", "__reversed__", "__enter__", "__exit__", "__dir__", "__bytes__", "__fspath__"}
"""Python takes no stand-in for their answers, or the answer could not be merged."""

_Shadow = type(
    "either", (Undecided,), {**forwarders(frozenset(OPERATORS)), "__slots__": ("__weakref__", "_shadow_state")}
)


def either(capture: Capture, alternatives: Alternatives) -> Any:
    possible = [pair for pair in alternatives if pair[0] is not False]
    sure = [obj for condition, obj in possible if condition is True]
    if sure or len(possible) == 1:
        return sure[0] if sure else possible[0][1]
    replace_state(shadow := _Shadow(), Either(capture, possible))
    return capture.flow.note_made(shadow)


def merged(capture: Capture, alternatives: Alternatives) -> Any:
    """Of numbers, each of which has been worked out whether or not it is the one."""
    flat = [(conditions.both(outer, inner), x) for outer, obj in alternatives for inner, x in alternatives_of(obj)]
    whole = either(capture, flat)
    pattern = Pattern(Scope(capture, current(), None), [whole])
    return pattern.build(iter(pattern.flatten(whole))) if is_undecided(whole) else whole


def is_number(obj: Any) -> bool:
    return all(number_key(each) is not None for _, each in alternatives_of(obj))


def unbound(name: str | None = None) -> UnboundLocalError:
    variable = "a local variable" if name is None else f"local variable '{name}'"
    return UnboundLocalError(f"cannot access {variable} where it is not associated with a value")


class Either(State):
    def __init__(self, capture: Capture, alternatives: Alternatives) -> None:
        super().__init__(capture, Either, None)
        self.alternatives = alternatives

    @property
    def is_foreign(self) -> bool:
        return False

    def when(self, test: Callable[[Any], bool]) -> Condition:
        """The condition under which it is something that passes `test`."""
        passing = [condition for condition, obj in self.alternatives if test(obj)]
        return len(passing) == len(self.alternatives) or conditions.any_of(passing)

    def get(self, shadow: Any, name: str, frame: FrameType) -> Any:
        is_ours = not hasattr(frame.f_globals, "is_users")
        if name == "__class__":
            return Either if is_ours else self.decided().__class__
        if name.startswith("_") and is_ours:
            raise AttributeError(name)
        kinds = [getattr(state_of(obj), "kind", None) or obj.__class__ for _, obj in self.alternatives]
        if any(callable(getattr(kind, name, None)) for kind in kinds):
            return lambda *args, **kwargs: self.split(partial(call_method, name), (shadow, *args), kwargs)
        return self.split(getattr, (shadow, name), {})

    def set(self, shadow: Any, name: str, value: Any) -> None:
        self.split(setattr, (shadow, name, value), {})

    def operate(self, shadow: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        function, operands = OPERATORS[name], (shadow, *args)
        if name in _NEED_A_VALUE:
            return function(self.decided(), *args, **kwargs)
        if name in _NEVER_FAIL and all(map(is_number, operands)):
            return self._for_each(function, operands)
        if name in _ARITHMETIC or name in ("__array_ufunc__", "__array_function__"):
            return self.call(function, operands, kwargs)
        return self.split(function, operands, kwargs)

    def special(self, shadow: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.operate(shadow, name, *args, **kwargs)

    def opened(self, shadow: Any) -> Any:
        decided = self.decided()
        return decided if (state := state_of(decided)) is None else state.opened(decided)

    def parts(self, shadow: Any) -> list[Any]:
        return [part for pair in self.alternatives for part in pair]

    pending = parts

    def real_one(self, results: Results) -> str:
        """An expression for the one that it is."""
        text = ""
        for condition, obj in reversed(self.alternatives):
            one = f"{results.constant(_raise_unbound)}()" if obj is UNBOUND else results.one_of(obj)
            text = f"{one} if {results.build(condition)} else {text}" if text else one
        return text

    def made_real(self, plain: Any) -> Any:
        for condition, obj in self.alternatives:
            if real_part(plain, condition):
                return Unbound() if obj is UNBOUND else real_part(plain, obj)
        raise NotReal  # It is part of something that a variable does not hold after all.

    def decided(self) -> Any:
        """The one that it is for the examples, under a guard. In a body, the likeliest, under a check."""
        ranked = sorted(self.alternatives, key=lambda pair: _unlikeliness(pair[1]))
        for condition, obj in ranked:
            if obj is ranked[-1][1] or self.capture.flow.suppose(condition):
                if obj is UNBOUND:
                    raise unbound()
                return obj
        raise AssertionError

    def converted(self, dtype: DType | None) -> Array:
        """As an array. It is a scalar if all that it may be are numbers."""
        numbers = [pair for pair in self.alternatives if number_key(pair[1]) is not None]
        dtypes = {number_key(obj)[1] for _, obj in numbers}  # type: ignore[index]
        others = [obj for _, obj in self.alternatives if number_key(obj) is None]
        if not numbers or (dtype is None and len(dtypes) > 1) or any(type(obj) is Array for obj in others):
            return as_array(self.decided(), dtype)
        if others and not self.capture.flow.suppose(conditions.any_of(condition for condition, _ in numbers)):
            return as_array(self.decided(), dtype)
        cases = [
            (condition, (as_array(obj) if dtype is None else as_element(obj, dtype))._value)
            for condition, obj in numbers
        ]
        return wrap(conditions.chosen(cases), Kind.SCALAR)

    def widest(self, shadow: Any) -> Any:
        if not is_number(shadow):
            return shadow
        return self.converted(common_dtype(*[obj for _, obj in self.alternatives]))

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a function of NumPy's, to which a float and a float64 are mostly the same."""
        leaves = nested.leaves((args, kwargs), opens=False)
        arrays = [x for x in leaves if type(x) is Array and x._kind is Kind.ARRAY]
        if not all(map(is_number, [x for x in (*args, *kwargs.values()) if state_of(x) is self] or [0])):
            return self.split(function, args, kwargs)
        if not arrays and not getattr(function, "gives_arrays", False):
            is_inside = not any(state_of(x) is self for x in (*args, *kwargs.values()))
            return self.split(function, args, kwargs, is_deep=is_inside)
        return self.narrowed(function, args, kwargs, leaves, is_elementwise=function in OPERATORS.values())

    def narrowed(self, function: Any, args: Any, kwargs: Any, leaves: list[Any], *, is_elementwise: bool) -> Any:
        undecided = [x for x in leaves if is_undecided(x)]
        if not all(map(is_number, undecided)):
            return self.split(function, args, kwargs, is_deep=True)
        given = [x for x in leaves if not is_undecided(x) and (type(x) is Array or number_key(x) is not None)]
        choices = [[obj for _, obj in alternatives_of(x)] for x in undecided]
        dtypes = {common_dtype(*given, *choice) for choice in product(*choices)}
        is_alike = all(len({number_key(obj)[1] for obj in choice}) == 1 for choice in choices)  # type: ignore[index]
        # Beside each array by itself too, a weak number must promote as a strong one would.
        narrower = [x for x in given if type(x) is Array and x.dtype.kind in "fc" and x.dtype not in dtypes]
        if len(dtypes) > 1 or not (is_elementwise or (is_alike and not narrower)):
            return self.split(function, args, kwargs, is_deep=True)
        dtype = dtypes.pop() if is_elementwise else None
        args, kwargs = nested.mapped(
            lambda x: state_of(x).converted(dtype) if is_undecided(x) else x, (args, kwargs), opens=False
        )
        return function(*args, **kwargs)

    def split(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_deep: bool = False) -> Any:
        """`function` in a branch for each thing that it may be.

        With `is_deep`, also where it is inside a container. That is then copied, so `function` must only read it.
        """

        def chosen(obj: Any, x: Any) -> Any:
            if is_deep:
                return nested.mapped(lambda leaf: obj if state_of(leaf) is self else leaf, x, opens=False)
            return obj if state_of(x) is self else x

        def run(obj: Any) -> Any:
            if obj is UNBOUND:
                raise unbound()
            given = tuple([chosen(obj, x) for x in args]), {name: chosen(obj, x) for name, x in kwargs.items()}
            found = nested.leaves(given, opens=False) if is_deep else [*given[0], *given[1].values()]
            if (other := next(filter(is_undecided, found), None)) is None:
                return function(*given[0], **given[1])
            return state_of(other).split(function, *given, is_deep=is_deep)

        def over(rest: Alternatives) -> Any:
            (condition, obj), *others = rest
            if not others:
                return run(obj)
            return self.capture.flow.fork(condition, (partial(run, obj), partial(over, others)), [args, kwargs])

        return over(sorted(self.alternatives, key=lambda pair: -_unlikeliness(pair[1])))

    def _for_each(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """`function` of each choice of numbers, with no branch. Those that share their bits share the work."""
        distinct = list({id(x): x for x in operands}.values())
        answers = []
        for choice in product(*map(alternatives_of, distinct)):
            chosen = {id(x): obj for x, (_, obj) in zip(distinct, choice, strict=True)}
            condition: Condition = True
            for each, _ in choice:
                condition = conditions.both(condition, each)
            answers.append((condition, function(*[chosen[id(x)] for x in operands])))
        return merged(self.capture, answers)


def _unlikeliness(obj: Any) -> int:
    """What a variable starts from is mostly not what it holds later."""
    if obj is UNBOUND or obj is None:
        return 4 + (obj is UNBOUND)
    key = number_key(obj)
    return 0 if key is None else 1 if key[2] is Kind.SCALAR else 2 if key[2] is Kind.NUMBER else 3


def _raise_unbound(*_: Any) -> None:
    raise unbound()


Unbound = type("unbound", (), dict.fromkeys([*OPERATORS, "__getattr__"], _raise_unbound))
