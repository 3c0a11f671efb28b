"""All that a function does between two outside calls, and the generated code that does it again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorbackend.errors import TensorBackendError, UnsupportedError
from tensorbackend.frontend import undoing
from tensorbackend.frontend.leaves import Leaf
from tensorbackend.frontend.watch import Miss, Place, variables_in
from tensorbackend.jit import error_state
from tensorbackend.jit.costs import Budget
from tensorbackend.jit.flight import Cut, Plainly, in_own_words
from tensorbackend.jit.inputs import Inputs
from tensorbackend.jit.overlap import find_overlap, shares_memory
from tensorbackend.jit.report import Report
from tensorbackend.jit.runs import Placing, Runs
from tensorbackend.ops.checks import is_decision
from tensorbackend.ops.control import HOST
from tensorbackend.ops.transfer import Side
from tensorbackend.program.guards import Guard
from tensorbackend.program.op import Op, is_builtin, name_of
from tensorbackend.program.program import Program, bodies_of, pruned
from tensorbackend.program.regions import ControlFlow
from tensorbackend.program.respelling import age_of, free_symbols, respelled
from tensorbackend.program.sizes import Extent, Symbol, substitute, symbols_of
from tensorbackend.program.source import Source, as_tuple
from tensorbackend.runtime.context import ENTERED, current_context, owner_of_array
from tensorbackend.tracing.trace import refuse

if TYPE_CHECKING:
    from tensorbackend.jit.trace import Record

_UNREADABLE = Miss("something that it read is no longer there", progress=0)
_OVERLAP = Miss("the arrays overlap in another way")
_ALIASED = Miss("an object that it changes or compares is passed twice")


class Candidates:
    """The segments that can come next, the most recently used first."""

    def __init__(self, most: int = 64) -> None:
        self.segments: list[Segment] = []
        """Replaced, never changed, so that readers need no lock."""
        self._most = most

    def all_segments(self) -> Iterator[Segment]:
        """Those that may follow them too."""
        waiting = list(self.segments)
        while waiting:
            yield (segment := waiting.pop())
            waiting += segment.next.segments

    def drop(self, segment: Segment) -> None:
        self.segments = [other for other in self.segments if other is not segment]

    def use(self, segment: Segment) -> None:
        if not self.segments or self.segments[0] is not segment:
            self.segments = [segment, *(other for other in self.segments if other is not segment)][: self._most]


class Settings(NamedTuple):
    """What all segments of one function share."""

    backend: Any
    strict: bool
    is_copy: bool
    """The function was unpickled. Its segments take it as `function`, so that they can serve other copies."""
    first: Candidates
    budget: Budget
    report: Report
    stepper: Callable[[Hashable], Callable[..., Any]]
    """Gives what takes the turns of a loop that Python runs."""


class Ending(NamedTuple):
    outputs: list[int]
    writes: dict[Leaf, int]
    lines: list[str]
    """They follow the run."""
    aliases: Sequence[Sequence[str]] = ()
    via: Callable[..., Any] | None = None
    """If an outside call follows, what makes it. The lines then leave its arguments in `call`."""
    falls_back: bool = False
    sides: Sequence[Side] = ()
    """Where each output is wanted, if the trace keeps sides apart."""


class Segment:
    """`call` takes the arguments, or after an outside call the variables and its result. It may give a `Miss`."""

    record: Record
    """For replaying it. Set only if an outside call follows."""
    is_repeatable = False
    """Neither it nor that call changes anything that outlives the function's call."""
    replays = 0
    """If it is a call's first: how many of its calls fell back from inside a derivative, and so ended op by op."""
    prefers_python = False
    """Most of its calls were such `replays`, so those that match it now run as plain Python from the start."""

    def __init__(
        self, inputs: Inputs, leaves: list[Leaf], ending: Ending, settings: Settings, candidates: Candidates
    ) -> None:
        self.candidates, self.next, self.names = candidates, Candidates(), inputs.names
        self.sites, self.exits = tuple(inputs.flow.sites), tuple(inputs.flow.exits)
        """The sites of the user's loops and branches in it; and why some of their arms could not be traced."""
        self.is_long, self.ends_in_derivative = inputs.flow.is_long, inputs.is_differentiating
        self.bailouts = 0
        """The calls on which Python had to go on from inside them, and raised nothing."""
        ending = _with_wait(inputs, ending)
        program, self.leaves, int_guards = _program(inputs, leaves, ending)
        _check_effects(program)
        self.can_run_again = not any(isinstance(node.op, ControlFlow) and _acts(node.op) for node in program.nodes)
        """False if a loop in it has effects, which a failure could leave half done."""
        self.written = {leaf.place.label for leaf in self.leaves if leaf.kind == "array" and leaf.number < 0}
        """The labels of the arrays that may be written."""
        self.written |= {leaf.place.label for leaf in ending.writes if leaf.kind == "array"}
        watch, sides = inputs.watch, inputs.trace.sides
        examples = [0 if leaf.kind == "int" else watch.value(leaf.place) for leaf in self.leaves]
        self.runs = Runs(
            program,
            self.leaves,
            examples,
            ending.writes,
            inputs.names,
            settings,
            is_kept=inputs.repeats,
            is_whole=not inputs.cuts and ending.via is None and not ending.falls_back,
            uses_own_functions=inputs.uses_own_functions,
            placing=sides and Placing(sides.contexts["device"]._backend, ending.sides, inputs.needs_current_device),
        )
        checks = [*watch.source.lines, *_int_checks(inputs, int_guards)]
        lines = ["try:", *[f"    {line}" for line in checks or ["pass"]], "except Exception:"]
        lines.append(f"    return {watch.constant(_UNREADABLE)}")
        if inputs.repeats and not inputs.is_our_own_function:
            lines += error_state.lines(watch.source)
        lines += self._overlap_checks(inputs)
        for names in ending.aliases:
            distinct = f"len({{{', '.join(f'id({name})' for name in names)}}}) == {len(names)}"
            lines.append(f"if not {distinct}: return {watch.constant(_ALIASED)}")
        if ending.via is not None and not inputs.cuts:
            lines.append(f"if {watch.constant(self)}.prefers_python: return {watch.constant(Plainly(segment=self))}")
        # The run also checks the dtype and rank of each new array, which Python may have used.
        has_new = any(leaf.kind == "array" and not leaf.is_carried for leaf in self.leaves)
        if has_new or program.nodes or program.guards or program._outputs:
            lines += self._run_lines(inputs, examples)
        lines += [f"{watch.constant(self.runs)}.served += 1", *["variables = {}"] * (not inputs.cuts), *ending.lines]
        if ending.via is not None:
            lines.append(
                f"return {watch.constant(Cut)}({watch.constant(self)}, variables, {watch.constant(ending.via)}, call)"
            )
        if inputs.cuts:
            lines[:0] = [f"{name} = variables[{name!r}]" for name in variables_in(lines) if name in inputs.given]
        self.call = watch.function(
            ["variables", "result"] if inputs.cuts else ["args", "kwargs", "function=None"], lines
        )

    def _run_lines(self, inputs: Inputs, examples: list[Any]) -> list[str]:
        constant, runs = inputs.watch.constant, self.runs
        # All that a prepared run depends on: first what is the same for all sizes, then the rest.
        has_arrays = any(leaf.kind == "array" for leaf in self.leaves)
        kinds = [f"{constant(ENTERED.get if has_arrays or inputs.backend else current_context)}()"]
        if runs.follows_current_device:
            kinds.append(f"{constant(inputs.trace.context_of('device')._backend.device)}(None)")
        sizes = []
        for leaf, example in zip(self.leaves, examples, strict=True):
            name = leaf.place.name
            if leaf.kind == "int":
                sizes.append(name)
            elif leaf.kind == "array":
                owner = owner_of_array(example)
                assert owner is not None
                is_host = isinstance(example, np.ndarray)
                kinds += [f"{name}.dtype", f"{name}.flags.num" if is_host else f"{constant(owner.device_of)}({name})"]
                sizes += [f"{name}.shape", *[f"{name}.strides"] * hasattr(example, "strides")]
        given = as_tuple(leaf.place.name for leaf in self.leaves)
        fed = as_tuple(f"{constant(np.array)}({x.place.name})" if x.kind == "number" else x.lying for x in runs.fed)
        return [
            f"key = {as_tuple(kinds + sizes)}",
            f"run = {constant(runs.prepared)}.get(key)",
            "if run is None:",
            f"    run = {constant(runs)}.prepare(key, {len(kinds)}, {given}, lambda: {fed})",
            "if isinstance(run, tuple): return run",
            *_with_host(inputs, f"out = run{fed}"),
        ]

    def _overlap_checks(self, inputs: Inputs) -> list[str]:
        constant = inputs.watch.constant
        names = {leaf.place.label: leaf.place.name for leaf in self.leaves if leaf.kind == "array"}
        if inputs.overlap is not None:
            arrays = ", ".join(f"{constant(label)}: {name}" for label, name in names.items())
            spans = (
                f"{constant(_same_spans)}({{{arrays}}}, {constant(self.written)}, {constant(inputs.overlap.windows)})"
            )
            lines = [f"spans = {spans}", f"if spans is None: return {constant(_OVERLAP)}"]
            return lines + [f"{leaf.place.name} = spans[{leaf.span}]" for leaf in self.leaves if leaf.kind == "span"]
        written = [name for label, name in names.items() if label in self.written]
        others = [name for label, name in names.items() if label not in self.written]
        if not written or len(names) < 2:
            return []
        check = f"{constant(_any_shared)}(({', '.join(written + others)}), {len(written)})"
        return [f"if {check}: return {constant(_OVERLAP)}"]


