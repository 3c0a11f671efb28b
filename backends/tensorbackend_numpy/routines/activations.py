"""A loaded routine, the state of each call of it, and the services that it asks of Python."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorbackend.kernels.routine import FRAME, Repeat, Routine, Start, walk
from tensorbackend.ops.control import HOST
from tensorbackend_numpy.native.c_runtime import yield_core
from tensorbackend_numpy.native.ir import WORD
from tensorbackend_numpy.native.table import address_of
from tensorbackend_numpy.random import exported
from tensorbackend_numpy.random.generators import Streams
from tensorbackend_numpy.routines.costs import is_innermost
from tensorbackend_numpy.routines.launches import Launcher
from tensorbackend_numpy.routines.parallel import generators_of, routine_module
from tensorbackend_numpy.routines.state import LaunchSite, Service, State
from tensorbackend_numpy.routines.support import support
from tensorbackend_numpy.runs import Run, Runner

_BYTE = np.dtype(np.uint8)
_NOTHING = np.empty(0, _BYTE)
# An activation keeps arrays up to this size for the next call.
_SMALL_BYTES = 1 << 14
_TABLES_KEPT = 16
_FEW_LAUNCHES = 5

_Entry = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)


class LoadedRoutine:
    def __init__(
        self, routine: Routine, runner: Runner, allocate: Callable[..., np.ndarray], on_build: Callable[[], None]
    ) -> None:
        self.routine, self.runner, self.allocate, self.on_build = routine, runner, allocate, on_build
        self.state = [0] * (State.END + 2 * len(routine.memories))
        self.state[State.WORKERS], self.state[State.ARRAY_COUNT] = runner.workers.address, len(routine.memories)
        self.generators = generators_of(routine)
        self.state[State.MAY_POLL] = not (routine.has_savepoints or self.generators)
        self.launchers: dict[int, Launcher] = {}
        """By their words."""
        for start in walk(routine.body):
            if isinstance(start, Start):
                word = len(self.state)
                self.launchers[word] = Launcher(start, word, runner.kernels, runner.processor, on_build)
                self.state += self.launchers[word].words
        module = routine_module(
            routine, {id(launcher.start): launcher for launcher in self.launchers.values()}, runner.processor
        )
        imports = support().addresses | exported.imports(module) | {"yield_core": yield_core()}
        # Optimising the code between many launches takes longer than it ever saves.
        loops = [statement for statement in walk(routine.body) if isinstance(statement, Repeat)]
        is_plain = len(self.launchers) <= _FEW_LAUNCHES or any(map(is_innermost, loops))
        self._code = runner.kernels.routine(str(module), imports, is_plain, on_build)
        self.enter = _Entry(self._code.addresses["routine"])


class NativeActivation:
    """Implements `Activation`."""

    def __init__(self, loaded: LoadedRoutine) -> None:
        routine = loaded.routine
        self._loaded, self._state = loaded, array("q", loaded.state)
        self._address, self._arguments = address_of(self._state), slice(1, 1 + routine.arguments)
        self._no_arguments = [_NOTHING] * routine.arguments
        self.frame = np.zeros(routine.frame_words, np.int64)
        self.arrays: list[np.ndarray] = [_NOTHING] * len(routine.memories)
        self.arrays[FRAME] = self.frame
        self._large: set[int] = set()
        self._tables: dict[int, dict[bytes, tuple[array[int], Run]]] = {word: {} for word in loaded.launchers}
        self._latest: dict[int, Run] = {}

    def hold(self, position: int, array: np.ndarray) -> None:
        self.arrays[position], self._state[State.END + 2 * position + 1] = array, array.nbytes
        if array.nbytes > _SMALL_BYTES or array.base is not None or position < self._arguments.stop:
            self._large.add(position)

    def take(self, position: int, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
        held = self.arrays[position]
        result: np.ndarray = np.ndarray(shape, dtype, held)
        # A small one stays, which spares the next call asking for it. Of a large one most should be in use.
        return result if position in self._large and 2 * result.nbytes >= held.nbytes else result.copy()

    def _drop(self, position: int) -> None:
        self._state[State.END + 2 * position + 1], self.arrays[position] = 0, _NOTHING

    def reset(self) -> None:
        while self._large:
            self._drop(self._large.pop())
        self.arrays[self._arguments] = self._no_arguments

    def run(self, arguments: Sequence[np.ndarray], answer: Callable[[int], Any]) -> None:
        self.arrays[self._arguments] = arguments
        if self._loaded.generators:
            streams = Streams([HOST.get()[position] for position in self._loaded.generators])
            self._state[State.STREAMS], self._state[State.LOCKS] = streams.addresses
        self._loaded.enter(self._address, self.arrays, partial(self._serve, answer))

    def _serve(self, answer: Callable[[int], Any]) -> None:
        service, first, second, third = self._state[State.SERVICE : State.THIRD + 1]
        if service == Service.REQUEST:
            answer(first)
        elif service == Service.GROW:
            self._grow(first, second, third)
        elif service == Service.ZEROS:
            self._drop(first)
            self.hold(first, np.zeros(second, _BYTE))
        elif service == Service.TABLE:
            self._make_table((first - self._address) // WORD, second)
        elif service == Service.ATTEND:
            self._latest[(first - self._address) // WORD].attend()
        else:
            self._loaded.runner.workers.start()

    def _grow(self, position: int, size: int, kept: int) -> None:
        # An array that has grown will grow again.
        size = max(size, self.arrays[position].nbytes * (4 if kept else 3) // 2)
        if not kept:
            self._drop(position)
        new = self._loaded.allocate((size,), _BYTE)
        if kept:
            new[:kept] = self.arrays[position].reshape(-1).view(_BYTE)[:kept]
        self.hold(position, new)

    def _make_table(self, word: int, numbers: int) -> None:
        loaded, state, tables = self._loaded, self._state, self._tables[word]
        key = ctypes.string_at(numbers, WORD * state[word + LaunchSite.KEY_LENGTH])
        state[word + LaunchSite.TABLE] = 0
        if key not in tables:
            if len(tables) >= _TABLES_KEPT:
                tables.clear()
            words, runner = array("q", key), loaded.runner
            tables[key] = (
                words,
                Run([loaded.launchers[word].work(words)], runner.workers, runner.processor, loaded.on_build),
            )
        words, self._latest[word] = tables[key]
        state[word + LaunchSite.KEY], state[word + LaunchSite.TABLE] = (
            address_of(words),
            address_of(self._latest[word].table),
        )
