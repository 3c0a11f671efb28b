"""`tb.to_stablehlo`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tensorbackend.errors import DTypeError
from tensorbackend.export.facts import Analysis, Facts, Known, array_inputs, fact_of, of_dtype
from tensorbackend.export.module import Module, Tensor, Type
from tensorbackend.export.padded import Padded
from tensorbackend.export.spans import Span
from tensorbackend.export.turns import analyse_loop
from tensorbackend.export.writer import Writer, refusal
from tensorbackend.ops.checks import is_decision
from tensorbackend.program.program import Program, ancestors
from tensorbackend.program.sizes import Symbol
from tensorbackend.program.spec import concrete_shape
from tensorbackend.runtime.calls import bind_sizes, check_well_formed, gather_inputs
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.interpreter import interpret
from tensorbackend.tracing import nested


def to_stablehlo(program: Program, *example_args: Any) -> str:
    """`program` as the text of a StableHLO module, for arguments with the shapes and dtypes of these.

    Its function `main` takes a tensor for each array or number in the arguments, and gives the outputs, flat. Bindings
    are constants, and so are the inputs with a default that are left out. A Python int must keep its example's value.
    If a check fails as it runs, every float result is NaN. An op that StableHLO lacks raises `UnsupportedError`.
    """
    if not isinstance(program, Program):
        raise DTypeError(
            f"to_stablehlo takes a Program, as tb.trace gives, not {type(program).__name__}", phase="compile"
        )
    check_well_formed(program)
    sizes = bind_sizes(program, gather_inputs(program, example_args, None)[1])
    count = len(nested.flatten(example_args)[0])
    required = [value for value in program._inputs if value not in program._bindings]
    text = _module(program, required if count == len(required) else list(program._inputs[:count]), sizes)
    interpret(_checks_of_examples(program), *example_args)
    return text


def _module(program: Program, parameters: list[int], sizes: dict[Symbol, int]) -> str:
    module, specs = Module(), program._specs
    shapes = {value: concrete_shape(specs[value], sizes) for value in program._inputs + program._constants}
    main = module.block([Type(specs[value].dtype.name, shapes[value]) for value in parameters])
    given = dict(zip(parameters, main.arguments, strict=True))
    known = [
        Known(
            of_dtype(None, specs[value].dtype) if value in given else fact_of(program._bindings[value]),
            tuple(map(Span, shapes[value])),
        )
        for value in array_inputs(program)
    ]
    spans = [(symbol, Span(size)) for symbol, size in sizes.items()]
    facts = Facts(Analysis(Context("numpy"), analyse_loop), program, known, spans)
    with module.inside(main):
        inputs = [
            Padded(given[value] if value in given else module.constant(program._bindings[value]), shapes[value])
            for value in array_inputs(program)
        ]
        writer = Writer(module, facts, inputs, sizes.items())
        _require_fixed_shapes(program, facts)
        for value, symbol in program._size_inputs:
            writer.sizes.require(given[value].eq(writer.sizes.tensor(sizes[symbol])) if value in given else None)
        results = [_marked(module, x.tensor, writer.sizes.is_valid) for x in writer.outputs]
    return module.text(main, results)


def _require_fixed_shapes(program: Program, facts: Facts) -> None:
    givers = {symbol: node for node in program.nodes for symbol, _, _ in node.binds}
    for position, value in enumerate(program._outputs):
        for extent in program._specs[value].shape:
            if not isinstance(extent, int) and facts.span(extent).value is None:
                node = next(node for symbol, node in givers.items() if symbol in extent.symbols)
                raise refusal(node, f"it gives output {position} a length from data, and a module's shapes are fixed")


def _marked(module: Module, x: Tensor, is_valid: Tensor | None) -> Tensor:
    """StableHLO cannot raise, so a run that should have gives what is least likely to pass for an answer."""
    if is_valid is None:
        return x
    kind = np.dtype(x.dtype).kind
    ends = np.iinfo(x.dtype if kind in "iu" else np.int8)
    mark = {"b": False, "i": ends.min, "u": ends.max, "f": np.nan, "c": complex(np.nan, np.nan)}[kind]
    return is_valid.select(x, module.constant(mark, x.dtype))


def _checks_of_examples(program: Program) -> Program:
    """What is left of `program` to check its sizes, and the decisions that tracing took by looking at data."""
    others = {position for position, node in enumerate(program.nodes) if node.operands and not is_decision(node.op)}
    bare = replace(program, _outputs=(), _nesting=None)
    return replace(bare, nodes=tuple(ancestors(bare, others)))
