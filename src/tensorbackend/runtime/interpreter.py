"""The specification: a program's ops evaluated one by one, through whichever array API namespace it is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tensorbackend.compiler.ownership import Extend, Lease
from tensorbackend.compiler.stores import Store
from tensorbackend.errors import ShapeError, TensorBackendError
from tensorbackend.ops.control import Savepoint
from tensorbackend.ops.views import Concatenate, copy_of
from tensorbackend.program.guards import Guard, SizeCheck, checker
from tensorbackend.program.op import Op, is_builtin, name_of
from tensorbackend.program.payload import size_resolver, symbols_in, with_sizes
from tensorbackend.program.program import Node, Program, ancestors
from tensorbackend.program.regions import ControlFlow, Interrupted
from tensorbackend.program.sizes import Symbol, evaluate
from tensorbackend.program.spec import Spec, concrete_shape
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.calls import bind_sizes, check_well_formed, gather_inputs, nest_outputs, size_binder
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.journal import Journal
from tensorbackend.runtime.leases import Nester, owned_by, owned_inside, settled, with_own_carries
from tensorbackend.runtime.lifetimes import Lifetimes
from tensorbackend.runtime.namespace import Namespace

_Evaluator = Callable[[Namespace, dict[Symbol, int], "_Progress", list[Any]], Any]


def interpret(program: Program, *args: Any, backend: str | Backend | Context | None = None) -> Any:
    """Run `program` op by op with the backend's own library. On NumPy the results have NumPy's bits.

    Inputs with a default may be left out. The results are new arrays, nested as they were traced.
    """
    check_well_formed(program)
    context, inputs = gather_inputs(program, args, backend)
    with context._backend.on_device(context._device):
        return nest_outputs(program, Interpreter(program).run(context._xp, inputs))


class Interpreter:
    """A program with what is worth working out once: the nodes that are needed, and when each value dies.

    `faster` may give something to call in the place of the `evaluate` of an extension, and `nester` of a loop. The
    outputs at the positions in `in_place` are inputs that the program has stored to, and are not copied. The inputs at
    the positions in `owned` may be overwritten: see `Lifetimes`.
    """

    def __init__(
        self,
        program: Program,
        faster: Callable[[Op], Callable[..., Any] | None] = lambda op: None,
        in_place: Collection[int] = (),
        *,
        nester: Nester | None = None,
        owned: Collection[int] = (),
        is_holding: bool = False,
        aliased: Collection[int] = (),
    ) -> None:
        self.program, self._faster, self._nester = program, faster, nester
        nodes = ancestors(program)
        memory = Lifetimes(program, nodes, [program._inputs[position] for position in owned], is_holding, aliased)
        self._steps = [
            (node, self._evaluator(node, index, memory, check), memory.copied_first[index], memory.deaths[index])
            for index, (node, check) in enumerate(zip(nodes, late_checks(program.guards, nodes), strict=True))
        ]
        self._overwritten = {
            id(nodes[index]): owned_by(lease)
            for index, (lease, _) in memory.leases.items()
            if memory.copied_first[index]
        }
        self._copied = [is_borrowed and at not in in_place for at, is_borrowed in enumerate(memory.borrowed)]

    def run(
        self,
        xp: Namespace,
        inputs: Sequence[Any],
        sizes: dict[Symbol, int] | None = None,
        outer: _Progress | None = None,
    ) -> list[Any]:
        """The outputs, which share memory with nothing. `inputs` is as `gather_inputs` gives it."""
        program = self.program
        sizes = bind_sizes(program, inputs) if sizes is None else dict(sizes)
        values = dict(zip(program._inputs + program._constants, inputs, strict=True))
        progress = _Progress(Journal(xp), [] if outer is None else outer.latest)
        node = None
        try:
            for node, evaluator, copied_first, deaths in self._steps:
                operands = [values[value] for value in node.operands]
                if copied_first:
                    values.update({value: copy_of(xp, values[value]) for value in copied_first})
                    own = self._overwritten.get(id(node), (0,))
                    operands = [x if at in own else values[node.operands[at]] for at, x in enumerate(operands)]
                result = evaluator(xp, sizes, progress, operands)
                if type(result) is np.ndarray:
                    values[node.results[0]] = result
                else:
                    values.update(zip(node.results, as_arrays(xp, result), strict=True))
                del operands, result
                for value in deaths:
                    del values[value]
            outputs = zip(program._outputs, self._copied, strict=True)
            return [copy_of(xp, values[value]) if is_copied else values[value] for value, is_copied in outputs]
        except BaseException as error:
            progress.journal.undo()
            if isinstance(error, Interrupted):
                raise
            if node and isinstance(error, TensorBackendError) and not getattr(error, "symbols", None):
                _locate(error, node)
            if holding := progress.holding if isinstance(error, Exception) else progress.latest:
                raise Interrupted(*holding) from error
            raise

    def _evaluator(self, node: Node, index: int, memory: Lifetimes, check: SizeCheck | None) -> _Evaluator:
        op: Any = node.op
        specs, faster = self.program._specs, self._faster
        if isinstance(op, Store):
            op = replace(op, saves=True)
        resolve: Callable[..., Any] = size_resolver(op)

        def store(xp: Namespace, sizes: dict[Symbol, int], progress: _Progress, operands: list[Any]) -> Any:
            saved = (op := resolve(sizes)).evaluate(xp, *operands)
            size = sum([x.nbytes for x in saved])
            progress.journal.add(operands[0], lambda array: op.undoing.evaluate(xp, array, *saved), size)
            return operands[0]

        def update(xp: Namespace, sizes: dict[Symbol, int], progress: _Progress, operands: list[Any]) -> Any:
            return resolve(sizes).evaluate_in_place(xp, *operands)

        def append(xp: Namespace, sizes: dict[Symbol, int], progress: _Progress, operands: list[Any]) -> Any:
            ends = list(accumulate([x.shape[0] for x in operands]))
            longer = Extend(ends[-1]).evaluate(xp, operands[0])
            for (start, stop), piece in zip(pairwise(ends), operands[1:], strict=True):
                longer[start:stop, ...] = piece
            return longer

        def part(xp: Namespace, sizes: dict[Symbol, int], progress: _Progress, operands: list[Any]) -> Any:
            view = resolve(sizes).evaluate(xp, *operands)
            return copy_of(xp, view) if 2 * view.size < operands[0].size else view

        def save(xp: Namespace, sizes: dict[Symbol, int], progress: _Progress, operands: list[Any]) -> Any:
            progress.holding = progress.latest[:] = [op.point, operands, resolve(sizes).sizes]

        def in_full(xp: Namespace, sizes: dict[Symbol, int], progress: _Progress, operands: list[Any]) -> Any:
            op = resolve(sizes)
            function = partial(nested, xp, sizes, progress) if nested else faster(op) or partial(op.evaluate, xp)
            results = run_node(node, specs, xp, operands, sizes, function)
            if check is not None:
                check(sizes)
            return tuple(results)

        nested = self._nested(node, *memory.leases[index]) if isinstance(op, ControlFlow) else None
        if isinstance(op, Store | Savepoint):
            return store if isinstance(op, Store) else save
        if index in memory.in_place:
            return append if isinstance(op, Concatenate) else update
        if index in memory.long_lived_slices:
            return part
        if node.binds or not is_builtin(op) or nested:
            return in_full
        if symbols_in(op):
            return lambda xp, sizes, progress, operands: resolve(sizes).evaluate(xp, *operands)
        return lambda xp, sizes, progress, operands: op.evaluate(xp, *operands)

    def _nested(self, node: Node, lease: Lease, is_held: bool) -> Callable[..., Any]:
        op, specs, faster, nester = node.op, self.program._specs, self._faster, self._nester
        assert isinstance(op, ControlFlow)
        if nester is None or not op._repeats:
            inside = partial(Interpreter, faster=faster, nester=nester, is_holding=is_held and not op._repeats)
            return _interpreted(op, lease, inside)
        owned = owned_by(lease)
        # The copies are made here, where zeros are seen for what they are.
        ours = lease._replace(donated=frozenset(owned_inside(op, owned)).difference(dict(lease.kept).values()))
        compiled = cache(lambda: nester(node, specs, ours))

        def run(xp: Namespace, sizes: dict[Symbol, int], progress: _Progress, *operands: Any) -> tuple[Any, ...]:
            return tuple(compiled()(with_own_carries(xp, op, owned, operands), sizes))

        return run


@dataclass(slots=True)
class _Progress:
    """How far one run of a program or a body has got. A savepoint is the arguments of an `Interrupted`."""

    journal: Journal
    latest: list[Any]
    """The last savepoint passed, in any body. Ctrl-C can come at any moment, and that is the nearest."""
    holding: Sequence[Any] = ()
    """The last of this body's own."""


