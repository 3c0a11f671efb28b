"""Finds the assignments that lead from an input to its final contents, and makes each a `Store`.

A program is functional. `x[1:][mask] = 0` is a slice of `x`, a `Where` that keeps the rest of that slice, and an
`Update` that puts all of it back. One forward pass finds the values that are a view of the input after some stores.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensorbackend.compiler.editor import Editor
from tensorbackend.compiler.kinds import can_fail
from tensorbackend.compiler.places import Place
from tensorbackend.compiler.stores import Path, Store, place_at
from tensorbackend.ops.creation import Constant, Iota, SizeValue
from tensorbackend.ops.elementwise import UFUNCS, Cast, Imag, MakeComplex, Real, Where
from tensorbackend.ops.indexing import Gather, Scatter
from tensorbackend.ops.views import Barrier, Broadcast, Concatenate, Copy, Reshape, Slice, Transpose, Update
from tensorbackend.program.dtypes import real_of
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op
from tensorbackend.program.program import Node, Program, without_dead_nodes
from tensorbackend.program.sizes import Shape
from tensorbackend.program.spec import Spec


def with_stores(
    program: Program, writes: Mapping[int, int], known: Guards, places: Sequence[Place] | None = None
) -> tuple[Program, frozenset[int]]:
    """The program, and the positions of the inputs that it now writes itself. Others are replaced whole.

    With the `places` of the inputs, the stores say whether a kernel can do them.
    """
    if not writes:
        return program, frozenset()
    program = without_dead_nodes(program)
    finder, inputs = _Finder(program, known), program._inputs + program._constants
    for position in writes:
        finder.views[inputs[position]] = {_View(position): _State()}
    for node in program.nodes:
        finder.visit(node)
    finals = {position: finder.of(program._outputs[output]).get(_View(position)) for position, output in writes.items()}
    histories = {position: state.history() for position, state in finals.items() if state is not None}
    return _Rewriter(program, finder, histories, places).rewritten(writes), frozenset(histories)


class _Hop(NamedTuple):
    before: Shape
    op: tuple[Any, ...]
    after: Shape


class _View(NamedTuple):
    """Part of an input. Axes of length 1 count for nothing, and steps that undo each other are left out."""

    position: int
    steps: tuple[_Hop, ...] = ()

    def then(self, before: Shape, op: tuple[Any, ...], after: Shape) -> _View:
        kind, steps = op[0], self.steps
        last = steps[-1] if steps and steps[-1].op[0] is kind else None
        if kind is Transpose:
            moving = [axis for axis, extent in enumerate(before) if extent != 1]
            axes = [moving.index(axis) for axis in op[1] if axis in moving]
            before, after = _squeezed(before), _squeezed(after)
            if last:
                steps, before, axes = steps[:-1], last.before, [last.op[1][axis] for axis in axes]
            op, is_needed = (kind, tuple(axes)), axes != sorted(axes)
        elif kind is Reshape:
            before, after = _squeezed(before), _squeezed(after)
            if last:
                steps, before = steps[:-1], last.before
            # The number of elements stays, so a lone difference is one of spelling.
            op, is_needed = (kind, after), len(before) != len(after) or _differences(before, after) > 1
        elif kind in (Real, Imag):
            before, after, is_needed = _squeezed(before), _squeezed(after), True
        else:
            is_needed = kind is not Slice or before != after or any(step != 1 for step in op[2])
        return _View(self.position, (*steps, _Hop(before, op, after)) if is_needed else steps)

    def parent(self, *kinds: type[Op]) -> _View | None:
        """The view before its last step, if that is of one of those kinds."""
        return _View(self.position, self.steps[:-1]) if self.steps and self.steps[-1].op[0] in kinds else None

    def path(self, start: Shape, end: Shape) -> Path:
        """From an input of one shape to this view with another."""
        path: list[tuple[Any, ...]] = []
        for before, op, after in self.steps:
            path += [(Reshape, before)] * (start != before and op[0] is not Reshape) + [op]
            start = after
        return (*path, *[(Reshape, end)] * (start != end))


def _squeezed(shape: Shape) -> Shape:
    return tuple([extent for extent in shape if extent != 1])


def _differences(a: Shape, b: Shape) -> int:
    return sum(bool(x != y) for x, y in zip(a, b, strict=True))


@dataclass(eq=False)
class _State:
    """The contents of an input: as it was given, or after one more store than `earlier`."""

    earlier: _State | None = None
    count: int = 0
    view: _View = _View(-1)  # noqa: RUF009
    shape: Shape = ()
    store: Store = Store(())  # noqa: RUF009
    operands: tuple[int, ...] = ()

    def after(self, view: _View, shape: Shape, store: Store, *operands: int) -> _State:
        return _State(self, self.count + 1, view, shape, store, operands)

    def history(self) -> list[_State]:
        """The states after the first, up to this."""
        states, state = [], self
        while state.earlier is not None:
            states.append(state)
            state = state.earlier
        return states[::-1]

    def differs_within(self, view: _View, other: _State) -> bool:
        """Whether this is `other` after stores that all lie in `view`."""
        state = self
        while state.earlier is not None and state.count > other.count:
            if state.view.steps[: len(view.steps)] != view.steps:
                return False
            state = state.earlier
        return state is other


_Views = dict[_View, _State]


class _Finder:
    def __init__(self, program: Program, known: Guards) -> None:
        self.specs, self.known = program._specs, known
        self.views: dict[int, _Views] = {}
        """What each value equals. There can be two answers: `x.real = y.real` is also `y` with a new `imag`."""
        self.producers: dict[int, Node] = {}
        self.static: set[int] = set()
        """Values that follow from sizes alone."""
        self.picked: dict[tuple[_View, _State, tuple[int, ...]], int] = {}
        """What lies at static indices, by which diagonals and arrays that overlap are viewed."""

    def of(self, value: int) -> _Views:
        return self.views.get(value, {})

    def shape(self, value: int) -> Shape:
        return tuple(map(self.known._simplify, self.specs[value].shape))

    def visit(self, node: Node) -> None:
        self.producers.update(dict.fromkeys(node.results, node))
        if type(node.op) in (Constant, Iota, SizeValue) or (node.operands and self.static.issuperset(node.operands)):
            self.static.update(node.results)
        if type(node.op) is Barrier:
            self.views.update(zip(node.results, map(self.of, node.operands), strict=False))
        elif any(value in self.views for value in node.operands) and (views := dict(self._views_of(node))):
            self.views[node.results[0]] = views

    def _views_of(self, node: Node) -> Iterator[tuple[_View, _State]]:
        op, (x, *others) = node.op, node.operands
        before, after = self.shape(x), self.shape(node.results[0]) if node.results else ()

        def viewed(*step: Any) -> Iterator[tuple[_View, _State]]:
            return ((view.then(before, step, after), state) for view, state in self.of(x).items())

        match op:
            case Copy() | Broadcast() if before == after:
                yield from self.of(x).items()
            case Reshape():
                yield from viewed(Reshape)
            case Transpose():
                yield from viewed(Transpose, op.axes)
            case Slice():
                yield from viewed(Slice, tuple(map(self.known._simplify, op.starts)), op.steps, after)
            case Real() | Imag() if self.specs[x].dtype.kind == "c":
                yield from viewed(type(op))
            case Cast() if _keeps_bits(self.specs[x], self.specs[node.results[0]]):
                for view, state in self.of(x).items():
                    yield _recast(view, before, self.specs[node.results[0]].dtype, after), state
            case Update():
                shape = self.shape(others[0])
                step = Slice, tuple(map(self.known._simplify, op.starts)), op.steps, shape
                for view, state in self.of(x).items():
                    yield view, self._assigned(state, view.then(before, step, shape), others[0])
            case Where():
                for view, state in self.of(others[1]).items():
                    yield view, state.after(view, after, Store((), "mask"), others[0], x)
            case Gather() if self.static.issuperset(others):
                self.picked.update({(*each, tuple(others)): node.results[0] for each in self.of(x).items()})
            case Scatter():
                for view, state in self.of(x).items():
                    yield view, self._scattered(state, view, before, op, others[0], tuple(others[1:]))
            case MakeComplex():
                yield from self._with_part(*node.operands)
                yield from self._as_complex(*node.operands)
            case Concatenate() if len(others) == 1 and op.axis == len(after) - 1 and before[-1] == 1:
                for part, state in self.of(x).items():
                    whole = part.parent(Real)
                    if whole and self.of(others[0]).get(whole.then(before, (Imag,), before)) is state:
                        yield _recast(whole, before, self.specs[x].dtype, after), state

    def _assigned(self, state: _State, view: _View, new: int) -> _State:
        """After `new` is put in `view`. If it is that view with some stores, they are all that happens."""
        inner = self.of(new).get(view)
        if inner is not None and inner.differs_within(view, state):
            return inner
        return state.after(view, self.shape(new), Store(()), new)

    def _scattered(
        self, state: _State, view: _View, shape: Shape, op: Scatter, new: int, indices: tuple[int, ...]
    ) -> _State:
        old = self.picked.get((view, state, indices))
        if op.combine is None and old is not None and self._is_partly_new(new):
            state = state.after(view, shape, Store((), "changes"), new, old, *indices)
        else:
            state = state.after(view, shape, Store((), "indices", op.combine), new, *indices)
        if op.combine is None and self.static.issuperset(indices):
            self.picked[view, state, indices] = new
        return state

    def _is_partly_new(self, value: int) -> bool:
        while (node := self.producers.get(value)) and isinstance(node.op, Copy | Reshape | Transpose | Cast):
            (value,) = node.operands
        return node is not None and type(node.op) in (Update, Where, Scatter, MakeComplex)

    def _with_part(self, real: int, imag: int) -> list[tuple[_View, _State]]:
        """For complex numbers that keep one of their parts. Of two answers for a view, the better comes last."""
        found = []
        for kept, new, kind, other in (real, imag, Real, Imag), (imag, real, Imag, Real):
            for part, state in self.of(kept).items():
                if whole := part.parent(kind):
                    shape = self.shape(new)
                    after = self._assigned(state, view := whole.then(shape, (other,), shape), new)
                    found.append(((after is self.of(new).get(view), state.count), whole, after))
        return [each[1:] for each in sorted(found, key=lambda each: each[0])]

    def _as_complex(self, real: int, imag: int) -> Iterator[tuple[_View, _State]]:
        """For neighbouring reals that are taken as complex numbers."""
        nodes, shape = [self.producers.get(real), self.producers.get(imag)], self.shape(real)
        if not shape or nodes[0] is None or nodes[1] is None or nodes[0].operands != nodes[1].operands:
            return
        outer = len(shape) - 1
        for first, node in enumerate(nodes):
            if node is None or type(op := node.op) is not Slice:
                return
            if (op.starts, op.steps) != ((*[0] * outer, first), (*[1] * outer, 2)):
                return
        before = self.shape(x := nodes[0].operands[0])
        if before[:-1] == shape[:-1] and self.known._prove(before[-1] == 2 * shape[-1]):
            dtype = next(d for d in _COMPLEX if real_of(d) == self.specs[x].dtype)
            for view, state in self.of(x).items():
                pairs = view.then(before, (Reshape,), (*shape, 2))
                yield _recast(pairs, (*shape, 2), dtype, (*shape, 1)), state


_COMPLEX = Spec("complex64").dtype, Spec("complex128").dtype


def _keeps_bits(x: Spec, y: Spec) -> bool:
    return {x.dtype.kind, y.dtype.kind} == {"i", "u"} and x.dtype.itemsize == y.dtype.itemsize


def _recast(view: _View, before: Shape, dtype: Any, after: Shape) -> _View:
    """Each dtype has one other that its memory is seen as, so a second time undoes the first."""
    return view.parent(Cast) or view.then(before, (Cast, dtype), after)


class _Rewriter(Editor):
    """Puts each store where the program first has the whole input with it."""

    def __init__(
        self, program: Program, finder: _Finder, histories: dict[int, list[_State]], places: Sequence[Place] | None
    ) -> None:
        super().__init__(program)
        self.finder, self.histories, self.places = finder, histories, places
        self.renamed: dict[int, int] = {}
        inputs = program._inputs + program._constants
        self.values = {position: {0: inputs[position]} for position in histories}
        """For each input, its value after so many stores."""
        self.done = dict.fromkeys(histories, 0)

    def rewritten(self, writes: Mapping[int, int]) -> Program:
        nodes = self.program.nodes
        last_failure = max([at for at, node in enumerate(nodes) if can_fail(node, self.specs)], default=-1)
        for at, node in enumerate(nodes):
            self.nodes.append(node.renamed(self.renamed))
            for value in node.results if type(node.op) is not Barrier else ():
                for view, state in self.finder.of(value).items():
                    if not view.steps and self._is_due(view.position, state, at < last_failure):
                        self.renamed[value] = self._shaped(self._after(view.position, state.count), self.specs[value])
        outputs = list(self._now(self.program._outputs))
        for position, history in self.histories.items():
            outputs[writes[position]] = self._after(position, len(history))
        return without_dead_nodes(self.finished(outputs))

    def _now(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple([self.renamed.get(value, value) for value in values])

    def _is_due(self, position: int, state: _State, may_fail: bool) -> bool:
        history = self.histories.get(position, [])
        if not 0 < state.count <= len(history) or history[state.count - 1] is not state:
            return False
        if state.count < self.done[position] and state.count not in self.values[position]:
            return False
        # A mask over the whole array fuses with whatever reads the result. So its store can wait for the next such
        # mask, to share a pass, or for the last failure, so that there is nothing to undo.
        following = history[state.count] if state.count < len(history) else None
        return not (_masks_all(state) and (may_fail if following is None else _masks_all(following)))

    def _after(self, position: int, count: int) -> int:
        values, history = self.values[position], self.histories[position]
        while (done := self.done[position]) < count:
            state, array = history[done], values[done]
            operands = self._now(state.operands)
            while _masks_all(state) and state.count < count and _masks_all(history[state.count]):
                state = history[state.count]
                operands = self._joined(operands, self._now(state.operands))
            path = state.view.path(self.finder.shape(values[0]), state.shape)
            is_addressable = self.places is not None and place_at(self.places[position], path) is not None
            store = replace(state.store, path=path, fits_kernel=is_addressable and state.store.picks != "changes")
            values[state.count] = self.add(store, (array, *operands), self.specs[array])
            self.done[position] = state.count
        return values[count]

    def _joined(self, first: Sequence[int], second: Sequence[int]) -> tuple[int, int]:
        """The new elements and the mask of one store that does two."""
        new, mask = second
        old, earlier = (self._shaped(a, self.specs[b]) for a, b in zip(first, second, strict=True))
        either = self.add(UFUNCS["bitwise_or"], (earlier, mask), self.specs[mask])
        return self.add(Where(), (mask, new, old), self.specs[new]), either

    def _shaped(self, value: int, spec: Spec) -> int:
        return value if self.specs[value] == spec else self.add(Reshape(spec.shape), (value,), spec)


def _masks_all(state: _State) -> bool:
    return state.store.picks == "mask" and not state.view.steps
