"""Derivatives are mostly products in which zero times anything is zero. Written out, each takes five instructions.

`fma(x, y, 0)` has the same bits unless it is NaN, and arithmetic keeps a NaN. So a stretch of arithmetic is computed
with `fma`, and computed again, as written, only where one of its results is NaN.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorbackend.kernels.form import FLOATS, Kernel, Let, Load, Loop, Statement, Store, walk
from tensorbackend_numpy.codegen.arithmetic import CHAIN, QUICK_CHAIN
from tensorbackend_numpy.codegen.nests import inputs_of

_KEEP_NAN = frozenset({"add", "sub", "mul", "div", "neg"})
# With fewer products, looking for a NaN takes what was saved.
_FEWEST = 3


class Retry(NamedTuple):
    """If one of `results` is NaN in any lane, `statements` define them anew."""

    results: list[int]
    statements: list[Let | Load]


def with_chain_products(kernel: Kernel) -> Kernel:
    """An equivalent kernel, in which each such product is one `CHAIN`."""
    lets = {let.result: let for let in walk(kernel.body) if isinstance(let, Let)}
    factors = {number: found for number, let in lets.items() if (found := _factors(let, lets))}
    if not factors:
        return kernel
    used: set[int] = set()

    def rewritten(body: tuple[Statement, ...]) -> tuple[Statement, ...]:
        kept: list[Statement] = []
        for statement in reversed(body):
            if isinstance(statement, Let) and statement.result not in used:
                continue
            if isinstance(statement, Let) and statement.result in factors:
                statement = statement._replace(op=CHAIN, operands=factors[statement.result])
            used.update(_reads(statement))
            kept.append(
                statement._replace(body=rewritten(statement.body)) if isinstance(statement, Loop) else statement
            )
        return tuple(reversed(kept))

    return dataclasses.replace(kernel, body=rewritten(kernel.body))


def _factors(let: Let, lets: dict[int, Let]) -> tuple[int, ...]:
    """x and y, if `let` is `0 if x == 0 or y == 0 else x * y`."""

    def operands(value: int, op: str) -> tuple[int, ...]:
        return lets[value].operands if value in lets and lets[value].op == op else ()

    if let.op != "select" or let.dtype not in FLOATS:
        return ()
    either, zero, product = let.operands
    if zero not in lets or (lets[zero].op, lets[zero].literal) != ("const", 0):
        return ()
    factors = operands(product, "mul")
    tests = [operands(test, "eq") for test in operands(either, "or")]
    return factors if tests == [(factor, zero) for factor in factors] else ()


def uses_in(kernel: Kernel) -> Counter[int]:
    return Counter(value for statement in walk(kernel.body) for value in _reads(statement))


def speculated(statements: Sequence[Statement], uses: Counter[int]) -> Iterator[Statement | Retry]:
    """The same work, for statements that run one after another. `uses` are those of the whole kernel."""
    start, speculative = 0, set[int]()
    for position, statement in enumerate(statements):
        is_reached = not speculative.isdisjoint(_reads(statement))
        goes_on = isinstance(statement, Let) and (statement.op == CHAIN or (is_reached and statement.op in _KEEP_NAN))
        if isinstance(statement, Let) and goes_on:
            speculative.add(statement.result)
        elif is_reached or isinstance(statement, Loop | Store):
            yield from _stretch(statements[start:position], speculative, uses)
            # What comes before a loop or a store cannot be loaded again after it.
            start, speculative = position + 1, set()
            yield statement
    yield from _stretch(statements[start:], speculative, uses)


def _stretch(statements: Sequence[Statement], speculative: set[int], uses: Counter[int]) -> Iterator[Statement | Retry]:
    lets = [let for let in statements if isinstance(let, Let) and let.result in speculative]
    quick: dict[Statement, Let] = {let: let._replace(op=QUICK_CHAIN) for let in lets if let.op == CHAIN}
    inside = Counter(value for let in lets for value in let.operands)
    results = [let.result for let in lets if uses[let.result] > inside[let.result]]
    if len(quick) < _FEWEST + len(results) // 2 or not results:
        yield from statements
        return
    yield from (quick.get(statement, statement) for statement in statements)
    # Loading them again leaves their registers free meanwhile.
    loads = [
        load for load in statements if isinstance(load, Load) and not inputs_of(load) and load.results[0] in inside
    ]
    yield Retry(results, [*loads, *lets])


def _reads(statement: Statement) -> tuple[int, ...]:
    """For a loop, what it reduces."""
    return tuple(each.value for each in statement.reductions) if isinstance(statement, Loop) else inputs_of(statement)
