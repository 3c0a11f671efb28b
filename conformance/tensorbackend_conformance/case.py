"""One check of a backend, which needs no test runner."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

import tensorbackend as tb
from tensorbackend.program.dtypes import NAMES


class Lacks(Exception):
    """The backend has not got what a case is about, which is neither a pass nor a failure."""


@dataclass(frozen=True)
class Case:
    """`check` yields a line for each fault that it finds. `dtype` is None if the case is about no one dtype."""

    area: str
    dtype: str | None
    topic: str
    check: Callable[[tb.Context], Iterable[str]]

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.area, self.dtype, self.topic))).replace(" ", "_")

    def run(self, backend: str | tb.Backend | tb.Context) -> None:
        """Raises `Lacks`, or one `AssertionError` with every fault."""
        context = backend if isinstance(backend, tb.Context) else tb.Context(backend)
        if self.dtype is not None and self.dtype not in dtypes_of(context):
            raise Lacks(f"the backend has no {self.dtype}")
        with context, np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", tb.FallbackWarning)
            warnings.simplefilter("error", tb.DegenerateSpectrumWarning)
            faults = list(self.check(context))
        if faults:
            raise AssertionError("\n".join(faults))


def dtypes_of(context: tb.Context) -> set[str]:
    return {name for name in NAMES if hasattr(context._backend.namespace, name)}


def require_kernels(context: tb.Context) -> None:
    if context._engine is None:
        raise Lacks("the backend has no generated kernels")


def download(context: tb.Context, array: Any) -> np.ndarray:
    """A result, which must be the backend's own array, on the host."""
    if not context._backend.owns(array):
        raise TypeError(f"expected an array of the {context._backend.name} backend, but got a {type(array).__name__}")
    return context._backend.to_host(array)


def interpreted(program: tb.Program, *operands: Any, backend: tb.Context) -> Any:
    return tb.interpret(program, *operands, backend=backend)


def compiled(program: tb.Program, *operands: Any, backend: tb.Context) -> Any:
    return tb.compile(program)(*operands, backend=backend)


MODES = (interpreted, compiled)


def specs_like(arrays: Iterable[np.ndarray]) -> list[tb.Spec]:
    """With symbolic sizes, as users' programs have. Axes of equal length share a symbol."""
    return [tb.Spec(x.dtype, [1 if length == 1 else f"n{length}" for length in x.shape]) for x in arrays]


def described(error: Exception) -> str:
    return f"raised {type(error).__name__}: {error}"


def unraised(wanted: type[Exception], action: Callable[[], object]) -> Iterable[str]:
    """A fault, unless `action` raises `wanted`."""
    try:
        action()
    except wanted:
        return
    except Exception as error:
        yield f"should raise {wanted.__name__}, but {described(error)}"
    else:
        yield f"should raise {wanted.__name__}, but did not"
