"""One trace of a function, and the generated code that serves the calls for which it is right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from tensorbackend.capture.shadows import Origin
from tensorbackend.capture.watch import Miss, Watch
from tensorbackend.compiler.stores import write_changes
from tensorbackend.errors import GuardError, UnsupportedError
from tensorbackend.jitted.inputs import Inputs, Leaf, is_array
from tensorbackend.jitted.overlap import find_overlap, shares_memory
from tensorbackend.jitted.patience import Patience
from tensorbackend.jitted.results import Results
from tensorbackend.ops.views import copy_of
from tensorbackend.program.program import pruned
from tensorbackend.program.source import as_tuple
from tensorbackend.runtime.context import ENTERED, Context, choose_context, current_context, owner_of_array
from tensorbackend.runtime.executable import Executable
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.storage import layout_of

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Takes a call's arguments and keywords, and gives its result or a `Miss`."""

_MOST_RUNS = 512
_UNREADABLE = Miss("something that it read is no longer there", unsettled=True)
_OVERLAP = Miss("the arrays overlap in another way")
_ALIASED = Miss("an object that it changes or compares is passed twice")


class Settings(NamedTuple):
    """What all versions of one function share."""

    backend: Any
    strict: bool
    on_build: Callable[[], None]
    is_copy: bool
    """The function was unpickled. Its versions take it as `function`, so that they can serve other copies."""


class _Placement(NamedTuple):
    """Where calls run whose arrays differ only in their sizes."""

    context: Context
    moving: list[int]
    """The positions of the inputs that must be copied there."""
    constants: list[Any]


def generate(watch: Watch, body: Sequence[str], names: dict[str, Any]) -> Call:
    """A function that runs `body` if the watch passes."""
    checks = [f"        {line}" for line in watch.finish()]
    lines = [
        "def call(args, kwargs, function=None):",
        "    try:",
        *checks,
        "    except Exception:",
        "        return UNREADABLE",
    ]
    scope = {**watch.names, **names, "UNREADABLE": _UNREADABLE, "Miss": Miss, "__name__": __name__}
    exec(compile("\n".join([*lines, *(f"    {line}" for line in body)]), "<jit>", "exec"), scope)
    return scope.pop("call")


