"""Diagonal and copy tensors, and contractions of them as contractions of their payloads."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from tensorbackend.einsum.equation import Label, Term, equation_for, require_numpy_labels, split_arguments
from tensorbackend.einsum.operands import LabelSizes
from tensorbackend.errors import DTypeError, ShapeError
from tensorbackend.program.dtypes import as_dtype
from tensorbackend.program.sizes import Shape
from tensorbackend.program.spec import MAX_RANK, Spec
from tensorbackend.runtime.context import choose_context, owner_of_array
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.layout import trace_for
from tensorbackend.tracing.symint import extent_of, holds
from tensorbackend.tracing.trace import CURRENT, Trace


@dataclass(frozen=True, eq=False, init=False, repr=False)
class StructuredTensor:
    """A tensor that is zero wherever axes of one class disagree, and that holds only the rest.

    Axis `i` is the payload's axis `axis_classes[i]`: `StructuredTensor(s, (0, 0))` is a diagonal matrix. The payload is
    not copied. `einsum` contracts it without making it dense, and its gradient has the same classes.
    """

    payload: Any
    _classes: bytes
    """Unlike ints, bytes are constants to `jit`."""

    _static_fields: ClassVar[tuple[str, ...]] = ("_classes",)

    def __new__(cls, payload: Any, axis_classes: Iterable[int]) -> StructuredTensor:
        if is_structured(payload):
            raise DTypeError("a payload is an array, not another StructuredTensor")
        payload = _as_array(payload)
        if isinstance(payload.dtype, np.dtype):
            as_dtype(payload.dtype)
        return unchecked(payload, checked_classes(axis_classes, payload.ndim))

    @property
    def axis_classes(self) -> tuple[int, ...]:
        return tuple(self._classes)

    @property
    def shape(self) -> tuple[int, ...]:
        lengths = self.payload.shape
        return tuple([lengths[axis] for axis in self._classes])

    @property
    def ndim(self) -> int:
        return len(self._classes)

    @property
    def dtype(self) -> Any:
        return self.payload.dtype

    def to_dense(self) -> Any:
        """A new array of the payload's library, with all the zeros."""
        payload, classes = self.payload, self.axis_classes
        xp = payload.__array_namespace__() if type(payload) is Array else choose_context([payload])._xp
        order = tuple(dict.fromkeys(classes))
        if len(order) == len(classes):
            return xp.asarray(xp.permute_dims(payload, order), copy=True)

        def along(x: Any, axes: Iterable[int]) -> Any:
            return x[tuple([slice(None) if axis in axes else None for axis in range(len(classes))])]

        agree = True
        for axis, number in enumerate(classes):
            if (first := classes.index(number)) != axis:
                places = xp.arange(payload.shape[number], device=payload.device)
                agree = agree & (along(places, [first]) == along(places, [axis]))
        spread = along(xp.permute_dims(payload, order), list(map(classes.index, order)))
        return xp.where(agree, spread, xp.zeros((), dtype=payload.dtype, device=payload.device))

    def _with_payload(self, payload: Any) -> StructuredTensor:
        return self if payload is self.payload else unchecked(payload, self._classes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a StructuredTensor cannot be made dense without a copy")
        return np.asarray(self.to_dense(), dtype)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """NumPy's other functions get dense arrays."""
        if function is np.einsum:
            return as_numpy_einsum(function, args, **kwargs)
        args, kwargs = nested.mapped(lambda x: x.to_dense() if is_structured(x) else x, (args, kwargs))
        return function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return StructuredTensor, (self.payload, self.axis_classes)

    def __repr__(self) -> str:
        return f"StructuredTensor({self.payload!r}, {self.axis_classes})"


def is_structured(x: Any) -> bool:
    """Also of a shadow."""
    return getattr(nested.state_of(x), "kind", type(x)) is StructuredTensor


def unchecked(payload: Any, classes: Iterable[int]) -> StructuredTensor:
    return nested.instance(StructuredTensor, {"payload": payload, "_classes": bytes(classes)})


def checked_classes(axis_classes: Any, rank: int | None = None) -> tuple[int, ...]:
    """They must name each axis of a payload of that rank, or with None of some rank."""
    try:
        given = list(axis_classes)
        classes = tuple([operator.index(number) for number in given if not isinstance(number, bool)])
    except TypeError:
        given, classes = [axis_classes], ()
    if len(classes) != len(given):
        raise DTypeError(f"axis_classes is a sequence of ints, such as (0, 0), but got {axis_classes!r}")
    rank = len(set(classes)) if rank is None else rank
    if set(classes) != set(range(rank)):
        raise ShapeError(f"axis_classes must name each of the payload's {rank} axes and no other, but got {classes}")
    if len(classes) > MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} axes, but axis_classes has {len(classes)}")
    return classes


