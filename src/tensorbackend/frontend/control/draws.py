"""Calls of NumPy's generators in a loop or a branch. Each becomes one `Draw`, and a savepoint straight after it.

Python can take over at any savepoint, and would draw again what was drawn since. So all checks come before the draw.
"""

from __future__ import annotations

import inspect
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.frontend import calls
from tensorbackend.ops.indexing import Gather
from tensorbackend.ops.random import Draw, Owner, throwaway
from tensorbackend.program.dtypes import INT64, as_dtype
from tensorbackend.program.sizes import Extent, Shape, product
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import as_array, cast, iota
from tensorbackend.tracing.layout import arranged, broadcast_to, copy, is_contiguous, join_shapes, normal_axis
from tensorbackend.tracing.nested import is_undecided, leaves, state_of
from tensorbackend.tracing.numbers import as_number
from tensorbackend.tracing.sides import on_side
from tensorbackend.tracing.symint import SymInt, extent_of, holds, public, shape_of
from tensorbackend.tracing.trace import current, refuse
from tensorbackend.tracing.views import reshaped

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

_OWNERS: tuple[Owner, ...] = ("Generator", "RandomState")
# `random_integers` warns, in the name of its caller.
_NO_DRAWS = ("bit_generator", "bytes", "get_state", "random_integers", "seed", "set_state", "spawn")
_OPTIONS = ("axis", "check_valid", "dtype", "endpoint", "method", "replace", "shuffle", "tol")
_BY_LENGTHS = {"rand": "random_sample", "randn": "standard_normal"}
_EXAMPLES = {"low": 0, "high": 1, "left": 0, "right": 3, "p": 0.5, "nsample": 1}
"""Parameters that every distribution accepts. For any other name, 2 will do."""
_VECTORS: dict[str, dict[str, Any]] = {
    "dirichlet": {"alpha": [1.0]},
    "multinomial": {"pvals": [1.0]},
    "multivariate_hypergeometric": {"colors": [1]},
    "multivariate_normal": {"mean": [0.0], "cov": [[1.0]]},
}
"""Examples of the parameters that have axes of their own. Each draw is as long as the first."""


def draw(capture: Capture, call: calls.Call) -> Any:
    """What `call` gives at this point of each turn. NotImplemented if it is no draw."""
    if not capture.flow.may_have_effects or (found := _recognised(capture, call)) is None:
        return NotImplemented
    if (undecided := next(filter(is_undecided, leaves((call.args, call.kwargs), opens=False)), None)) is not None:
        return state_of(undecided).split(
            lambda *args, **kwargs: calls.outside(capture, call._replace(args=args, kwargs=kwargs)),
            call.args,
            call.kwargs,
            is_deep=True,
        )
    generator, owner, method, args = found
    capture.flow.note_effect()
    if generator not in capture.hosted:
        capture.hosted.append(generator)
    nodes = current().recorder.nodes
    first = len(nodes)
    result = _Drawer(capture, capture.hosted.index(generator), owner).call(method, args, call.kwargs)
    drawn = next(at for at in range(first, len(nodes)) if isinstance(nodes[at].op, Draw))
    if any(node.op._checks for node in nodes[drawn:]):
        raise refuse(f"{call.name} is called in a loop, and what it does with the numbers drawn may fail")
    if not (capture.flow.save() or capture.flow.note_unsaved_draw()):
        raise refuse(f"{call.name} is called from code that Python could not go on in")
    if capture.trace.sides is not None and type(result) is Array:
        result._storage.value = on_side(result._storage.value, "host")
    return result


def _recognised(capture: Capture, call: calls.Call) -> tuple[str, Owner, str, tuple[Any, ...]] | None:
    """The variable that holds the generator, its class, the method and its arguments. All that is demanded."""
    watch, place = capture.watch, getattr(state_of(call.function), "place", None)
    if place is None or not call.name.startswith("numpy.random.") or (found := watch.look(place, _method)) is None:
        return None
    owner, method = found
    kind = getattr(np.random, owner)
    if method in ("ranf", "sample"):
        watch.same_object(place, getattr(np.random.mtrand, method))
        return watch.constant(np.random.mtrand._rand), owner, "random_sample", call.args
    watch.same_object(place, vars(kind)[method])
    # NumPy's methods call each other, so those of a subclass may do anything.
    state = state_of(call.args[0]) if call.args else None
    if state is None or state.kind is not kind or state.place is None:
        return None
    return state.place.name, owner, method, call.args[1:]


