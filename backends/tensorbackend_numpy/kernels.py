"""An engine's kernels: the variants that have been built of each, and which one a launch gets.

The first launch of a kernel decides what is built, and one of the variants built then is right for any sizes. Later
launches choose among them. Only `improve` builds more.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from tensorbackend.kernels.form import Kernel, Loop, walk
from tensorbackend.kernels.launch import Launch
from tensorbackend_numpy.codegen.choice import MOST_ROWS, best_walks, instruction_count, scatter_of
from tensorbackend_numpy.codegen.emit import kernel_module
from tensorbackend_numpy.codegen.nests import Schedule, rows_of
from tensorbackend_numpy.codegen.speculation import with_chain_products
from tensorbackend_numpy.codegen.stash import stash
from tensorbackend_numpy.codegen.unroll import Unrolled, unroll
from tensorbackend_numpy.native.machine import LOCK, Code, Processor, host
from tensorbackend_numpy.native.table import Grid
from tensorbackend_numpy.tiling import Tiler
from tensorbackend_numpy.transposing import Tiled, can_tile, dense_accesses, transposes

# The sizes of a launch with fewer instructions than this say little about those to come.
_SMALL_WORK = 200_000
_TYPICAL_EXTENT = 256
_TINY_EXTENT = 16
_MOST_UNROLLED_STATEMENTS = 500
# Another variant is built only if it needs at most this share of the instructions.
_WORTHWHILE = 0.7


class Nested:
    """The kernel as plain nested loops, with some tiny extents written out if `unrolled` is given."""

    def __init__(
        self, kernel: Kernel, extents: Sequence[int], processor: Processor, unrolled: Unrolled | None = None
    ) -> None:
        kernel = stash(kernel if unrolled is None else unrolled.kernel)
        self.schedule = Schedule(kernel, best_walks(kernel, extents, processor))
        self._rows, self._processor, self._unrolled = rows_of(kernel), processor, unrolled
        # Without tiles, a transpose misses the cache at every element.
        self._penalty = 4 if can_tile(kernel) and transposes(kernel) else 1

    def cost(self, launch: Launch) -> float:
        """Roughly how many instructions it takes: infinitely many if it cannot run the launch."""
        if self._unrolled is not None and not self._unrolled.fits(launch):
            return float("inf")
        count = instruction_count(self._rows, self.schedule.walks, launch.extents, self._processor)
        return count * self._penalty

    def bind(self, function: int) -> Callable[[Launch], list[Grid]]:
        steps, unrolled = Tiler(self.schedule, function, self._processor).steps, self._unrolled
        return steps if unrolled is None else lambda launch: steps(unrolled.launch(launch))


Variant = Nested | Tiled


def general_variant(kernel: Kernel, processor: Processor) -> Variant:
    """The variant for sizes that are not known."""
    if can_tile(kernel) and (transposes(kernel) or len(kernel.rows) > MOST_ROWS):
        return Tiled(kernel, dense_accesses(kernel), processor)
    return Nested(kernel, [_TYPICAL_EXTENT] * kernel.axis_count, processor)


def general_source(kernel: Kernel) -> str:
    """LLVM IR for the host."""
    return str(kernel_module(general_variant(with_chain_products(kernel), host()).schedule, host()))


def _variants_for(kernel: Kernel, launch: Launch, processor: Processor) -> list[Variant]:
    """The best variant that takes any sizes, and then one for these tiny extents if that is much better."""
    variants: list[Variant] = [Nested(kernel, launch.extents, processor)]
    if can_tile(kernel):
        variants = [
            min(*variants, Tiled(kernel, dense_accesses(kernel, launch), processor), key=lambda x: x.cost(launch))
        ]
    shortest_first = sorted(range(kernel.axis_count), key=launch.extents.__getitem__)
    # A tiny row may take the room that a loop needs, and what is loaded inside a loop cannot be kept for later rows.
    loops_first = sorted(shortest_first, key=kernel.rows.__contains__)
    first, second = (_tiny_extents(kernel, launch.extents, axes) for axes in (shortest_first, loops_first))
    if first and scatter_of(kernel) is None:
        choices = [first] if first == second else [first, second]
        specials = [Nested(kernel, launch.extents, processor, unroll(kernel, tiny)) for tiny in choices]
        special = min(specials, key=lambda x: x.cost(launch))
        if special.cost(launch) < _WORTHWHILE * variants[0].cost(launch):
            variants.append(special)
    return variants


def _tiny_extents(kernel: Kernel, extents: Sequence[int], axes: Sequence[int]) -> dict[int, int]:
    """Which of `axes` to unroll: the earlier ones, while the code stays small and unrolled sums stay short."""
    loops = [statement.axes for statement in walk(kernel.body) if isinstance(statement, Loop)]
    chosen: dict[int, int] = {}
    for axis in axes:
        if not 0 < extents[axis] <= _TINY_EXTENT:
            continue
        trial = chosen | {axis: extents[axis]}
        statements = sum(prod(trial.get(each, 1) for each in axes) for axes in kernel.varies.values())
        stores = prod(trial.get(each, 1) for each in kernel.rows)
        longest_sum = max((prod(trial.get(each, 1) for each in axes) for axes in loops), default=1)
        if statements <= _MOST_UNROLLED_STATEMENTS and max(stores, longest_sum) <= _TINY_EXTENT:
            chosen = trial
    return chosen


class _Built(NamedTuple):
    variant: Variant
    code: Code
    steps: Callable[[Launch], list[Grid]]


class CompiledKernel:
    def __init__(self, kernel: Kernel, processor: Processor, loader: _Loader) -> None:
        self._kernel, self._processor, self._loader = with_chain_products(kernel), processor, loader
        self._built: list[_Built] = []
        self._best: dict[Schedule, _Built] = {}
        self._tilers: dict[tuple[int | None, ...], tuple[Tiler, Code]] = {}

    def steps(self, launch: Launch, on_build: Callable[[], None]) -> list[Grid]:
        """Valid as long as this object lives."""
        built = self._built or self._build_first(launch, on_build)
        best = built[0] if len(built) == 1 else min(built, key=lambda each: each.variant.cost(launch))
        return best.steps(launch)

    def steps_of_best(self, launch: Launch, on_build: Callable[[], None]) -> list[Grid]:
        """As `steps`, but by the best variant for this launch, whatever others have been built."""
        best = _variants_for(self._kernel, launch, self._processor)[-1]
        with LOCK:
            self._best.setdefault(best.schedule, built := self._build(best, on_build))
        return built.steps(launch)

    def tiler(self, known: tuple[int | None, ...], on_build: Callable[[], None]) -> Tiler:
        """A variant in plain loops, which a routine can call by itself. `known` has the extents that are constants."""
        with LOCK:
            if known not in self._tilers:
                extents = [_TYPICAL_EXTENT if extent is None else extent for extent in known]
                built = self._build(variant := Nested(self._kernel, extents, self._processor), on_build)
                self._built = self._built or [built]
                self._tilers[known] = (
                    Tiler(variant.schedule, built.code.addresses["kernel"], self._processor),
                    built.code,
                )
            return self._tilers[known][0]

    def _build_first(self, launch: Launch, on_build: Callable[[], None]) -> list[_Built]:
        """Make sure of a variant that is right for any sizes."""
        with LOCK:
            if not self._built:
                if rows_of(self._kernel).work(launch.extents) < _SMALL_WORK:
                    variants = [general_variant(self._kernel, self._processor)]
                else:
                    variants = _variants_for(self._kernel, launch, self._processor)
                self._built = [self._build(variant, on_build) for variant in variants]
            return self._built

    def improve(self, launch: Launch, on_build: Callable[[], None]) -> None:
        """Build a variant for these sizes if it is much better than those built."""
        with LOCK:
            best = _variants_for(self._kernel, launch, self._processor)[-1]
            if best.cost(launch) < _WORTHWHILE * min(built.variant.cost(launch) for built in self._built):
                self._built = [*self._built, self._build(best, on_build)]

    def _build(self, variant: Variant, on_build: Callable[[], None]) -> _Built:
        code = self._loader.load(variant.schedule, self._processor, on_build)
        return _Built(variant, code, variant.bind(code.addresses["kernel"]))


class KernelCache:
    """Keeps a kernel's code as long as anything holds an equal `Kernel`. `on_drop` is called when some is freed."""

    def __init__(self, processor: Processor, on_drop: Callable[[], None]) -> None:
        self._processor, self._on_drop = processor, on_drop
        self._loader = _Loader()
        self._by_content: weakref.WeakValueDictionary[Kernel, CompiledKernel] = weakref.WeakValueDictionary()
        # Equal kernels take long to compare, and each of them must keep the code alive.
        self._by_identity: dict[int, tuple[CompiledKernel, weakref.ref[Kernel]]] = {}

    def __len__(self) -> int:
        return len(self._by_content)

    @property
    def compiles(self) -> int:
        return self._loader.compiles

    def get(self, kernel: Kernel) -> CompiledKernel:
        entry = self._by_identity.get(id(kernel))
        return entry[0] if entry is not None else self._add(kernel)

    def routine(self, source: str, imports: Mapping[str, int], is_plain: bool, on_build: Callable[[], None]) -> Code:
        with LOCK:
            return self._loader.load_routine(source, imports, is_plain, self._processor, on_build)

    def _add(self, kernel: Kernel) -> CompiledKernel:
        with LOCK:
            compiled = self._by_content.get(kernel)
            if compiled is None:
                copy = dataclasses.replace(kernel)  # The original must be free to die.
                compiled = self._by_content[copy] = CompiledKernel(copy, self._processor, self._loader)
                weakref.finalize(compiled, self._on_drop).atexit = False
            cache, key = weakref.ref(self), id(kernel)

            def forget(_: object) -> None:
                if (self := cache()) is not None:
                    self._by_identity.pop(key, None)

            self._by_identity[key] = compiled, weakref.ref(kernel, forget)
            return compiled

    def clear(self) -> None:
        with LOCK:
            self._by_identity.clear()
            self._by_content.clear()


class _Loader:
    """Machine code by schedule, which different kernels may have in common, and by the text of a routine."""

    def __init__(self) -> None:
        self._loaded: weakref.WeakValueDictionary[Schedule | str, Code] = weakref.WeakValueDictionary()
        self.compiles = 0

    def load(self, schedule: Schedule, processor: Processor, on_build: Callable[[], None]) -> Code:
        code = self._loaded.get(schedule)
        if code is None:
            source, count = str(kernel_module(schedule, processor)), partial(self._count, on_build)
            code = self._loaded[schedule] = Code(source, processor, ("kernel",), on_build=count)
        return code

    def load_routine(
        self,
        source: str,
        imports: Mapping[str, int],
        is_plain: bool,
        processor: Processor,
        on_build: Callable[[], None],
    ) -> Code:
        code = self._loaded.get(source)
        if code is None:
            count = partial(self._count, on_build)
            code = self._loaded[source] = Code(source, processor, ("routine",), imports, count, is_plain=is_plain)
        return code

    def _count(self, on_build: Callable[[], None]) -> None:
        self.compiles += 1
        on_build()