def _interpreted(op: ControlFlow, lease: Lease, interpreter: Callable[..., Interpreter]) -> Callable[..., Any]:
    """A function from the namespace, the sizes, the progress outside and the operands of `op` to its results."""
    owned, resolve = owned_by(lease), size_resolver(op)

    @cache
    def ready(body: Program) -> tuple[Interpreter, Callable[[Sequence[Any]], dict[Symbol, int]]]:
        return interpreter(body, owned=owned_inside(op, owned)), size_binder(body)

    def run(xp: Namespace, sizes: dict[Symbol, int], progress: _Progress | None, *operands: Any) -> tuple[Any, ...]:
        def run_body(body: Program, *inputs: Any) -> list[Any]:
            inner, bind = ready(body)
            return inner.run(xp, inputs, bind(inputs), progress)

        resolved: Any = resolve(sizes)
        results = resolved.run(xp, [partial(run_body, b) for b in op.bodies], with_own_carries(xp, op, owned, operands))
        return tuple(settled(xp, lease, operands, results))

    return run


def meaning(op: Op, xp: Namespace) -> Callable[..., Any]:
    """A function from the operands of `op`, whose sizes are ints, to its results."""
    if isinstance(op, ControlFlow):
        return partial(_interpreted(op, Lease(), Interpreter), xp, {}, None)
    return partial(op.evaluate, xp)


