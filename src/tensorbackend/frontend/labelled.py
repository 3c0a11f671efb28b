"""xarray's objects as arguments and results of a derivative, which is taken of their data and gets their labels."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple, Self

from tensorbackend.errors import DTypeError
from tensorbackend.frontend import calls
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.nested import Template, state_of
from tensorbackend.tracing.trace import CURRENT


def is_labelled(obj: Any) -> bool:
    if (xarray := sys.modules.get("xarray")) is None:
        return False
    return issubclass(getattr(state_of(obj), "kind", type(obj)), xarray.DataArray | xarray.Dataset | xarray.Variable)


def unlabelled(obj: Any) -> Any:
    """The data of a `DataArray`. Anything else is left as it is."""
    return obj.data if is_labelled(obj) and not _is_dataset(obj) else obj


def _is_dataset(obj: Any) -> bool:
    return isinstance(obj, Mapping)


class Labels(NamedTuple):
    like: Any
    dims: dict[Hashable, tuple[Hashable, ...]]
    """Of each variable of floats in a `Dataset`, by its name. A `DataArray` is one variable, named None."""

    @classmethod
    def of(cls, obj: Any) -> tuple[list[Any], Labels]:
        variables = _asked(_variables, obj)
        like = _asked(_shallow_copy, obj)  # The function may change its argument.
        return [data for _, _, data in variables], cls(like, {name: tuple(dims) for name, dims, _ in variables})

    def around(self, arrays: list[Any]) -> Any:
        """The blocks of a Jacobian have more axes than there are labels, and stay bare."""
        if all(type(x) is Array and x.ndim == len(dims) for x, dims in zip(arrays, self.dims.values(), strict=True)):
            return _asked(_with_data, self.like, tuple(zip(self.dims, arrays, strict=True)))
        return arrays[0] if None in self.dims else dict(zip(self.dims, arrays, strict=True))

    def data_of(self, other: Any) -> list[Any]:
        """Of a tangent or a cotangent, which may be bare, or have its dimensions in another order."""
        if other is None:
            return [None] * len(self.dims)
        if None not in self.dims and not (isinstance(other, Mapping) and all(name in other for name in self.dims)):
            raise DTypeError(f"a tangent or a cotangent of this Dataset must have the variables {list(self.dims)}")
        parts = [(other if name is None else other[name], dims) for name, dims in self.dims.items()]
        return [part.transpose(*dims).data if is_labelled(part) else part for part, dims in parts]


class LabelledTemplate(Template):
    """Has holes for the data of xarray's objects too. Their `Labels` are among what is fixed."""

    __slots__ = ()

    @classmethod
    def of(cls, tree: Any, is_hole: Callable[[Any], bool]) -> tuple[list[Any], Self]:
        found, template = Template.of(tree, lambda leaf: is_labelled(leaf) or is_hole(leaf))
        holes, fixed = [], dict(template.fixed)
        for place, leaf in zip(template._holes(list(range(template.nesting.num_leaves))), found, strict=True):
            if is_labelled(leaf):
                arrays, fixed[place] = Labels.of(leaf)
                holes += arrays
            else:
                holes.append(leaf)
        return holes, cls(template.nesting, fixed)

    def filled(self, values: Iterable[Any]) -> Any:
        given = iter(values)

        def leaf(place: int) -> Any:
            if place not in self.fixed:
                return next(given)
            kept = self.fixed[place]
            return kept.around(list(islice(given, len(kept.dims)))) if type(kept) is Labels else kept

        return self.nesting.unflatten([leaf(place) for place in range(self.nesting.num_leaves)])

    def leaves_of(self, tree: Any, what: str) -> list[Any]:
        return self._spread(nested.leaves_like(self.nesting, tree, what), Labels.data_of)

    def names(self, root: str) -> list[str]:
        names = [accessor.codify(root) for accessor in self.nesting.accessors()]
        return self._spread(names, lambda labels, name: [name] * len(labels.dims))

    def _spread(self, items: list[Any], spread: Callable[[Labels, Any], list[Any]]) -> list[Any]:
        holes = []
        for place, item in enumerate(items):
            if place not in self.fixed:
                holes.append(item)
            elif type(labels := self.fixed[place]) is Labels:
                holes += spread(labels, item)
        return holes


class Copy:
    """One that a function gets in the place of the caller's object, to which its changes must be made too."""

    def __init__(self, given: Any, own: Any) -> None:
        self.given, self.own, self._before = given, own, _keeping(_shallow_copy, given)

    def write_back(self) -> None:
        _keeping(_repeat_changes, self.given, self._before, self.own)


def _asked(function: Callable[..., Any], obj: Any, *args: Any) -> Any:
    """It is one outside call, unless that would lose a derivative."""
    capture, state = CURRENT.get().root.frontend, state_of(obj)  # type: ignore[union-attr]
    if state is not None and state.capture is not capture:
        obj = capture.root(state.capture.plain.real(obj))  # A pullback has kept it from an earlier trace.
    call = calls.Call(function, (obj, *args), {}, f"xarray.{obj.__class__.__name__}.copy")
    return function(obj, *args) if capture.objection(call) else calls.outside(capture, call)


def _keeping(function: Callable[..., Any], *args: Any) -> Any:
    capture = CURRENT.get().root.frontend  # type: ignore[union-attr]
    call = calls.Call(function, args, {}, f"xarray.{args[0].__class__.__name__}.copy", holds=True)
    return calls.outside(capture, call)


def _variables(obj: Any) -> tuple[tuple[Hashable, tuple[Hashable, ...], Any], ...]:
    if not _is_dataset(obj):
        return ((None, obj.dims, obj.data),)
    variables = [(name, obj.variables[name]) for name in obj.data_vars]
    return tuple([(name, x.dims, x.data) for name, x in variables if x.dtype.kind in "fc"])


def _with_data(obj: Any, arrays: tuple[tuple[Hashable, Any], ...]) -> Any:
    if not _is_dataset(obj):
        return obj.copy(deep=False, data=arrays[0][1])
    return obj.copy(deep=False, data={name: obj.variables[name].data for name in obj.data_vars} | dict(arrays))


def _shallow_copy(obj: Any) -> Any:
    return obj.copy(deep=False)


def _repeat_changes(given: Any, before: Any, after: Any) -> None:
    """Do to `given` what has turned `before` into `after`. Writes to the data's elements have been repeated already."""
    for part in ("coords", "data_vars"):
        old, new = getattr(before, part, {}), getattr(after, part, {})
        target = given.coords if part == "coords" and hasattr(given, part) else given
        for name in old.keys() - new.keys():
            del target[name]
        for name in new:
            if name in old and _hold_the_same(old[name], new[name]):
                _repeat_metadata(target[name].variable, old[name].variable, new[name].variable)
            else:
                target[name] = new[name].variable
    _repeat_metadata(given, before, after)
    if not _is_dataset(given) and not _hold_the_same(before, after):
        given.data = after.data
    if hasattr(type(given), "name") and after.name != before.name:
        given.name = after.name


def _hold_the_same(first: Any, second: Any) -> bool:
    first, second = (getattr(x, "variable", x) for x in (first, second))
    return first.dtype == second.dtype and first.equals(second)


def _repeat_metadata(given: Any, before: Any, after: Any) -> None:
    """In place, since the caller may hold these dicts."""
    for part in ("attrs", "encoding"):
        target, old, new = (getattr(x, part) for x in (given, before, after))
        for key in old.keys() - new.keys():
            target.pop(key, None)
        target.update({key: value for key, value in new.items() if key not in old or value is not old[key]})
