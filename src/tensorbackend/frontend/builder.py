"""The two ways to make a program: by hand, and from a function."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbackend.errors import DTypeError, ShapeError, TensorBackendError
from tensorbackend.frontend import followed
from tensorbackend.program.dtypes import UnsupportedDTypeError, as_dtype
from tensorbackend.program.program import Program, frozen
from tensorbackend.program.sizes import Size, symbols_of
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import choose_context, to_host
from tensorbackend.tracing import nested
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.convert import as_array
from tensorbackend.tracing.direct import BUILDING
from tensorbackend.tracing.symint import public
from tensorbackend.tracing.trace import Trace, check_alive


class ProgramBuilder:
    """Builds a program step by step. Its values are arrays: use operators, `np.*` and `array_api` on them."""

    def __init__(self) -> None:
        self._trace = Trace()
        BUILDING.add(id(self))
        self._close = weakref.finalize(self, BUILDING.discard, id(self))

    def input(self, spec: Spec) -> Array:
        """The next input. Axes with one name have one length."""
        if not isinstance(spec, Spec):
            raise DTypeError(f"an input is declared by a Spec, not by {type(spec).__name__}")
        check_alive(self._trace)
        self._trace.names.update(symbol.name for symbol in symbols_of(spec.shape))
        return wrap(self._trace.input(spec))

    def bind(self, value: Array, array: Any) -> None:
        """Give an input a default: a snapshot of `array`, kept outside the program's structure."""
        if type(value) is not Array or value._storage.value.trace is None:
            raise DTypeError(f"bind takes one of this builder's inputs, not {type(value).__name__}")
        held = self._trace.adopt(value._value)
        if held.number not in self._trace.recorder.inputs:
            raise TensorBackendError(f"only an input can be bound, and this {held.spec} is computed")
        data = to_host(array._copy() if hasattr(array, "_copy") else array)
        if type(array) in (bool, int, float, complex) and np.result_type(held.spec.dtype, array) == held.spec.dtype:
            data = data.astype(held.spec.dtype)
        problem = f"cannot bind {data.dtype}{list(data.shape)} to an input of {held.spec}"
        if as_dtype(data.dtype) != held.spec.dtype:
            raise DTypeError(problem)
        lengths: dict[Any, int] = {}
        if data.ndim != held.spec.ndim or any(
            (lengths.setdefault(extent, length) if isinstance(extent, Size) else extent) != length
            for extent, length in zip(held.spec.shape, data.shape, strict=True)
        ):
            raise ShapeError(problem)
        self._trace.recorder.bindings[held.number] = frozen(data)

    def finish(self, outputs: Any) -> Program:
        """The program that gives `outputs`: an array, or any nesting of them. The builder is then closed."""
        program = _freeze(self._trace, outputs)
        self._trace.open = False
        self._close()
        return program


def trace(f: Callable[..., Any], *specs_or_arrays: Any) -> Program:
    """The program that `f` computes, for arguments like these, which may be nested.

    Example arrays give symbolic sizes, and let `f` look at sizes and data; what it saw is then checked on each run.
    Python floats and ints are inputs too. Arrays that `f` reaches by itself become bindings, as they are now.
    A program is pure: `f` may write to its arguments, but only what it returns is kept.
    """
    leaves, nesting = nested.flatten(specs_or_arrays)
    specs = [leaf for leaf in leaves if type(leaf) is Spec]
    tracing = Trace(None if specs else choose_context(leaves))
    tracing.names.update(symbol.name for spec in specs for symbol in symbols_of(spec.shape))
    with tracing.active():
        outputs = followed(f)(*nesting.unflatten([_argument(tracing, leaf) for leaf in leaves]))
        if tracing.refusal is not None:
            raise tracing.refusal
        return _freeze(tracing, outputs)


def _argument(tracing: Trace, leaf: Any) -> Any:
    if type(leaf) is Spec:
        return wrap(tracing.input(leaf))
    if type(leaf) is int:
        return public(tracing.size_input(leaf).size, tracing)
    _refuse_sparse(leaf, "an argument", "Pass its arrays, and make the matrix inside")
    if type(leaf) is bool or not (hasattr(leaf, "dtype") or type(leaf) in (float, complex)):
        raise DTypeError(
            f"trace takes specs, arrays, floats and ints, not {type(leaf).__name__}. "
            "Fix other arguments with functools.partial."
        )
    kind = (
        Kind.NUMBER if type(leaf) in (float, complex) else Kind.SCALAR if isinstance(leaf, np.generic) else Kind.ARRAY
    )
    if tracing.context is not None:
        return wrap(tracing.example_input(tracing.context.asarray(leaf)), kind)
    example = to_host(leaf)
    return wrap(tracing.input(Spec(example.dtype, [tracing.new_symbol(n).size for n in example.shape])), kind)


def _refuse_sparse(leaf: Any, role: str, advice: str) -> None:
    kind = getattr(nested.state_of(leaf), "kind", type(leaf))
    if "scipy.sparse" in kind.__module__:
        raise UnsupportedDTypeError(
            f"a program takes and gives dense arrays, but {role} is a sparse {kind.__name__}. {advice}, or use jit."
        )


def _freeze(tracing: Trace, outputs: Any) -> Program:
    leaves, nesting = nested.flatten(outputs)
    for leaf in leaves:
        _refuse_sparse(leaf, "a result", "Return `.toarray()`, or its arrays, such as `.data`")
    values = [tracing.adopt(as_array(leaf)._value).number for leaf in leaves]
    check_alive(tracing)
    tracing.guard_view_guesses()
    return tracing.recorder.freeze(values, nesting)
