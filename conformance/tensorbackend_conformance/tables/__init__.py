"""The cases of every primitive, by area. No expected answer comes from our own code."""

from tensorbackend_conformance.rows import Row
from tensorbackend_conformance.tables import axes, control, elementwise, filters, linalg, movement, regions, sparse

TABLES: dict[str, list[Row]] = {
    "arithmetic": elementwise.ARITHMETIC,
    "logic": elementwise.LOGIC,
    "conversions": elementwise.CONVERSIONS,
    "functions": elementwise.FUNCTIONS + elementwise.SPECIAL,
    "views": movement.VIEWS,
    "indexing": movement.INDEXING,
    "reductions": axes.REDUCTIONS,
    "sorting": axes.SORTING,
    "products": linalg.PRODUCTS,
    "linalg": linalg.SOLVING + linalg.FACTORISATIONS + linalg.PIVOTING + linalg.DRIVERS + linalg.BANDED,
    "fft": axes.FOURIER,
    "sparse": sparse.SPARSE,
    "sliding": filters.SLIDING,
    "filters": filters.FILTERS,
    "control": control.CONTROL + regions.REGIONS + regions.SIZES,
}

LIBRARY_AREAS = ("sorting", "linalg", "fft", "sparse", "filters")
"""Those whose primitives run as calls to the array library, and not as kernels."""