def _locate(error: TensorBackendError, node: Node) -> None:
    error.phase = "run"
    if node.site and "\n  at " not in str(error):
        error.args = (f"{error}\n  at {node.site}",)


def run_node(
    node: Node,
    specs: Sequence[Spec],
    xp: Namespace,
    operands: Sequence[Any],
    sizes: dict[Symbol, int],
    implementation: Callable[..., Any] | None = None,
) -> list[Any]:
    """The results of one node. Sizes that it gives are added to `sizes`."""
    try:
        results = (implementation or meaning(with_sizes(node.op, sizes), xp))(*operands)
    except TensorBackendError as error:
        _locate(error, node)
        raise
    results = as_arrays(xp, results)
    trusted = is_builtin(node.op)
    if not trusted:
        _check_kinds(node, specs, xp, results)
    for symbol, position, axis in node.binds:
        sizes[symbol] = int(results[position]) if axis is None else results[position].shape[axis]
    if not trusted:
        _check_shapes(node, specs, results, sizes)
    return results


def as_arrays(xp: Namespace, results: Any) -> list[Any]:
    """What an `evaluate` returned, as a list of arrays: NumPy gives scalars where others give 0-d arrays."""
    if isinstance(results, np.generic):
        return [xp.from_host(np.asarray(results))]
    results = () if results is None else results if isinstance(results, tuple) else (results,)
    return [xp.from_host(np.asarray(x)) if isinstance(x, np.generic) else x for x in results]


def late_checks(guards: Sequence[Guard], nodes: Sequence[Node | None]) -> list[SizeCheck | None]:
    """For each of `nodes`, run in this order: a check of the guards for which it gives the last missing size."""
    given_at = {symbol: at for at, node in enumerate(nodes) if node is not None for symbol, _, _ in node.binds}
    due: dict[int, list[Guard]] = {}
    for guard in guards:
        if places := [given_at[symbol] for symbol in guard.symbols if symbol in given_at]:
            due.setdefault(max(places), []).append(guard)
    return [checker(due[at]) if at in due else None for at in range(len(nodes))]


# Kernels trust specs, so an extension op that breaks its own must not get past here.


def _check_kinds(node: Node, specs: Sequence[Spec], xp: Namespace, results: list[Any]) -> None:
    if len(results) != len(node.results):
        raise _broken(node, f"{len(results)} results", len(node.results))
    for result, value in zip(results, node.results, strict=True):
        if not xp._backend.owns(result):
            raise _broken(node, f"a {type(result).__name__}", f"a {xp._backend.name} array")
        if xp.dtype_of(result) != specs[value].dtype or result.ndim != specs[value].ndim:
            raise _broken(node, f"{xp.dtype_of(result)}{list(result.shape)}", specs[value])


def _check_shapes(node: Node, specs: Sequence[Spec], results: list[Any], sizes: dict[Symbol, int]) -> None:
    for result, value in zip(results, node.results, strict=True):
        if tuple(result.shape) != (shape := concrete_shape(specs[value], sizes)):
            raise _broken(node, f"shape {tuple(result.shape)}", shape)
    for symbol, _, _ in node.binds:
        if symbol.bound is not None and sizes[symbol] > (bound := evaluate(symbol.bound, sizes)):
            raise _broken(node, f"an axis of length {sizes[symbol]}", f"at most {bound}")


def _broken(node: Node, gave: object, promised: object) -> ShapeError:
    return ShapeError(f"{name_of(node.op)} gave {gave}, but its infer promised {promised}", phase="run")