def _method(function: Any) -> tuple[Owner, str] | None:
    """The class and the name of a method that draws."""
    name = getattr(function, "__name__", "_")
    if name in ("ranf", "sample"):
        return ("RandomState", name) if function is getattr(np.random.mtrand, name) else None
    owners = () if name.startswith("_") or name in _NO_DRAWS else _OWNERS
    return next(((owner, name) for owner in owners if function is vars(getattr(np.random, owner)).get(name)), None)


@cache
def _signature(owner: Owner, method: str) -> inspect.Signature:
    return inspect.signature(getattr(throwaway(owner), method))


class _Drawer:
    def __init__(self, capture: Capture, position: int, owner: Owner) -> None:
        self._capture, self._position, self._owner = capture, position, owner

    def call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if method in _BY_LENGTHS and not kwargs:
            method, args = _BY_LENGTHS[method], (args or None,)
        elif (self._owner, method) == ("RandomState", "random"):
            method = "random_sample"
        bound = _signature(self._owner, method).bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        size, out = given.pop("size", None), given.pop("out", None)
        size = None if size is None else shape_of(size if state_of(size) is None else list(size))
        options = {name: self._option(name, given.pop(name)) for name in _OPTIONS if name in given}
        if method == "choice":
            return self._choice(given["a"], given["p"], size, options)
        if method in ("permutation", "shuffle"):
            return (self._shuffle if method == "shuffle" else self._permutation)(given["x"], options.get("axis", 0))
        if method == "permuted":
            return self._permuted(given["x"], out, options)
        if "high" in given and given["high"] is None and method != "uniform":
            given = {"low": 0, "high": given["low"]}
        if out is not None:
            return self._into(out, method, given, size, options)
        return self._distribution(method, given, size, options)

    def _option(self, name: str, value: Any) -> Any:
        value = int(value) if type(value) is SymInt else value
        if type(value) is Array or not self._capture.is_constant(value := self._capture.payload(value)):
            raise refuse(f"the {name} of a random draw in a loop must be a constant")
        return value

    def _record(
        self, method: str, given: dict[str, Any], options: dict[str, Any], size: Shape | None, shape: Shape, dtype: Any
    ) -> Array:
        constants = {name: x for name, x in given.items() if type(x) in (int, float)}
        operands = {name: as_array(x) for name, x in given.items() if name not in constants}
        numbers = [name for name in operands if given[name].__class__ in (int, float, bool)]
        constants |= {name: np.dtype(x) if name == "dtype" else x for name, x in options.items()}
        fields = tuple(operands), tuple(numbers), tuple(constants.items()), size, shape, as_dtype(dtype)
        return wrap(apply(Draw(self._position, self._owner, method, *fields), *[x._value for x in operands.values()]))

    def _like(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Something of the type that the method gives."""
        return getattr(throwaway(self._owner), method)(*args, **kwargs)

    # Distributions.

    def _distribution(self, method: str, given: dict[str, Any], size: Shape | None, options: dict[str, Any]) -> Any:
        vectors = _VECTORS.get(method, {})
        arrays = {name: as_array(x) for name, x in given.items() if type(x) not in (int, float)}
        if any(name not in arrays or arrays[name].ndim < np.ndim(example) for name, example in vectors.items()):
            raise refuse(f"{method} is given a parameter with too few axes")
        batches = [x._spec.shape[: x.ndim - np.ndim(vectors.get(name, 0))] for name, x in arrays.items()]
        shape = join_shapes(batches, current(), method) if size is None else size
        if shape is None:
            raise refuse(f"the parameters of {method} cannot be broadcast together")
        is_single = size is None and not shape
        examples = {name: vectors.get(name, _EXAMPLES.get(name, 2)) for name in given}
        several = self._like(method, **examples, **options, size=1)
        like = self._like(method, **examples, **options) if is_single else several
        if vectors:
            shape = (*shape, arrays[next(iter(vectors))]._spec.shape[-1])
        else:
            given = given | {name: broadcast_to(x, shape, method) for name, x in arrays.items() if x.ndim}
        return _as_given(self._record(method, given, options, size, shape, several.dtype), like)

    def _into(self, out: Any, method: str, given: dict[str, Any], size: Shape | None, options: dict[str, Any]) -> Any:
        _require_writable(out, method)
        is_alike = size is None or (
            len(size) == out.ndim and all(holds(a == b, current()) for a, b in zip(size, out._spec.shape, strict=True))
        )
        # Numbers go to memory in the order in which they come.
        target = out if is_contiguous(out) or given else arranged(out, range(out.ndim)[::-1])
        if not is_alike or not is_contiguous(target) or out.dtype != np.dtype(options["dtype"]):
            raise refuse(f"the `out` of {method} has the wrong shape, layout or dtype")
        target._write(self._distribution(method, given, target._spec.shape, options)._value)
        return out

    # Picking from an array. Only the indices are drawn, so its elements stay where they are.

    def _choice(self, a: Any, p: Any, size: Shape | None, options: dict[str, Any]) -> Any:
        population, axis = as_array(a), options.pop("axis", 0)
        if population.ndim > 1 and self._owner == "RandomState":
            raise refuse("RandomState.choice needs a 1-dimensional array")
        axis = normal_axis(axis, population.ndim) if population.ndim else 0
        count = public(population._spec.shape[axis] if population.ndim else extent_of(a))
        like = self._like("choice", 1, size=None if size is None else 1)
        dtype, shape = np.asarray(like).dtype, size or ()
        if p is None and options["replace"]:
            method = "integers" if self._owner == "Generator" else "randint"
            indices = self._record(method, {"low": 0, "high": count}, {}, size, shape, dtype)
        elif p is None and self._owner == "RandomState":
            indices = self._first_of_order(extent_of(count), shape)
        else:
            indices = self._record(
                "choice", {"a": count, **({} if p is None else {"p": p})}, options, size, shape, dtype
            )
        if not population.ndim:
            return _as_given(indices, like)
        picked = _picked(population, indices, axis)
        if size is None and not picked.ndim:
            return wrap(picked._value, Kind.SCALAR)
        return copy(picked, tuple(range(picked.ndim))) if axis else picked

    def _order(self, count: Extent) -> Array:
        return self._record("permutation", {"x": public(count)}, {}, None, (count,), self._like("permutation", 1).dtype)

    def _first_of_order(self, count: Extent, shape: Shape) -> Array:
        trace = current()
        if not (all(holds(length >= 0, trace) for length in shape) and holds(product(shape) <= count, trace)):
            raise refuse("cannot choose that many without replacement")
        return _picked(self._order(count), wrap(reshaped(iota(product(shape))._value, shape)), 0)

    def _permutation(self, x: Any, axis: Any) -> Array:
        array = as_array(x)
        if array.ndim:
            axis = normal_axis(axis, array.ndim)
            return _picked(array, self._order(array._spec.shape[axis]), axis)
        if array._kind is Kind.ARRAY or array.dtype != INT64:
            raise refuse(f"a permutation in a loop must be of an array, an int or an int64, not of {array._spec}")
        return self._order(extent_of(x))

    def _shuffle(self, x: Any, axis: Any) -> None:
        _require_writable(x, "shuffle")
        axis = normal_axis(axis, x.ndim)
        # NumPy draws nothing for rows that are empty.
        if x.ndim > 1 and not holds(product(x._spec.shape) >= 1, current(), "shuffle"):
            raise refuse("an empty array is shuffled in a loop")
        x._write(self._permutation(x, axis)._value)

    def _permuted(self, x: Any, out: Any, options: dict[str, Any]) -> Any:
        x = as_array(x)
        if out is not None:
            _require_writable(out, "permuted")
        like = x if out is None else out
        if not x.ndim or like._spec != x._spec or (x.ndim > 1 and not is_contiguous(like)):
            raise refuse("`permuted` in a loop needs arrays in C order, of one shape and dtype")
        result = self._record("permuted", {"x": x}, options, None, x._spec.shape, x.dtype)
        if out is not None:
            out._write(result._value)
        return result if out is None else out


def _as_given(x: Array, like: Any) -> Any:
    if isinstance(like, np.ndarray):
        return x
    scalar = wrap(x._value, Kind.SCALAR)
    return scalar if isinstance(like, np.generic) else as_number(scalar)


def _picked(x: Array, indices: Array, axis: int) -> Array:
    """As `take`, for indices that need no check."""
    others, count = [other for other in range(x.ndim) if other != axis], indices.ndim
    rows = wrap(apply(Gather(), arranged(x, [axis, *others])._value, cast(indices, INT64)._value))
    if not axis:
        return rows
    return arranged(rows, [*range(count, count + axis), *range(count), *range(count + axis, rows.ndim)])


def _require_writable(x: Any, method: str) -> None:
    if type(x) is not Array or x._kind is not Kind.ARRAY or not x._writeable:
        raise refuse(f"in a loop, {method} can write only to an array, and one that is not read-only")
