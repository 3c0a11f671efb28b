"""From a caller's arguments to a program's inputs and sizes, and from its outputs back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import optree

from tensorbackend.compiler.places import Layout
from tensorbackend.errors import DTypeError, GuardError, ShapeError, TensorBackendError
from tensorbackend.program.instances import attribute_names, is_users_dataclass, static_fields
from tensorbackend.program.program import Program
from tensorbackend.program.sizes import Extent, Size, Symbol, evaluate, symbols_of
from tensorbackend.program.source import Source, as_tuple
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.context import Context, choose_context, unwrapped


def gather_inputs(
    program: Program, args: Sequence[Any], backend: str | Backend | Context | None
) -> tuple[Context, list[Any]]:
    """Where the call runs, and an array there for each input and then each constant (an int for a size input)."""
    leaves = list(map(unwrapped, _leaves(list(args))))
    required = [value for value in program._inputs if value not in program._bindings]
    given = dict(zip(required if len(leaves) == len(required) else program._inputs, leaves, strict=False))
    if len(leaves) > len(program._inputs) or any(value not in given for value in required):
        optional = len(program._inputs) - len(required)
        raise DTypeError(
            f"the program takes {len(program._inputs)} inputs{f' ({optional} with a default)' * bool(optional)}, "
            f"but got {len(leaves)}",
            phase="run",
        )
    context = choose_context(leaves, backend)
    sizes = dict(program._size_inputs)
    inputs = []
    for position, value in enumerate(program._inputs + program._constants):
        leaf, spec = given[value] if value in given else program._bindings[value], program._specs[value]
        if type(leaf) in (bool, int, float, complex) and np.result_type(spec.dtype, leaf) == spec.dtype:
            leaf = np.asarray(leaf, spec.dtype)
        array = context.asarray(leaf)
        if (dtype := context._xp.dtype_of(array)) != spec.dtype:
            raise DTypeError(f"input {position} must be {spec}, but got {dtype}{list(array.shape)}", phase="run")
        if array.ndim != spec.ndim:
            raise ShapeError(f"input {position} must be {spec}, but got shape {tuple(array.shape)}", phase="run")
        inputs.append(int(array) if value in sizes else array)
    return context, inputs


def bind_sizes(program: Program, inputs: Sequence[Any]) -> dict[Symbol, int]:
    """The sizes that `inputs` give, once their shapes and every guard that does not wait for data are checked."""
    by_value = dict(zip(program._inputs + program._constants, inputs, strict=True))
    sizes = {symbol: by_value.pop(value) for value, symbol in program._size_inputs}
    axes = [
        (value, extent, length)
        for value, array in by_value.items()
        for extent, length in zip(program._specs[value].shape, array.shape, strict=True)
    ]
    # Most axes are a plain symbol, and simply give it its value.
    axes = [
        (value, extent, length)
        for value, extent, length in axes
        if not (isinstance(extent, Size) and type(s := extent.atom) is Symbol and sizes.setdefault(s, length) == length)
    ]
    for _, extent, length in axes:
        if isinstance(extent, Size) and not extent.symbols <= sizes.keys() and (line := _line(extent, sizes.keys())):
            symbol, scale = line
            sizes[symbol] = max((length - evaluate(extent, {**sizes, symbol: 0})) // scale, 0)
    for value, extent, length in axes:
        if evaluate(extent, sizes) != length:
            known = ", ".join(sorted(f"{symbol.name} = {sizes[symbol]}" for symbol in symbols_of([extent])))
            raise GuardError(
                f"input {list(program._inputs + program._constants).index(value)} must be {program._specs[value]}"
                f"{known and f' with {known}'}, but got shape {tuple(by_value[value].shape)}"
            )
    for guard in program.guards:
        if not guard.is_given and guard.symbols <= sizes.keys():
            guard.check(sizes)
    return sizes


def size_binder(program: Program) -> Callable[[Sequence[Any]], dict[Symbol, int]]:
    """`bind_sizes` for a program that is called with many sizes."""
    slowly, source = partial(bind_sizes, program), Source()
    size_inputs = dict(program._size_inputs)
    given: dict[Symbol, str] = {}
    lengths: list[tuple[Extent, str]] = []
    for position, value in enumerate(program._inputs + program._constants):
        if value in size_inputs:
            given[size_inputs[value]] = f"inputs[{position}]"
        elif shape := program._specs[value].shape:
            names = [f"n{position}_{axis}" for axis in range(len(shape))]
            source.lines.append(f"{as_tuple(names)} = inputs[{position}].shape")
            lengths += zip(shape, names, strict=True)
    for extent, name in lengths:
        if isinstance(extent, Size) and type(extent.atom) is Symbol:
            given.setdefault(extent.atom, name)
    if not symbols_of(extent for extent, _ in lengths) <= given.keys():
        return slowly
    source.lines += ["sizes = {}", *[f"sizes[{source.name(symbol)}] = {name}" for symbol, name in given.items()]]
    giving = set(given.values())
    tests = [f"{source.size(extent)} == {name}" for extent, name in lengths if name not in giving]
    relations = [guard.relation for guard in program.guards if not guard.is_given and guard.symbols <= given.keys()]
    tests += [f"{source.size(each.left)} {each.operator} {source.size(each.right)}" for each in relations]
    source.lines += ["holds = True", *[f"holds &= {test}" for test in tests]]
    return source.function(["inputs"], f"sizes if holds else {source.name(slowly)}(inputs)")


def layouts_of(inputs: Sequence[Any], sizes: dict[Symbol, int]) -> tuple[Layout, ...] | None:
    """The class of each input; the strides that the classes leave open are added to `sizes`.

    None if a stride is no whole number of elements, as in a complex field of a structured array.
    """
    layouts = []
    for position, x in enumerate(inputs):
        if type(x) is int or x.flags.c_contiguous:
            layouts.append(Layout())
            continue
        if any(stride % x.dtype.itemsize for stride in x.strides):
            return None
        strides = [stride // x.dtype.itemsize for stride in x.strides]
        layouts.append(Layout.of(x.shape, strides))
        sizes.update({s: strides[axis] for axis, s in layouts[-1].stride_symbols(position, x.ndim).items()})
    return tuple(layouts)


def nest_outputs(program: Program, outputs: Sequence[Any]) -> Any:
    return tuple(outputs) if program._nesting is None else program._nesting.unflatten(outputs)


def check_well_formed(program: Program) -> None:
    """Refuse, with a compile-phase error, a program that cannot be run whatever its inputs."""

    def refuse(problem: str) -> TensorBackendError:
        return TensorBackendError(f"the program is malformed: {problem}", phase="compile")

    defined: set[int] = set()

    def define(value: int, again: str) -> None:
        if value in defined or not 0 <= value < len(program._specs):
            raise refuse(f"value %{value} {again if value in defined else 'has no spec'}")
        defined.add(value)

    for value in program._inputs + program._constants:
        define(value, "is an input twice")
    for node in program.nodes:
        if missing := [value for value in node.operands if value not in defined]:
            raise refuse(f"operand %{missing[0]} is missing: nothing produces it before its use")
        for value in node.results:
            define(value, "has two producers")
    if missing := [value for value in program._outputs if value not in defined]:
        raise refuse(f"output %{missing[0]} is missing: nothing produces it")
    if missing := [value for value in program._constants if value not in program._bindings]:
        raise refuse(f"constant %{missing[0]} has no binding")
    _check_sizes_are_given(program, [program._specs[value] for value in program._inputs])


def _check_sizes_are_given(program: Program, specs: list[Spec]) -> None:
    extents = [(i, extent) for i, spec in enumerate(specs) for extent in spec.shape if isinstance(extent, Size)]
    known = {symbol for _, symbol in program._size_inputs} | {e.atom for _, e in extents if isinstance(e.atom, Symbol)}
    for position, extent in extents:
        if any(symbol.from_data for symbol in extent.symbols):
            raise ShapeError(
                f"input {position} is {program.inputs[position]}, but a bound is not a size. Give that axis a name.",
                phase="compile",
            )
        if line := _line(extent, known):
            known.add(line[0])
    known.update(symbol for node in program.nodes for symbol in node.new_symbols)
    needed = symbols_of(extent for spec in program._specs for extent in spec.shape)
    if unknown := {s for s in needed.union(*(g.symbols for g in program.guards)) - known if not s.from_data}:
        names = ", ".join(sorted(symbol.name for symbol in unknown))
        raise ShapeError(f"no input gives the size {names}. Let each name stand alone on some axis.", phase="compile")


def _line(extent: Size, known: Any) -> tuple[Symbol, int] | None:
    """The only symbol of `extent` that is not known, and its coefficient, if `extent` is linear in it."""
    unknown = [symbol for symbol in extent.symbols if symbol not in known]
    if len(unknown) != 1:
        return None
    scale = dict(extent.terms).get((unknown[0],), 0)
    return (unknown[0], scale) if unknown[0] not in symbols_of([extent - scale * unknown[0].size]) else None


def _leaves(tree: Any) -> list[Any]:
    """In the order in which `trace` made inputs of them."""
    found = []
    for leaf in optree.tree_leaves(tree):
        if is_users_dataclass(kind := type(leaf)):
            found += _leaves([getattr(leaf, name) for name in attribute_names(leaf) if name not in static_fields(kind)])
        else:
            found.append(leaf)
    return found
