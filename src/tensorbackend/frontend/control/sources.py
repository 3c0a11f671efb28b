"""What a `for` can go through without being unrolled: anything with a length, and an item for each number."""

from __future__ import annotations

import builtins
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.frontend.control.growing import Growing
from tensorbackend.program.sizes import Extent, Relation, product
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.nested import is_undecided, state_of
from tensorbackend.tracing.regions import Region
from tensorbackend.tracing.symint import SymInt, extent_of, holds, public
from tensorbackend.tracing.trace import CURRENT, current


class Recipe(NamedTuple):
    """A call that has been put off. Making it while tracing may tie the trace to this length."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Source:
    length: Extent | None
    """None if it never ends. Less than 0 counts as 0."""
    item: Callable[[Any], Any]
    recipe: Any
    """For what the user's expression gives, or that itself."""
    parts: tuple[Any, ...]
    """The objects that its items come from."""
    may_roll: bool = True
    """Not if its items are Python's own objects, each with a type of its own."""


def recipe_of(iterable: Any) -> Any:
    return iterable.recipe if type(iterable) is Source else iterable


def real(iterable: Any) -> Any:
    recipe = recipe_of(iterable)
    return recipe.function(*map(real, recipe.args), **recipe.kwargs) if type(recipe) is Recipe else recipe


def items_from(source: Source, start: int) -> Iterator[Any]:
    """Once Python has taken over."""
    whole = real(source)
    return iter(whole[start:]) if type(whole) is range else itertools.islice(whole, start, None)


def rough_length(part: Any) -> int:
    state = state_of(part)
    if state is None or state.place is None:
        return len(part) if isinstance(part, list | tuple | str) and state is None else sys.maxsize
    return state.capture.watch.look(state.place, len)