def _with_wait(inputs: Inputs, ending: Ending) -> Ending:
    """A download whose result is dropped is there for its wait, as before a clock is read. So it stays."""
    trace = inputs.trace
    if trace.sides is None or (number := trace.sides.waited_for) is None:
        return ending
    needed = pruned(trace.program(ending.outputs))
    if number in ending.outputs or any(number in node.operands for node in needed.nodes):
        return ending
    return ending._replace(outputs=[*ending.outputs, number], sides=[*ending.sides, "host"])


def _with_host(inputs: Inputs, line: str) -> list[str]:
    if not inputs.hosted:
        return [line]
    constant = inputs.watch.constant
    if inputs.flow.needs_undoing:
        find = f"{as_tuple(inputs.hosted)}.__getitem__"
        return [f"with {constant(undoing.hosting)}({find}, {constant(TensorBackendError)}): {line}"]
    host = constant(HOST)
    return [f"token = {host}.set({as_tuple(inputs.hosted)})", f"try: {line}", f"finally: {host}.reset(token)"]


def _program(inputs: Inputs, leaves: list[Leaf], ending: Ending) -> tuple[Program, list[Leaf], list[Guard]]:
    """The program, the leaves that it needs, and the guards on ints that nothing else in it uses."""
    trace = inputs.trace
    program = trace.program(ending.outputs)
    known = {*inputs.sizes, *trace.earlier, *(symbol for node in program.nodes for symbol, _, _ in node.binds)}
    if not all(guard.symbols <= known for guard in program.guards):
        raise refuse("a size from inside a loop is used outside it")
    program = pruned(program)
    read = {*program._outputs, *(value for node in program.nodes for value in node.operands)}
    # A closure or a dict may hold many arrays that this segment never touches. One argument still says where it runs.
    first = next((leaf for leaf in leaves if leaf.kind == "array" and leaf.place.is_argument), None)
    leaves = [
        leaf
        for leaf in leaves
        if not (leaf.is_static or leaf.is_carried)
        or leaf.number in read
        or leaf.number < 0
        or leaf in ending.writes
        or leaf is first
    ]
    program = replace(program, _inputs=tuple(leaf.number for leaf in leaves if leaf.number >= 0))

    # A step counter that is only printed, or tested in Python, must not count as a new size on every call.
    unused = {s for s in known if (s.signed and not s.from_data) or s in trace.earlier} - free_symbols(
        replace(program, guards=())
    )
    while linked := {s for g in program.guards if not g.symbols <= unused for s in g.symbols} & unused:
        unused -= linked
    int_guards = [guard for guard in program.guards if guard.symbols <= unused]
    dropped = {value for value, symbol in program._size_inputs if symbol in unused}
    leaves = [leaf for leaf in leaves if leaf.number not in dropped]
    program = replace(
        program,
        guards=tuple(guard for guard in program.guards if not guard.symbols <= unused),
        _inputs=tuple(value for value in program._inputs if value not in dropped),
        _size_inputs=tuple(pair for pair in program._size_inputs if pair[0] not in dropped),
    )
    if not inputs.cuts and ending.via is None and not dropped:
        return program, leaves, int_guards
    program, symbols = _taking_earlier_sizes(program, trace.earlier, trace.guards._guards[: trace.first_guard])
    places = [Place(f"variables[{symbol.name!r}]", symbol.name) for symbol in symbols]
    return program, leaves + [Leaf(place, "int", 0) for place in places], int_guards