def through_payloads(
    contract: Callable[..., Any], terms: Sequence[Term], output: Term | None, given: Sequence[Any]
) -> Any:
    """A contraction with structured operands. `contract` takes one of arrays, each followed by its labels.

    Labels on axes of one class must agree, so they become one label. If that repeats in the output, the result is
    structured.
    """
    arrays = [x.payload if is_structured(x) else _as_array(x) for x in given]
    classes = [x._classes if is_structured(x) else range(a.ndim) for x, a in zip(given, arrays, strict=True)]
    shapes = [tuple([extent_of(x.shape[axis]) for axis in each]) for x, each in zip(arrays, classes, strict=True)]
    trace = trace_for(*[x for x in arrays if type(x) is Array])
    *inner, outer = (_relabelled.__wrapped__ if trace else _relabelled)(
        tuple(terms), output, tuple(classes), tuple(shapes), tuple([x.dtype for x in arrays]), trace
    )
    kept = list(dict.fromkeys(outer))
    result = contract(*[item for pair in zip(arrays, inner, strict=True) for item in pair], kept)
    return result if len(kept) == len(outer) else unchecked(result, map(kept.index, outer))


@lru_cache(maxsize=256)
def _relabelled(
    terms: Sequence[Term],
    output: Term | None,
    classes: Sequence[Sequence[int]],
    shapes: Sequence[Shape],
    dtypes: Sequence[Any],
    trace: Trace | None,
) -> list[list[int]]:
    """The labels of each payload, and then of the output."""
    equation = equation_for(terms, output, list(map(len, shapes)))
    sizes = LabelSizes(equation, shapes, dtypes, trace).sizes
    leaders: dict[Label, Label] = {}

    def leader(label: Label) -> Label:
        while (above := leaders.get(label, label)) != label:
            leaders[label] = leaders.get(above, above)  # Halving the way keeps long chains cheap.
            label = leaders[label]
        return label

    firsts = []
    for term, shape, each in zip(equation.terms, shapes, classes, strict=True):
        first: dict[int, Label] = {}
        for label, extent, axis in zip(term, shape, each, strict=True):
            # An axis that broadcasts has the index 0 whatever its label's is, so it ties that to nothing.
            own = label if holds(extent == sizes[label], trace, "einsum") else object()
            leaders[leader(own)] = leader(first.setdefault(axis, own))
        firsts.append([first[axis] for axis in range(len(first))])
    numbers: dict[Label, int] = {}
    return [[numbers.setdefault(leader(label), len(numbers)) for label in term] for term in (*firsts, equation.output)]


def as_numpy_einsum(einsum: Callable[..., Any], arguments: Sequence[Any], **options: Any) -> Any:
    """`np.einsum` with structured operands, by an `einsum` like it for arrays."""
    terms, output, given = split_arguments(arguments)
    require_numpy_labels([*terms, output or ()], isinstance(arguments[0], str))
    if is_structured(out := options.pop("out", None)):
        raise DTypeError("einsum's out must be an array, not a StructuredTensor")
    result = through_payloads(lambda *plain: einsum(*plain, **options), terms, output, given)
    if out is None:
        return result
    dense = result.to_dense() if is_structured(result) else result
    return einsum(dense, [...], [...], out=out, casting=options.get("casting", "safe"))


def _as_array(x: Any) -> Any:
    if type(x) in (np.ndarray, Array, Spec) or (owner_of_array(x) is not None and not isinstance(x, np.generic)):
        return x
    return np.asarray(x) if CURRENT.get() is None else as_array(x)