def source_of(obj: Any) -> Source | None:
    if type(obj) is Source:
        return obj
    if type(obj) is range:
        return Source(max(-((obj.start - obj.stop) // obj.step), 0), partial(_stepped, obj.start, obj.step), obj, ())
    if type(obj) is Array and obj.ndim:
        return Source(obj._spec.shape[0], lambda turn: obj[turn], obj, (obj,))
    if type(state := state_of(obj)) is Growing:
        return Source(state.length, lambda turn: obj[turn], obj, (obj,))
    if (state is None and isinstance(obj, list | tuple | str)) or getattr(state, "kind", None) is list:
        return Source(None, lambda turn: obj[turn], obj, (obj,), may_roll=False)
    return None


def made_by(function: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `call`, which stands for the real `function`, gives; as a source, if that is one that we know."""
    if function is itertools.product:  # It copies its arguments first, which matters if the loop writes to them.
        args = tuple([x.copy() if type(x) is Array and x.ndim == 1 else x for x in args])
    recipe = Recipe(call, tuple(map(recipe_of, args)), kwargs)
    make = next((make for known, make in _MAKERS if known is function), None)
    try:
        found = make and make(*args, **kwargs)
    except TypeError:
        found = None  # The real one says what is wrong.
    if not found:
        return real(recipe)
    length, item, inner = found
    parts = tuple([part for each in inner for part in each.parts])
    return Source(length, item, recipe, parts, all(each.may_roll for each in inner))


_Made = tuple[Extent | None, Callable[[Any], Any], list[Source]] | None


def _is_integer(x: Any) -> bool:
    if is_undecided(x):
        return all(_is_integer(each) for _, each in state_of(x).alternatives)
    if type(x) is Array:
        return x._kind is not Kind.ARRAY and x.dtype.kind in "iu"
    return type(x) in (int, SymInt) or (state_of(x) is None and isinstance(x, np.integer))


def _stepped(start: Any, step: Any, turn: Any) -> Any:
    return start + step * turn


def _range(*args: Any) -> _Made:
    if not 1 <= len(args) <= 3 or not all(map(_is_integer, args)):
        return None
    start, stop, step = map(extent_of, (0, *args, 1) if len(args) == 1 else (*args, 1)[:3])
    trace = current()
    is_forward = step > 0 if isinstance(step, int) else trace.guards._decide(step > 0, "the sign of a step")
    if is_forward is None and holds(step != 0, trace, "the step of a range"):
        sign = trace.guards._extreme("max", trace.guards._extreme("min", step, 1), -1)
        return (stop - start + step - sign) // step, partial(_stepped, public(start), public(step)), []
    if not is_forward and not holds(step < 0, trace, "the sign of a step"):
        return None
    length = (stop - start + step - 1) // step if is_forward else (start - stop - step - 1) // -step
    if isinstance(step, int):
        return length, partial(_stepped, public(start), step), []
    return length, partial(_stepped_towards, public(start), public(step), stop, bool(is_forward)), []


def _stepped_towards(start: Any, step: Any, stop: Extent, is_forward: bool, turn: Any) -> Any:
    """That the item lies before `stop` does not follow from the counter's bound by adding and subtracting."""
    item, region = start + step * turn, CURRENT.get()
    if isinstance(region, Region) and type(item) is SymInt and region.counter in item._extent.symbols:
        fact = item._extent < stop if is_forward else item._extent > stop
        if isinstance(fact, Relation):
            region.assume(fact)
    return item


def _count(start: Any = 0, step: Any = 1) -> _Made:
    return (
        (None, partial(_stepped, start, step), [])
        if type(start) in (int, SymInt) and type(step) in (int, SymInt)
        else None
    )


def _sources(args: tuple[Any, ...]) -> list[Source]:
    found = list(map(source_of, args))
    if None in found:
        raise TypeError
    return found  # type: ignore[return-value]


def _enumerate(iterable: Any, start: Any = 0) -> _Made:
    (inner,) = _sources((iterable,))
    return (
        (inner.length, lambda turn: (start + turn, inner.item(turn)), [inner]) if type(start) in (int, SymInt) else None
    )


def _zip(*iterables: Any, strict: bool = False) -> _Made:
    inner, trace = _sources(iterables), current()
    lengths = [_counted(each.length) for each in inner if each.length is not None]
    if not inner or (strict and len(lengths) < len(inner)):
        return None
    length = lengths[0] if lengths else None
    for other in lengths[1:]:
        assert length is not None
        if strict and not holds(length == other, trace, "zip"):
            return None
        length = trace.guards._extreme("min", length, other)
    return length, lambda turn: tuple([each.item(turn) for each in inner]), inner


def _reversed(sequence: Any, /) -> _Made:
    (inner,) = _sources((sequence,))
    if not inner.may_roll:
        return None, inner.item, [inner]
    if inner.length is None or (type(sequence) is Source and type(inner.item) is not partial):
        return None  # Of the sources that calls make, only a range is a sequence.
    last = public(inner.length - 1)
    return inner.length, lambda turn: inner.item(last - turn), [inner]


def _product(*iterables: Any, repeat: int = 1) -> _Made:
    inner = _sources(iterables) * repeat
    if not all(each.may_roll for each in inner):
        return None, tuple, inner
    if any(
        each.length is None or (type(x) is Source and each.parts) for each, x in zip(inner, iterables, strict=False)
    ):
        return None
    lengths = [_counted(each.length) for each in inner]  # type: ignore[arg-type]
    sizes = list(map(public, lengths))

    def item(turn: Any) -> tuple[Any, ...]:
        found = []
        for each, size in zip(inner[:0:-1], sizes[:0:-1], strict=True):
            turn, place = divmod(turn, size)
            found.append(each.item(place))
        return (*[each.item(turn) for each in inner[:1]], *found[::-1])

    return product(lengths), item, inner


def _ndindex(*shape: Any) -> _Made:
    shape = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
    trace = CURRENT.get()
    if not all(_is_integer(n) and holds(extent_of(n) >= 0, trace) for n in shape):
        return None
    return _product(*[Source(extent_of(n), partial(_stepped, 0, 1), None, ()) for n in shape])


def _ndenumerate(array: Any) -> _Made:
    if type(array) is not Array or (made := _ndindex(array.shape)) is None:
        return None
    length, index, _ = made
    return length, lambda turn: (where := index(turn), array[where]), [Source(None, index, None, (array,))]


def _counted(length: Extent) -> Extent:
    return current().guards._extreme("max", length, 0)


_MAKERS: list[tuple[Any, Callable[..., _Made]]] = [
    (builtins.range, _range),
    (builtins.enumerate, _enumerate),
    (builtins.zip, _zip),
    (builtins.reversed, _reversed),
    (itertools.count, _count),
    (itertools.product, _product),
    (np.ndindex, _ndindex),
    (np.ndenumerate, _ndenumerate),
]
