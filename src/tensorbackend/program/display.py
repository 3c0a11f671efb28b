"""A program as HTML for notebooks: a table of its nodes, and their graph as SVG."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from html import escape
from typing import TYPE_CHECKING

from tensorbackend.program.op import Op, name_of

if TYPE_CHECKING:
    from tensorbackend.program.program import Program

_MOST_NODES = 200
_WIDTH, _HEIGHT, _GAP = 130, 24, 22


def as_html(program: Program, describe_payload: Callable[[Op], list[str]]) -> str:
    def values(numbers: tuple[int, ...]) -> str:
        return ", ".join(f"%{number}" for number in numbers)

    def specs(numbers: tuple[int, ...]) -> str:
        return ", ".join(str(program._specs[number]) for number in numbers)

    # Each row is a box of the graph too: what it is called, what it reads, what it gives, and its payload.
    rows: list[tuple[str, tuple[int, ...], tuple[int, ...], str]]
    rows = [("input", (), (value,), "") for value in program._inputs]
    rows += [("constant", (), (value,), "") for value in program._constants]
    rows += [(name_of(n.op), n.operands, n.results, ", ".join(describe_payload(n.op))) for n in program.nodes]
    rows.append(("return", program._outputs, (), ""))
    shown = rows[:_MOST_NODES]
    cells = [("value", "type", "op", "operands", "payload")]
    cells += [(values(results), specs(results), name, values(reads), text) for name, reads, results, text in shown]
    table = "".join(
        "<tr>" + "".join(f"<{tag} style='text-align:left'>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th"] + ["td"] * len(shown), cells, strict=True)
    )
    notes = [f"guard {guard}" for guard in program.guards[:_MOST_NODES]]
    notes += [f"{len(rows) - len(shown)} more rows are in str(program)"] * (len(rows) > len(shown))
    return (
        f"<div><b>{escape(repr(program))}</b><table>{table}</table>"
        + "".join(f"<div><code>{escape(note)}</code></div>" for note in notes)
        + _graph([(name, reads, results) for name, reads, results, _ in shown])
        + "</div>"
    )


def _graph(boxes: list[tuple[str, tuple[int, ...], tuple[int, ...]]]) -> str:
    """Each box stands one level below the lowest that it reads."""
    places: dict[int, tuple[int, int]] = {}
    filled: Counter[int] = Counter()
    shapes = []
    for name, reads, results in boxes:
        sources = [places[value] for value in reads if value in places]
        y = max((top + _HEIGHT + _GAP for _, top in sources), default=1)
        x = 1 + filled[y] * (_WIDTH + _GAP)
        filled[y] += 1
        places.update(dict.fromkeys(results, (x, y)))
        middle = _WIDTH // 2
        shapes += [f"<path d='M{a + middle} {b + _HEIGHT}L{x + middle} {y}' stroke='gray'/>" for a, b in sources]
        label = f"%{results[0]} {name}" if results else name
        shapes.append(
            f"<g><title>{escape(label)}</title><rect x='{x}' y='{y}' width='{_WIDTH}' height='{_HEIGHT}' rx='4' "
            f"fill='#e8eef7' stroke='gray'/><text x='{x + middle}' y='{y + 16}' text-anchor='middle' font-size='12' "
            f"fill='black'>{escape(label[:20])}</text></g>"
        )
    width, height = max(filled.values()) * (_WIDTH + _GAP), max(filled) + _HEIGHT + 2
    return f"<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}'>{''.join(shapes)}</svg>"