class Version:
    """A program, and a prepared run of it for each set of sizes seen lately."""

    def __init__(self, inputs: Inputs, results: Results, settings: Settings) -> None:
        program = pruned(inputs.trace.recorder.freeze(results.outputs))
        read = {*program._outputs, *(value for node in program.nodes for value in node.operands)}
        # A closure or a dict may hold many arrays that this function never touches.
        kept = [
            (position, leaf)
            for position, leaf in enumerate(inputs.leaves)
            if not leaf.is_static or leaf.number in read or leaf.number < 0 or position in results.writes
        ]
        self.leaves = [leaf for _, leaf in kept]
        self.labels = {leaf.place.label for leaf in self.leaves}
        self._arrays = [position for position, leaf in enumerate(self.leaves) if leaf.kind == "array"]
        self._fed = [leaf for leaf in self.leaves if leaf.number >= 0]
        self.program = replace(program, _inputs=tuple(leaf.number for leaf in self._fed))
        self._writes = {self._fed.index(inputs.leaves[leaf]): output for leaf, output in results.writes.items()}
        self.written = {leaf.place.label for leaf in self.leaves if leaf.kind == "array" and leaf.number < 0}
        """The labels of the arrays that may be written."""
        self.written |= {self._fed[position].place.label for position in self._writes}
        by_value = [position for position, leaf in enumerate(self._fed) if leaf.kind == "number"]
        self._executable = Executable(self.program, self._writes, by_value)
        self._backend, self._on_build = settings.backend, settings.on_build
        self._patience = None if settings.strict else Patience(self.program)
        self._placements: dict[Any, _Placement | Miss] = {}
        self._runs: dict[Any, Any] = {}
        self._constants: dict[tuple[Any, Any], list[Any]] = {}

    def call(self, inputs: Inputs, results: Results) -> Call:
        """The function that serves calls. It holds this version, and nothing of the trace."""
        watch = inputs.watch
        names = {"runs": self._runs, "place": self._place, "prepare": self._prepare}
        body = self._overlap_checks(inputs)
        mutable = [
            origin.place.name
            for origin in inputs.origins.values()
            if origin.place and (_is_mutable(origin) or (inputs.compares_identity and is_array(origin)))
        ]
        if (results.changed or inputs.compares_identity) and len(mutable) > 1:
            distinct = f"len({{{', '.join(f'id({name})' for name in mutable)}}}) == {len(set(mutable))}"
            body.append(f"if not {distinct}: return {watch.constant(_ALIASED)}")
        leaves = as_tuple(leaf.place.name for leaf in self.leaves)
        fed = as_tuple(map(_as_input, self._fed))
        kinds, sizes = self._keys(inputs)
        body += [
            f"key = {as_tuple(kinds + sizes)}",
            "run = runs.get(key)",
            "if run is None:",
            f"    placement = place(key[:{len(kinds)}], {leaves})",
            f"    run = placement if type(placement) is Miss else prepare(key, placement, {fed})",
            "if type(run) is Miss: return run",
            f"out = run{fed}",
        ]
        return generate(watch, [*body, *results.lines], {**names, "array": np.array})

    def _keys(self, inputs: Inputs) -> tuple[list[str], list[str]]:
        """Expressions for all that a prepared run depends on: first what is the same for all sizes, then the rest."""
        constant = inputs.watch.constant
        has_arrays = any(leaf.kind == "array" for leaf in self.leaves)
        kinds = [f"{constant(ENTERED.get if has_arrays or self._backend else current_context)}()"]
        sizes = []
        for leaf, example in zip(inputs.leaves, inputs.examples, strict=True):
            name = leaf.place.name
            if leaf.kind == "int":
                sizes.append(name)
            elif leaf.kind == "array" and leaf in self.leaves:
                owner = owner_of_array(example)
                assert owner is not None
                kinds.append(f"{name}.dtype")
                kinds.append(f"{name}.flags.num" if leaf.is_host else f"{constant(owner.device_of)}({name})")
                sizes += [f"{name}.shape", *[f"{name}.strides"] * hasattr(example, "strides")]
        return kinds, sizes

    def _overlap_checks(self, inputs: Inputs) -> list[str]:
        constant = inputs.watch.constant
        names = {leaf.place.label: leaf.place.name for leaf in self.leaves if leaf.kind == "array"}
        if inputs.overlap is not None:
            arrays = ", ".join(f"{label!r}: {name}" for label, name in names.items())
            check = (
                f"{constant(_same_spans)}({{{arrays}}}, {constant(self.written)}, {constant(inputs.overlap.windows)})"
            )
            return [f"spans = {check}", f"if spans is None: return {constant(_OVERLAP)}"]
        written = [name for label, name in names.items() if label in self.written]
        others = [name for label, name in names.items() if label not in self.written]
        if not written or len(names) < 2:
            return []
        check = f"{constant(_any_shared)}(({', '.join(written + others)}), {len(written)})"
        return [f"if {check}: return {constant(_OVERLAP)}"]

    def _place(self, kinds: tuple[Any, ...], given: tuple[Any, ...]) -> _Placement | Miss:
        kind = kinds, *[(given[position].ndim, layout_of(given[position])) for position in self._arrays]
        return self._placements.get(kind) or self._find_place(kind, given)

    def _find_place(self, kind: Any, given: tuple[Any, ...]) -> _Placement | Miss:
        if len(self._placements) >= _MOST_RUNS:
            self._placements.clear()
        if miss := self._mismatch(given):
            return self._placements.setdefault(kind, miss)
        pairs = list(zip(self.leaves, given, strict=True))
        arrays = [(leaf, x) for leaf, x in pairs if leaf.kind == "array"]
        deciding = [x for leaf, x in arrays if leaf.place.is_argument] or [x for _, x in arrays if not _on_host(x)]
        context = choose_context(deciding or [x for _, x in arrays], self._backend)
        fed = [(leaf, x) for leaf, x in pairs if leaf.number >= 0]
        moving = [i for i, (leaf, x) in enumerate(fed) if leaf.kind in ("array", "span") and _must_move(context, x)]
        placement = _Placement(context, moving, self._constants_on(context))
        if arrays and not moving:  # Otherwise it follows the backend's current device, which `kind` does not show.
            self._placements[kind] = placement
        return placement

    def _prepare(self, key: Any, placement: _Placement, fed: tuple[Any, ...]) -> Any:
        context, moving, constants = placement
        for position in self._writes:
            if _repeats_elements(fed[position]):
                raise UnsupportedError(f"{self._fed[position].place.label} is written and overlaps itself", phase="run")
        inputs = [*(_moved(context, fed, moving) if moving else fed), *constants]
        executable, patience = self._executable, self._patience
        run: Any
        try:
            if patience is not None and patience.waits(key, sizes := executable.bind_sizes(inputs)):
                return self._placed(executable.interpreted(context, sizes, self._on_build), placement)
            self._patience = None
            run = self._placed(executable.prepare(context, inputs, self._on_build), placement)
        except GuardError as error:
            run = Miss(str(error), unsettled=any(symbol.signed for symbol in error.symbols))
        if len(self._runs) >= _MOST_RUNS:
            self._runs.clear()
        self._runs[key] = run
        return run

    def _mismatch(self, given: tuple[Any, ...]) -> Miss | None:
        for leaf, x in zip(self.leaves, given, strict=True):
            if leaf.kind != "array":
                continue
            label = leaf.place.label
            if x.dtype != leaf.dtype or x.ndim != leaf.ndim:
                return Miss(f"{label} is {x.dtype} of rank {x.ndim}, and was {leaf.dtype} of rank {leaf.ndim}")
            if layout_of(x) != leaf.layout:
                return Miss(f"{label} is laid out in memory in another way")
            if leaf.number >= 0 and label in self.written and leaf.is_host and not x.flags.writeable:
                return Miss(f"{label} is read-only")
        return None

    def _placed(self, run: Callable[..., tuple[Any, ...]], placement: _Placement) -> Callable[..., tuple[Any, ...]]:
        """`run`, taking the inputs where they lie and without the constants."""
        context, moving, constants = placement
        if not moving:
            return (lambda *fed: run(*fed, *constants)) if constants else run
        writes = self._writes

        def run_moved(*fed: Any) -> tuple[Any, ...]:
            moved = _moved(context, fed, moving)
            copied = [
                position for position in writes.keys() & moving if not shares_memory(fed[position], moved[position])
            ]
            with context._backend.on_device(context._device):
                before = [copy_of(context._xp, moved[position]) for position in copied]
            outputs = run(*moved, *constants)
            for position, old in zip(copied, before, strict=True):
                home = choose_context([fed[position]])
                write_changes(fed[position], home.asarray(old), home.asarray(moved[position]))
            return outputs

        return run_moved

    def _constants_on(self, context: Context) -> list[Any]:
        if (key := (context._backend, context._device)) not in self._constants:
            self._constants[key] = [context.asarray(self.program._bindings[value]) for value in self.program._constants]
        return self._constants[key]


