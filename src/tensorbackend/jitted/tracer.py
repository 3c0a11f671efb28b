"""Traces one call of a jitted function."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from tensorbackend.capture.watch import Place
from tensorbackend.jitted.inputs import Inputs
from tensorbackend.jitted.overlap import Overlap, find_overlap
from tensorbackend.jitted.results import Results
from tensorbackend.jitted.version import Call, Settings, Version
from tensorbackend.ops.checks import Require
from tensorbackend.program.op import name_of
from tensorbackend.program.program import Program
from tensorbackend.tracing.trace import refuse

_ARGUMENTS, _KEYWORDS = Place("args", "the number of arguments"), Place("kwargs", "the set of keywords")
_FUNCTION = Place("function", "the function")


def trace_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    settings: Settings,
    varying: Collection[str],
) -> Call | tuple[Inputs, Exception]:
    """A version that serves this call; or else what had been read when tracing failed, and the error."""
    overlap: Overlap | None = None
    by_identity = False
    while True:
        inputs = Inputs(settings.backend, varying, overlap)
        inputs.serves_copies = settings.is_copy
        inputs.compares_identity = by_identity
        try:
            with inputs, inputs.trace.active(), _no_random_draws(), _no_real_changes(inputs):
                results = Results(inputs, _run(inputs, function, args, kwargs))
                if inputs.trace.refusal is not None:
                    raise inputs.trace.refusal
                if inputs.trace.failure is not None:
                    raise refuse(f"it catches an error that depends on data: {inputs.trace.failure}")
                if (label := inputs.changed_behind_pins()) is not None:
                    raise refuse(f"it changes {label}, which code that cannot be traced may read")
                if inputs.compares_identity and not by_identity and inputs.has_twins():
                    by_identity = True
                    continue
                inputs.trace.settle_doubts()
                version = Version(inputs, results, settings)
                _check_effects(version.program)
                # Only now do we know which arrays are written, and so whether their overlap matters.
                arrays = {label: array for label, array in inputs.arrays().items() if label in version.labels}
                found = find_overlap(arrays, version.written)
                if (found and found.windows) == (overlap and overlap.windows):
                    return version.call(inputs, results)
                if overlap is not None:
                    raise refuse("its arrays overlap in a way that depends on what it does")
                overlap = found
        except MemoryError:
            raise
        except Exception as error:
            # NumPy may have put its own error in the place of our refusal.
            return inputs, inputs.trace.refusal or error
        finally:
            inputs.release()


def _run(inputs: Inputs, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    watch = inputs.watch
    watch.demand(_ARGUMENTS, f"len(args) == {len(args)}", of_type=True)
    watch.demand(_KEYWORDS, f"list(kwargs) == {list(kwargs)}" if kwargs else "not kwargs", of_type=True)
    inputs.note_owner(function)

    def shadow(obj: Any, expression: str, label: str) -> Any:
        return inputs.for_use(inputs.shadow(obj, watch.read(expression, label, is_argument=True)))

    args = tuple([shadow(arg, f"args[{i}]", f"argument {i}") for i, arg in enumerate(args)])
    kwargs = {name: shadow(arg, f"kwargs[{name!r}]", f"argument {name}") for name, arg in kwargs.items()}
    if inputs.serves_copies:
        rebuilt = inputs.for_use(inputs.shadow(function, _FUNCTION), True)
    else:
        rebuilt = inputs.root(function)
    inputs.settle_context()
    return rebuilt(*args, **kwargs)


def _check_effects(program: Program) -> None:
    """A run that is abandoned midway, for another trace's, must have done nothing."""
    done = None
    for node in program.nodes:
        is_decision = isinstance(node.op, Require) and node.op.error == "guard"
        is_guarded = any(symbol in guard.symbols for symbol, _, _ in node.binds for guard in program.guards)
        if done is not None and (is_decision or is_guarded):
            raise refuse(f"it takes a decision on data after {name_of(done)}, which has effects")
        done = node.op if node.op.effects else done


@contextmanager
def _no_real_changes(inputs: Inputs) -> Iterator[None]:
    """Undo changes to objects that have no shadow: the function is about to run again, and make them itself."""
    try:
        yield
    finally:
        changed = inputs.undo_changes()
    if changed:
        raise refuse(f"it changes {changed[0]}, which a trace cannot repeat")


@contextmanager
def _no_random_draws() -> Iterator[None]:
    """Notice draws from the global generators by code that we could not rebuild, and undo them."""
    numpys = sys.modules.get("numpy.random")

    def states() -> tuple[Any, Any]:
        return random.getstate(), numpys and pickle.dumps(numpys.get_state(legacy=False))

    before, saved = states(), numpys and numpys.get_state(legacy=False)
    try:
        yield
    finally:
        if drew := states() != before:
            random.setstate(before[0])
            if numpys:
                numpys.set_state(saved)
    if drew:
        raise refuse("it draws random numbers, which a trace would freeze")
