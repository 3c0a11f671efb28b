"""Does for a routine what takes Python: library calls, and making the errors that it leaves with."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np

from tensorbackend.compiler.routines.plan import FrameArray, Request
from tensorbackend.kernels.routine import Activation
from tensorbackend.ops.control import HOST, Callback, Savepoint
from tensorbackend.ops.views import copy_of
from tensorbackend.program.op import is_builtin
from tensorbackend.program.payload import size_resolver, with_sizes
from tensorbackend.program.regions import Interrupted
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.source import Source
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.interpreter import run_node
from tensorbackend.runtime.stages import adopted

_SIZES_KEPT = 32


class Exchange:
    """The frame of an activation as Python reads and writes it. It keeps no context alive."""

    def __init__(self, activation: Activation, requests: tuple[Request, ...], context: Context) -> None:
        assert context._engine is not None
        self.activation, self.words = activation, activation.frame.data.cast("B").cast("q")
        self._requests, self._engine, self._xp = requests, context._engine, context._xp
        self._answers: dict[int, Callable[[Context], None]] = {}

    def in_frame(self, array: FrameArray) -> np.ndarray:
        assert array.shape is not None
        return np.ndarray(array.shape, array.dtype, self.activation.frame, array.word * self.words.itemsize)

    def _getter(self, array: FrameArray) -> Callable[[], np.ndarray]:
        if array.shape is not None:
            return self.in_frame(array).copy
        (dtype, word, ndim, _), arrays, view = array, self.activation.arrays, self._engine.view
        words = self.words[word : word + 2 + 2 * ndim]

        def get() -> np.ndarray:
            numbers = tuple(words)
            return view(arrays[numbers[0]], dtype, numbers[1], numbers[2 : 2 + ndim], numbers[2 + ndim :])

        return get

    def _operands(self, request: Request) -> list[np.ndarray]:
        return [self._getter(array)() for array in request.operands]

    def _sizes(self, request: Request) -> dict[Symbol, int]:
        return dict(zip(request.symbols, self.words[request.word :], strict=False))

    def fail(self, number: int) -> NoReturn:
        request = self._requests[number]
        run_node(request.node, request.specs, self._xp, self._operands(request), self._sizes(request))
        raise AssertionError(f"{request.node.op} failed in a routine alone")

    def interruption(self, number: int) -> Interrupted:
        request = self._requests[number]
        op: Any = with_sizes(request.node.op, self._sizes(request))
        assert isinstance(op, Savepoint)
        return Interrupted(op.point, self._operands(request), op.sizes)  # type: ignore[arg-type]

    def answer(self, context: Context, number: int) -> None:
        if number not in self._answers:
            request = self._requests[number]
            is_small = isinstance(request.node.op, Callback) and all(x.shape is not None for x in request.results)
            make = self._callback if is_small else partial(self._library_call, backend_name=context._backend.name)
            self._answers[number] = make(request)
        self._answers[number](context)

    def _callback(self, request: Request) -> Callable[[Context], None]:
        """Its sizes are mostly a counter, so nothing that is prepared for them would serve twice."""
        op: Any = request.node.op
        getters, results = list(map(self._getter, request.operands)), list(map(self.in_frame, request.results))
        source, symbols, given = (
            Source(),
            request.symbols,
            self.words[request.word : request.word + len(request.symbols)],
        )
        sizes_of = source.function(["sizes"], source.sizes(op.sizes))

        def call(context: Context) -> None:
            sizes = sizes_of(dict(zip(symbols, given, strict=True)))
            answers = HOST.get()[op.position](*[get() for get in getters], *sizes)
            for view, answer in zip(results, answers or (), strict=True):
                view[...] = answer

        return call

    def _library_call(self, request: Request, backend_name: str) -> Callable[[Context], None]:
        (node, specs, operands, symbols, word, results), words = request, self.words
        xp, engine, hold, resolve = self._xp, self._engine, self.activation.hold, size_resolver(node.op)
        getters, given, is_ours = (
            list(map(self._getter, operands)),
            words[word : word + len(symbols)],
            is_builtin(node.op),
        )
        bound = [(at, symbol) for at, (symbol, _, _) in enumerate(node.binds, word + len(symbols))]
        tiny = [(at, self.in_frame(array)) for at, array in enumerate(results) if array.shape is not None]
        may_be_kept = not is_ours or isinstance(node.op, Callback)
        cells = [(at, x.word, may_be_kept or at in node.op.aliases) for at, x in enumerate(results) if x.shape is None]

        @lru_cache(maxsize=_SIZES_KEPT)
        def function(*values: int) -> Callable[..., Any]:
            op = resolve(dict(zip(symbols, values, strict=True)))
            return engine.library_call(op, op.implementation(backend_name) or partial(op.evaluate, xp))

        def call(context: Context) -> None:
            arrays, sizes = [get() for get in getters], {}
            if not is_ours:
                # It may keep them, and their memory will be used again.
                arrays, sizes = [copy_of(xp, x) for x in arrays], dict(zip(symbols, given, strict=True))
            arrays = run_node(node, specs, xp, arrays, sizes, function(*given))
            for at, symbol in bound:
                words[at] = sizes[symbol]
            for at, view in tiny:
                view[...] = arrays[at]
            for at, which, is_shared in cells:
                hold(words[which], adopted(context, arrays[at], is_shared))

        return call
