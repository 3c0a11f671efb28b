"""opt_einsum chooses its path for the example's sizes, and takes its own steps on arrays of any size."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from tensorbackend.einsum.paths import as_pairs, guard_path
from tensorbackend.tracing.convert import is_numeric
from tensorbackend.tracing.symint import extent_of, trace_in


def contract(*arguments: Any, out: Any = None, backend: Any = "auto", **options: Any) -> Any:
    import opt_einsum

    places = _places_of_operands(arguments)
    if all(is_numeric(arguments[place]) for place in places):
        shaped = [getattr(x, "shape", ()) if place in places else x for place, x in enumerate(arguments)]
        if (expression := _for_any_sizes(shaped, options)) is not None:
            return expression(*[arguments[place] for place in places], out=out, backend=backend)
    return opt_einsum.contract(*arguments, out=out, backend=backend, **options)


def contract_expression(*arguments: Any, **options: Any) -> Any:
    import opt_einsum

    return _for_any_sizes(arguments, options) or opt_einsum.contract_expression(*arguments, **options)


def _places_of_operands(arguments: Sequence[Any]) -> range:
    is_text = bool(arguments) and isinstance(arguments[0], str)
    return range(1, len(arguments)) if is_text else range(0, len(arguments) - 1, 2)


def _for_any_sizes(arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """The expression, given shapes for operands. None if no size is traced, or if their values matter after all."""
    import opt_einsum

    shapes = {place: arguments[place] for place in _places_of_operands(arguments)}
    optimize, trace = options.get("optimize", True), trace_in(*shapes.values())
    if trace is None or not optimize or not options.keys() <= {"optimize", "use_blas"}:
        return None
    likely = {place: tuple([trace.guards._hint(extent_of(n)) for n in shape]) for place, shape in shapes.items()}
    if any(None in shape for shape in likely.values()):
        return None
    examples = [SimpleNamespace(shape=likely[place]) if place in likely else x for place, x in enumerate(arguments)]
    try:
        path, info = opt_einsum.contract_path(*examples, **options)
    except ValueError:
        return None  # It is an error only for these sizes.
    if isinstance(optimize, str | bool) and trace.root.can_retrace:
        terms, extents = info.input_subscripts.split(","), dict[str, Any]()
        for term, shape, example in zip(terms, shapes.values(), likely.values(), strict=True):
            sizes = zip(term, shape, example, strict=True)
            extents |= {label: extent_of(size) for label, size, value in sizes if value == info.size_dict[label]}
        *numbered, output = [tuple(map(list(extents).index, term)) for term in (*terms, info.output_subscript)]
        guard_path(numbered, output, as_pairs(path, len(terms)), list(extents.values()), trace)
    return opt_einsum.contract_expression(info.eq, *likely.values(), **options | {"optimize": path})
