"""Prints the manual's list of what traces: `python tools/coverage_table.py > docs/coverage.md`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

import tensorbackend  # noqa: F401  (importing it fills the tables)
from tensorbackend.tracing.array import FUNCTIONS, Array
from tensorbackend.tracing.ufuncs import COMPOSED, UFUNCS

INTRODUCTION = """\
# What traces

This page is generated from the code by `tools/coverage_table.py`.

Each name below takes NumPy's arguments and gives NumPy's result: the values, the dtype, the Python type, the order in
memory, and a view where NumPy gives a view. `cupy.NAME` traces wherever `np.NAME` does. An argument that cannot be
traced, such as `np.histogram(x, bins="auto")`, is never ignored: `jit` leaves that call to NumPy, as an
[outside call](effects.md#outside-calls). So it does with any other NumPy function.

```python
import numpy as np
import tensorbackend as tb


def roughness(u):
    edged = np.pad(u, 1, mode="wrap")
    return np.percentile(np.abs(np.diff(edged, 2, axis=0)), 90)


u = np.random.default_rng(0).random((40, 30))
assert np.isclose(tb.jit(roughness, strict=True)(u), roughness(u))
```

Where NumPy leaves a result open, ours may differ: `np.empty` holds zeros, `np.unique_values` ascends, and
`overwrite_input=True` leaves the input as it was. NumPy's warnings, such as the one for the mean of an empty slice, are
not repeated. Where releases of NumPy or SciPy differ, [the installed one decides](numerics.md#releases).
"""

# Methods have rows of their own, and `row_stack` is gone from NumPy 2.5.
NOT_LISTED = ("ndarray.", "ufunc.", "row_stack")

GROUPS = {
    "Conversion": "conversion",
    "New arrays": "creation brackets",
    "Shapes and views": "shapes views manipulation",
    "Joining, repeating and padding": "joining",
    "Choosing elements": "picking",
    "Functions of each element": "values elementwise",
    "Reductions": "reductions",
    "Statistics": "statistics quantiles histograms",
    "Sorting and sets": "ordering",
    "Products": "products einsum",
    "Diagonals and triangles": "matrices",
    "Sampled functions": "calculus",
    "Polynomials": "polynomials",
    "Questions": "queries",
}
"""The modules whose functions go in each row. A name with a package of its own goes by that instead."""


def rows() -> dict[str, Iterable[str]]:
    titles = {module: title for title, modules in GROUPS.items() for module in modules.split()}
    table: dict[str, list[str]] = defaultdict(list, {title: [] for title in GROUPS})
    for name, function in FUNCTIONS.items():
        package, _, last = name.rpartition(".")
        if package in ("scipy", "ma") or last == "<lambda>" or "._" in name:
            continue  # These are other releases' keys for what is listed, or what SciPy's own Python calls.
        if package.startswith("scipy"):
            table[f"`{package}`"].append(last)
        elif package in ("linalg", "fft"):
            table[f"`np.{package}`"].append(last)
        elif hasattr(np, name.removesuffix("[]").partition(".")[0]) and not name.startswith(NOT_LISTED):
            module = getattr(function, "func", function).__module__.rpartition(".")[2]
            table[titles.get(module, "Products")].append(name.removesuffix("[]"))
    table["`scipy.special`, besides its ufuncs"] = table.pop("`scipy.special`")
    ufuncs = {name: getattr(np, name) for name in np.__all__ if isinstance(getattr(np, name), np.ufunc)}
    return {
        "Array methods and attributes": filter(_is_provided, dir(np.ndarray)),
        "Ufuncs, with `out=`, `where=`, `dtype=` and the other keywords": [
            name for name, ufunc in ufuncs.items() if ufunc.__name__ in (*UFUNCS, *COMPOSED)
        ],
        "Methods of ufuncs": [name for name in dir(np.ufunc) if f"ufunc.{name}" in FUNCTIONS and name[0] != "_"],
        **{title: table[title] for title in [*GROUPS, *sorted(table.keys() - GROUPS.keys())]},
    }


def _is_provided(name: str) -> bool:
    return (
        name[0] != "_"
        and name != "resize"
        and hasattr(np.empty((1, 1)), name)  # Before NumPy 2.4, `ptp` is there only to say that it has gone.
        and (f"ndarray.{name}" in FUNCTIONS or name in FUNCTIONS or hasattr(Array, name))
    )


def page() -> str:
    lines = [f"| {title} | {', '.join(f'`{name}`' for name in sorted(names))} |" for title, names in rows().items()]
    return "\n".join([INTRODUCTION, "| Area | Names |", "|---|---|", *lines, ""])


if __name__ == "__main__":
    print(page(), end="")
