"""From sizes to the launches and products of a run. Every new size waits for this, so it is written out as Python."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tensorbackend.compiler.places import LAZY_ZERO_BYTES, Buffer
from tensorbackend.compiler.plan import KernelStep, Operand, ProductStep, Run
from tensorbackend.kernels.launch import Launch, Product, Window
from tensorbackend.program.dtypes import DTYPES, DType
from tensorbackend.program.sizes import Extent, Shape, Size, Symbol, symbols_of
from tensorbackend.program.source import Source, as_tuple
from tensorbackend.program.spec import MAX_RANK, Spec, check_addressable
from tensorbackend.runtime.arena import Block, pack

Allocation = tuple[tuple[int, ...], DType, bool]
"""A shape, a dtype, and whether the array must come filled with zeros."""
Launcher = Callable[[Mapping[Symbol, int]], tuple[list[Allocation], list[Launch | Product]]]
"""Gives the buffers that a run makes, then its arena if it needs one; and the steps that have something to do."""

_BYTE = DTYPES["uint8"]
_new_tuple = tuple.__new__


def launcher(run: Run) -> Launcher:
    return _Writer(run).function()


class Sliding(NamedTuple):
    """A run in which only the positions of some windows change, as a counter's rows do. It is prepared just once."""

    run: Run
    shifted: tuple[Buffer, ...]
    """Those that it is given once more for each such window, after the others."""
    offsets: Callable[[Mapping[Symbol, int]], tuple[int, ...]]
    launcher: Launcher


def sliding(run: Run, changing: Collection[Symbol]) -> Sliding | None:
    """None if those sizes change more than that."""
    twins: dict[tuple[Buffer, Extent], Buffer] = {}

    def at_start(operand: Operand) -> Operand:
        is_given = operand.buffer in run.given and operand.buffer.origin != "host"
        if not is_given or symbols_of([operand.offset]).isdisjoint(changing):
            return operand
        return Operand(twins.setdefault(operand[:2], replace(operand.buffer)), 0, operand.strides)

    steps = tuple([step._replace(operands=tuple(map(at_start, step.operands))) for step in run.steps])
    steady = run._replace(steps=steps, given=(*run.given, *twins.values()))
    if not symbols_of(extents_of(steady)).isdisjoint(changing):
        return None
    source = Source()
    offsets = source.function(["sizes"], source.sizes([offset * buffer.dtype.itemsize for buffer, offset in twins]))
    return Sliding(run, tuple([buffer for buffer, _ in twins]), offsets, launcher(steady))


def extents_of(run: Run) -> list[Extent]:
    extents = [extent for life in run.made + run.scratch for extent in life.buffer.shape]
    for step in run.steps:
        extents += step.extents + step.params if isinstance(step, KernelStep) else step.shape
        for operand in step.operands + (() if isinstance(step, KernelStep) else step.if_empty.operands):
            extents += (operand.offset, *operand.strides)
    return extents


def shape_checker(specs: Iterable[Spec]) -> Callable[[Mapping[Symbol, int]], None]:
    """Refuses sizes for which one of `specs` could not be an array."""
    source = Source()
    for spec in specs:
        _check(source, spec.shape, spec.dtype)
    return source.function(["sizes"])


