"""One op at a time by a generated kernel, for the ops that CuPy lacks or gets differently from NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from typing import Any

from tensorbackend.kernels.form import Access, Combine, Kernel, Let, Load, Statement, Store
from tensorbackend.kernels.launch import Launch, Window
from tensorbackend.kernels.scalars import Complex, Element, Scalar, storage
from tensorbackend.ops.elementwise import Elementwise
from tensorbackend.program.dtypes import INT64, DType
from tensorbackend_cupy.engine import CudaEngine
from tensorbackend_cupy.kernels.scatter import HalfKernel
from tensorbackend_cupy.library import Library


class SingleOps:
    """Operands are made contiguous first, so that each op has one kernel for a dtype. Runs on the current device."""

    def __init__(self, library: Library) -> None:
        self._cupy = library.cupy
        self._engine_on = cache(lambda device: CudaEngine(library, device))

    def elementwise(self, op: Elementwise, *arrays: Any) -> Any:
        """`op`, which must fuse, on arrays of one shape."""
        dtypes = tuple(array.dtype for array in arrays)
        return self._map(_op_kernel(op, dtypes), op.result_dtype(*dtypes), arrays)

    def formula(self, function: Callable[..., Element], *arrays: Any) -> Any:
        """A function of elements, on arrays that have the shape and dtype of its result. Its kernel is cached."""
        dtype = arrays[0].dtype
        return self._map(_formula_kernel(function, dtype, len(arrays)), dtype, arrays)

    def _map(self, kernel: Kernel, dtype: DType, arrays: Sequence[Any]) -> Any:
        result = self._cupy.empty(arrays[0].shape, dtype)
        buffers = [*map(self._cupy.ascontiguousarray, arrays), result]
        self._run(kernel, (result.size,), buffers, [(each.itemsize,) for each in buffers])
        return result

    def gather(self, x: Any, *indices: Any) -> Any:
        picked = self._cupy.empty(indices[0].shape + x.shape[len(indices) :], x.dtype)
        self._index(_gather_kernel(x.dtype, len(indices)), x, picked, indices)
        return picked

    def scatter(self, base: Any, new: Any, *indices: Any, combine: Combine | None) -> Any:
        base = self._cupy.ascontiguousarray(base)
        self._index(_scatter_kernel(base.dtype, len(indices), combine), base, new, indices)
        return base

    def _index(self, kernel: Kernel, whole: Any, picked: Any, indices: Sequence[Any]) -> None:
        size, inner = whole.itemsize, prod(whole.shape[len(indices) :])
        buffers = [self._cupy.ascontiguousarray(array) for array in (*indices, whole, picked)]
        strides = [*[(INT64.itemsize,)] * len(indices), (size,), (inner * size, size)]
        self._run(kernel, (indices[0].size, inner), buffers, strides, (*whole.shape[: len(indices)], inner))

    def _run(
        self,
        kernel: Kernel,
        extents: tuple[int, ...],
        buffers: Sequence[Any],
        strides: Sequence[tuple[int, ...]],
        params: tuple[int, ...] = (),
    ) -> None:
        if 0 not in extents:
            windows = tuple(Window(number, 0, each) for number, each in enumerate(strides))
            engine = self._engine_on(self._cupy.cuda.runtime.getDevice())
            engine.prepare([Launch(kernel, extents, windows, params)], lambda: None)(*buffers)


class _Body:
    """The statements of a kernel without loops. Its accesses are contiguous along its last axis."""

    def __init__(self, accesses: Sequence[tuple[DType, tuple[int, ...]]]) -> None:
        self._accesses = tuple(Access(*storage(dtype), axes) for dtype, axes in accesses)
        self._statements: list[Statement] = []
        self._value_count = 0

    def let(self, dtype: str, op: str, operands: tuple[int, ...] = (), literal: int = 0) -> int:
        (number,) = self._new_values(1)
        self._statements.append(Let(number, dtype, op, operands, literal))
        return number

    def load(self, access: int, offset: int | None = None, mask: int | None = None) -> Element:
        dtype, parts = self._accesses[access][:2]
        numbers = self._new_values(parts)
        self._statements.append(Load(numbers, access, offset, mask))
        scalars = [Scalar(self, number, dtype) for number in numbers]
        return Complex(*scalars) if parts == 2 else scalars[0]

    def store(
        self,
        access: int,
        element: Element,
        offset: int | None = None,
        mask: int | None = None,
        combine: Combine | None = None,
    ) -> None:
        parts = element if isinstance(element, Complex) else (element,)
        self._statements.append(Store(access, tuple(part.number for part in parts), offset, mask, combine))

    def kernel(self, axis_count: int, param_count: int = 0, kind: type[Kernel] = Kernel) -> Kernel:
        last = axis_count - 1
        accesses = tuple(each._replace(contiguous=last) if last in each.axes else each for each in self._accesses)
        return kind(axis_count, tuple(range(axis_count)), accesses, param_count, tuple(self._statements))

    def _new_values(self, count: int) -> tuple[int, ...]:
        self._value_count += count
        return tuple(range(self._value_count - count, self._value_count))


@cache
def _op_kernel(op: Elementwise, dtypes: tuple[DType, ...]) -> Kernel:
    return _elementwise_kernel(partial(op.element, dtypes), dtypes, op.result_dtype(*dtypes))


@cache
def _formula_kernel(function: Callable[..., Element], dtype: DType, arity: int) -> Kernel:
    return _elementwise_kernel(function, (dtype,) * arity, dtype)


def _elementwise_kernel(function: Callable[..., Element], dtypes: tuple[DType, ...], result: DType) -> Kernel:
    body = _Body([(dtype, (0,)) for dtype in (*dtypes, result)])
    body.store(len(dtypes), function(*map(body.load, range(len(dtypes)))))
    return body.kernel(1)


@cache
def _gather_kernel(dtype: DType, rank: int) -> Kernel:
    body, offset, mask = _indexing(dtype, rank)
    body.store(rank + 1, body.load(rank, offset, mask))
    return body.kernel(2, rank + 1)


@cache
def _scatter_kernel(dtype: DType, rank: int, combine: Combine | None) -> Kernel:
    body, offset, mask = _indexing(dtype, rank)
    body.store(rank, body.load(rank + 1), offset, mask, combine=combine)
    return body.kernel(2, rank + 1, HalfKernel if combine and dtype == "float16" else Kernel)


def _indexing(dtype: DType, rank: int) -> tuple[_Body, int, int]:
    """A body that has found the offset of a pick, and whether it is inside.

    Axis 0 numbers the picks and axis 1 the elements of each. The accesses are the indices, the whole array and the
    picks; the parameters are the indexed extents and the size of a pick.
    """
    body = _Body([*[(INT64, (0,))] * rank, (dtype, (1,)), (dtype, (0, 1))])
    *extents, inner = (Scalar(body, body.let("int64", "param", (), number), "int64") for number in range(rank + 1))
    offset, inside = inner.constant(0), inner.constant(True, "bool")
    for number, extent in enumerate(extents):
        index = body.load(number)
        assert isinstance(index, Scalar)
        offset, inside = offset * extent + index, inside & (index >= 0) & (index < extent)
    return body, (offset * inner).number, inside.number