def _as_input(leaf: Leaf) -> str:
    """An expression for what the program takes: a number as an array, an array with its axes in memory order."""
    if leaf.kind == "number":
        return f"array({leaf.place.name})"
    if leaf.layout is None or leaf.layout.order == tuple(range(leaf.ndim)):
        return leaf.place.name
    return f"{leaf.place.name}.transpose({leaf.layout.order})"


def _is_mutable(origin: Origin) -> bool:
    return not isinstance(origin.real, FunctionType) and type(origin.shadow) is not Array


def _on_host(x: Any) -> bool:
    return isinstance(x, np.ndarray)


def _must_move(context: Context, x: Any) -> bool:
    if not context._backend.owns(x) or context._backend.device_of(x) != context._device:
        return True
    return _on_host(x) and not (x.flags.aligned and x.dtype.isnative and type(x) is np.ndarray)


def _moved(context: Context, fed: Sequence[Any], moving: list[int]) -> list[Any]:
    return [context.asarray(x) if position in moving else x for position, x in enumerate(fed)]


def _repeats_elements(x: Any) -> bool:
    """Whether two positions of `x`, whose axes are in memory order, may be one element."""
    span = getattr(x, "itemsize", 0)
    for length, stride in reversed(list(zip(x.shape, getattr(x, "strides", ()), strict=False))):
        if length > 1 and abs(stride) < span and x.size:
            return True
        span += abs(stride) * (length - 1)
    return False


def _any_shared(arrays: tuple[Any, ...], written: int) -> bool:
    return any(shares_memory(x, other) for i, x in enumerate(arrays[:written]) for other in arrays[i + 1 :])


def _same_spans(arrays: dict[str, Any], written: set[str], windows: Any) -> list[Any] | None:
    try:
        overlap = find_overlap(arrays, written)
    except UnsupportedError:
        return None
    return overlap.spans if overlap is not None and overlap.windows == windows else None