def _taking_earlier_sizes(
    program: Program, earlier: dict[Symbol, Extent], guards: Sequence[Guard]
) -> tuple[Program, list[Symbol]]:
    """`program` with an input for each size from an earlier segment that it needs, and those sizes."""
    given = sorted(symbols_of(earlier[symbol] for symbol in free_symbols(program) if symbol in earlier), key=age_of)
    inner = {symbol: Symbol(symbol.name, symbol.signed) for symbol in given}
    sizes: dict[Symbol, Extent] = {old: new.size for old, new in inner.items()}
    spelled = {
        old: substitute(extent, sizes) for old, extent in earlier.items() if symbols_of([extent]) <= inner.keys()
    }
    known = [guard for guard in guards if guard.symbols <= spelled.keys()]
    return respelled(replace(program, guards=(*known, *program.guards)), spelled, list(inner.values())), given


def _int_checks(inputs: Inputs, guards: list[Guard]) -> list[str]:
    if not guards:
        return []
    source, constant = Source(), inputs.watch.constant
    source.scope = inputs.watch.source.scope
    symbols = {symbol for guard in guards for symbol in guard.symbols}
    source.lines.append(f"sizes = {{{', '.join(f'{constant(s)}: {inputs.size_of(s)}' for s in symbols)}}}")
    for progress, guard in enumerate(guards, len(inputs.watch.source.lines)):
        relation = guard.relation
        miss = Miss(in_own_words(f"{guard.reason or 'it'} needs {relation}", inputs.names), guard.site, None, progress)
        test = f"{source.size(relation.left)} {relation.operator} {source.size(relation.right)}"
        source.lines.append(f"if not {test}: return {constant(miss)}")
    return source.lines


def _acts(op: Op) -> bool:
    """Whether it has effects, other than our own warnings."""
    inside = [node.op for body in bodies_of(op) for node in body.nodes]
    return any(map(_acts, inside)) if is_builtin(op) else bool(op.effects)


def _check_effects(program: Program) -> None:
    """A run that is abandoned midway, for another trace's, must have done nothing."""
    done = None
    for node in program.nodes:
        is_guarded = any(symbol in guard.symbols for symbol, _, _ in node.binds for guard in program.guards)
        if done is not None and (is_decision(node.op) or is_guarded):
            raise refuse(f"it takes a decision on data after {name_of(done)}, which has effects")
        done = node.op if node.op.effects else done


def _any_shared(arrays: tuple[Any, ...], written: int) -> bool:
    return any(shares_memory(x, other) for i, x in enumerate(arrays[:written]) for other in arrays[i + 1 :])


def _same_spans(arrays: dict[str, Any], written: set[str], windows: Any) -> list[Any] | None:
    try:
        overlap = find_overlap(arrays, written)
    except UnsupportedError:
        return None
    return overlap.spans if overlap is not None and overlap.windows == windows else None