def checked(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    check_addressable(list(shape), dtype, shape, "run")
    return shape


def _check(source: Source, shape: Shape, dtype: DType) -> None:
    size = "*".join([*(f"({source.size(extent)} or 1)" for extent in shape), str(dtype.itemsize)])
    is_suspect = "True" if len(shape) > MAX_RANK else f"{size} > {sys.maxsize}"
    source.lines.append(f"if {is_suspect}: {source.name(checked)}({source.sizes(shape)}, {source.name(dtype)})")


class _Writer:
    def __init__(self, run: Run) -> None:
        self.run, self.source = run, Source()
        named = [*run.given, *[life.buffer for life in run.made]]
        self.homes = {buffer: (str(number), "0") for number, buffer in enumerate(named)}
        """Expressions for the array that holds each buffer, and for its offset there."""

    def function(self) -> Launcher:
        run, source = self.run, self.source
        for shape, dtype in dict.fromkeys((life.buffer.shape, life.buffer.dtype) for life in run.made + run.scratch):
            _check(source, shape, dtype)
        source.lines.append("allocations, steps, scratch, made = [], [], [], []")
        skips = {}
        for buffer, first, _ in run.made:
            is_lazy = "False"
            if buffer.starts_zero:
                is_lazy = skips[first] = f"{self._bytes(buffer.shape, buffer.dtype)} >= {LAZY_ZERO_BYTES}"
            allocation = as_tuple([source.sizes(buffer.shape), source.name(buffer.dtype), is_lazy])
            source.lines.append(f"allocations.append({allocation})")
        if run.scratch:
            self._pack()
        for index, step in enumerate(run.steps):
            condition = f"if not {skips[index]}: " if index in skips else ""
            source.lines.append(f"{condition}steps.append({self._step(step)})")
        return source.function(["sizes"], "allocations, list(filter(None, steps))")

    def _pack(self) -> None:
        run, source = self.run, self.source
        for blocks, lives in ("scratch", run.scratch), ("made", run.made):
            for buffer, first, last in lives:
                block = self._new(
                    Block,
                    self._bytes(buffer.shape, buffer.dtype),
                    0 if blocks == "made" and buffer.starts_zero else first,
                    last,
                )
                source.lines.append(f"{blocks}.append({block})")
        source.lines.append(f"homes = {source.name(_homes)}({len(run.given)}, scratch, made, allocations)")
        for number, life in enumerate(run.scratch):
            self.homes[life.buffer] = f"home{number}", f"start{number}"
            source.lines.append(f"home{number}, start{number} = homes[{number}]")

    def _new(self, kind: type, *fields: object) -> str:
        """A named tuple, without the Python call that its own constructor is."""
        return f"{self.source.name(_new_tuple)}({self.source.name(kind)}, {as_tuple(map(str, fields))})"

    def _bytes(self, factors: Iterable[Extent], dtype: DType) -> str:
        return "*".join([*map(self.source.size, factors), str(dtype.itemsize)])

    def _window(self, operand: Operand) -> str:
        (home, start), dtype = self.homes[operand.buffer], operand.buffer.dtype
        offset = start if operand.offset == 0 else f"{start} + {self._bytes([operand.offset], dtype)}"
        return self._new(Window, home, offset, as_tuple([self._bytes([stride], dtype) for stride in operand.strides]))

    def _step(self, step: KernelStep | ProductStep) -> str:
        source, windows = self.source, list(map(self._window, step.operands))
        if isinstance(step, KernelStep):
            fields = source.name(step.kernel), source.sizes(step.extents), as_tuple(windows), source.sizes(step.params)
            work, needed = self._new(Launch, *fields), [step.extents[axis] for axis in step.kernel.rows]
        else:
            dtype, needed = repr(step.operands[0].buffer.dtype.name), list(step.shape)
            work = self._new(Product, dtype, source.sizes(needed[:-3]), *map(source.size, needed[-3:]), *windows)
        may_be_zero = dict.fromkeys(source.size(extent) for extent in needed if isinstance(extent, Size) or extent == 0)
        if not may_be_zero:
            return work
        otherwise = isinstance(step, ProductStep) and self._step(step.if_empty)
        return f"({work} if {' and '.join(may_be_zero)} else {otherwise})"


def _homes(given: int, scratch: list[Block], made: list[Block], allocations: list[Allocation]) -> list[tuple[int, int]]:
    """Where each block of `scratch` lies. Adds the arena to `allocations` if it is used."""
    found, size = pack(scratch, made)
    if len(made) in [home for home, _ in found]:
        allocations.append((checked((size,), _BYTE), _BYTE, False))
    return [(given + home, offset) for home, offset in found]
