"""Cut a product into tiles, which our threads each give to a single-threaded routine.

The tiles depend on the sizes and the machine, not on the number of threads, so neither does the result.
"""

from __future__ import annotations

import os
from array import array
from functools import cache, partial
from math import prod

import numpy as np

from tensorbackend.errors import UnsupportedError
from tensorbackend.kernels.launch import Product, Window
from tensorbackend_numpy.native.machine import Processor
from tensorbackend_numpy.native.table import (
    ADDRESS,
    PARALLEL_NS,
    SCRATCH,
    Cut,
    Grid,
    address_of,
    chunk_nanoseconds,
    chunk_tiles,
)
from tensorbackend_numpy.products.blas import BLAS_THREADS, blas
from tensorbackend_numpy.products.routines import DIRECT_DEPTH, PATCH_VECTORS, Axis, blas_callers, direct, packed_bytes

# BLAS's letter, the real type, and the bytes in an element.
_DTYPES = {
    "float32": ("s", "float32", 4),
    "float64": ("d", "float64", 8),
    "complex64": ("c", "float32", 8),
    "complex128": ("z", "float64", 16),
}
_CORES = min(os.cpu_count() or 1, BLAS_THREADS)
_LONGEST_TILE_NS = 200_000_000
# BLAS copies both operands of every tile, which smaller tiles than this do not repay.
_LEAST_BLOCK = 48
_MOST_PARTIAL_BYTES = 4 << 20
_DEEP_PART = 256
# A band of the right operand is read once for every few rows, so it should stay in the first cache. A tile's
# rows of the left operand are read once for every band, and should stay in the second.
_BAND_BYTES, _LEFT_BYTES = 16 << 10, 128 << 10


def product_steps(product: Product, processor: Processor) -> list[Grid]:
    """The routines of a dtype are built on its first product, whichever that needs, so that no new size waits."""
    _, real, size = _DTYPES[product.dtype]
    callers = blas_callers(processor).addresses
    direct(real, processor)
    if product.dtype == real and _suits_direct(product):
        depth = _direct_depth(product)
        make = partial(_direct_step, processor=processor, depth=depth)
    else:
        product = _transposed(product) if product.n == 1 else product
        blocks = _blas_blocks(product, size)
        depth = blocks[Axis.K]
        caller = "gemv" if product.m == 1 else "gram" if _is_gram(product) else "gemm"
        make = partial(_blas_step, blocks=_square(blocks) if caller == "gram" else blocks, function=callers[caller])
    if depth == product.k:
        return [make(product, 0)]

    # The parts of a long sum go to the scratch buffer, and a row of ones adds them up.
    out_bytes, parts = prod(product.batch) * product.m * product.n * size, -(-product.k // depth)
    step = make(product._replace(out=product.out._replace(buffer=SCRATCH, offset=0)), out_bytes)
    real_size = _DTYPES[real][2]
    ones, partials = Window(ADDRESS, address_of(_one(real)), (0, 0)), Window(SCRATCH, 0, (out_bytes, real_size))
    total = Product(real, (), 1, out_bytes // real_size, parts, ones, partials, product.out)
    return [step._replace(scratch_bytes=parts * out_bytes), _direct_step(total, 0, processor, parts)]


@cache
def _one(dtype: str) -> array[int]:
    return array("q", np.ones(1, dtype).tobytes().ljust(16, b"\0"))


def _transposed(product: Product) -> Product:
    """The same product of a matrix and a column, as one of a row and a matrix."""
    left, right = (
        window._replace(strides=(*window.strides[:-2], window.strides[-1], window.strides[-2]))
        for window in (product.right, product.left)
    )
    return product._replace(m=product.n, n=product.m, left=left, right=right)


def _nanoseconds(product: Product, size: int, call_ns: float) -> float:
    m, n, k = product.m, product.n, product.k
    arithmetic = m * n * k * size / 160 * (2 if product.dtype[0] == "c" else 1)
    return prod(product.batch) * (call_ns + arithmetic + (m * k + k * n + m * n) * size / 40)


def _suits_direct(product: Product) -> bool:
    m, n, k = product.m, product.n, product.k
    if k > DIRECT_DEPTH:
        parts = -(-k // _direct_depth(product))
        partial_bytes = parts * prod(product.batch) * m * n * _DTYPES[product.dtype][2]
        has_room = parts <= DIRECT_DEPTH and partial_bytes <= _MOST_PARTIAL_BYTES
        return has_room and 1 < min(m, n) <= 32 and max(m, n) <= 128
    if m == 1 or n == 1:
        return m * n * k <= 512
    if k <= 16 or m * n * k <= 96**3:
        return True
    if m <= 32:
        return m <= 8 or n * k <= 1 << 17  # Past that, BLAS reads the right operand in a better order.
    # It reads the left operand where it lies, which is slow down the columns of a large one.
    return min(n, k) <= 64 and product.left.strides[-1] < product.left.strides[-2]


def _direct_depth(product: Product) -> int:
    """Equal parts of a sum that is too long, and an even number of them."""
    return product.k if product.k <= DIRECT_DEPTH else -(-product.k // (2 * -(-product.k // (2 * _DEEP_PART))))


def _cuts(product: Product, size: int, blocks: list[int], part_bytes: int) -> list[Cut]:
    (*_, left_m, left_k), (*_, right_k, right_n) = product.left.strides, product.right.strides
    dimensions = [
        (Axis.N, product.n, (0, right_n, size)),
        (Axis.M, product.m, (left_m, 0, product.n * size)),
    ]
    cuts = [
        Cut(-(-extent // blocks[axis]), axis, blocks[axis], [blocks[axis] * stride for stride in strides])
        for axis, extent, strides in dimensions
    ]
    depth = blocks[Axis.K]
    cuts.append(Cut(-(-product.k // depth), Axis.K, depth, [depth * left_k, depth * right_k, part_bytes]))
    for index in reversed(range(len(product.batch))):
        is_last = index == len(product.batch) - 1
        block = blocks[Axis.BATCH] if is_last else 1
        steps = [block * window.strides[index] for window in (product.left, product.right, product.out)]
        cuts.append(Cut(-(-product.batch[index] // block), Axis.BATCH, block if is_last else 0, steps))
    return [cut for cut in cuts if cut.tiles > 1]


def _step(product: Product, function: int, blocks: list[int], rest: list[int], ns: float, cuts: list[Cut]) -> Grid:
    pointers = [product.left[:2], product.right[:2], product.out[:2]]
    numbers = [product.m, product.n, product.k, product.batch[-1] if product.batch else 1, *blocks, *rest]
    return Grid(function, pointers, len(Axis), numbers, ns, cuts, chunk_tiles(cuts, ns))


def _direct_step(product: Product, part_bytes: int, processor: Processor, depth: int) -> Grid:
    """`depth` is the length of each part of the sum."""
    size = _DTYPES[product.dtype][2]
    nanoseconds = _nanoseconds(product, size, 15)
    m, n = product.m, product.n
    left, right, out = product.left.strides, product.right.strides, product.out.strides
    down, across = right[-2:]
    # Rows that are far apart evict one another, which matters if there are many.
    copies = (n > 1 and across != size) or (down > 512 and depth > 16 and m * n > 16)
    band = _band(n, depth, size, copies, processor)
    blocks = [m, n, depth, product.batch[-1] if product.batch else 1]
    if nanoseconds >= PARALLEL_NS:
        # How much of one matrix a tile should be.
        share = chunk_nanoseconds(nanoseconds) / nanoseconds * prod(product.batch) * product.k / depth
        rows = min(int(share * m * -(-n // band)), _LEFT_BYTES // (size * depth) if n > band else m)
        blocks[Axis.BATCH] = min(max(int(share), 1), blocks[Axis.BATCH])
        blocks[Axis.M] = min(m, max(rows // 4 * 4, 64 if copies else 32)) if rows < m else m
        blocks[Axis.N] = min(n, max(int(share * m / blocks[Axis.M] * n) // band, 1) * band)
    # Prefetch down short rows, and along long ones.
    is_narrow = n * size < 2048
    ahead = [8 * down if is_narrow else band * size, 16 * n * size if is_narrow or band * size < 512 else 256]
    rest = [*(0, *left)[-3:], *(0, *right)[-3:], out[-3] if product.batch else 0, band, copies, *ahead]
    function = direct(product.dtype, processor).addresses["direct"]
    return _step(product, function, blocks, rest, nanoseconds, _cuts(product, size, blocks, part_bytes))


def _band(n: int, depth: int, size: int, copies: bool, processor: Processor) -> int:
    """How many columns to take at a time. If they are copied, they must fit the routine's room."""
    patch = PATCH_VECTORS * processor.vector_bytes // size
    if n <= 3 * patch and (not copies or n * depth * size <= packed_bytes(processor)):
        return n  # The left operand is then read only once.
    return min(n, max(_BAND_BYTES // (depth * size) // patch, 1) * patch)


def _blas_blocks(product: Product, size: int) -> list[int]:
    """Halve the longest side of a tile until there is one for each core and none delays Ctrl-C for long."""
    m, n, k = product.m, product.n, product.k
    tiles, nanoseconds = prod(product.batch), _nanoseconds(product, size, 200)
    if blas().threads is None:
        cores, nanoseconds = 1, nanoseconds / _CORES
    else:
        cores = _CORES
    blocks, partial_bytes = [m, n, k, 1], tiles * m * n * size

    def is_too_coarse() -> bool:
        is_uneven = tiles % cores != 0 and tiles < 6 * cores
        return nanoseconds / tiles > (PARALLEL_NS * 1.5 if is_uneven else _LONGEST_TILE_NS)

    while is_too_coarse():
        axis = Axis.M if blocks[Axis.M] >= blocks[Axis.N] else Axis.N
        is_deep = blocks[Axis.K] >= max(8 * blocks[axis], 512)
        if is_deep and 2 * partial_bytes <= _MOST_PARTIAL_BYTES and blocks[Axis.K] * DIRECT_DEPTH >= 2 * k:
            axis, partial_bytes = Axis.K, 2 * partial_bytes
        elif blocks[axis] < 2 * _LEAST_BLOCK:
            break
        blocks[axis] = -(-blocks[axis] // 8) * 4
        tiles *= 2
    return blocks


def _is_gram(product: Product) -> bool:
    """Whether a matrix is multiplied by its own transpose, which takes half the work."""
    return product.m == product.n >= _LEAST_BLOCK and _transposed(product).left == product.left


def _square(blocks: list[int]) -> list[int]:
    """Half of the tiles will have nothing to do, so where there are several they are made smaller."""
    side = min(blocks[Axis.M], blocks[Axis.N])
    if blocks[Axis.M] != blocks[Axis.N] and side >= 4 * _LEAST_BLOCK:
        side = -(-side // 8) * 4
    return [side, side, *blocks[Axis.K :]]


def _layout(window: Window, rows: int, columns: int, size: int) -> tuple[int, int]:
    """Whether BLAS is to transpose the matrix, and the elements between its rows, or columns if so."""
    down, across = window.strides[-2:]
    if (rows == 1 or down == size) and (columns == 1 or across >= rows * size):
        return ord("T"), rows if columns == 1 else across // size
    assert columns == 1 or across == size, (window, rows, columns)
    return ord("N"), columns if rows == 1 else down // size


def _blas_step(product: Product, part_bytes: int, blocks: list[int], function: int) -> Grid:
    library, (letter, _, size) = blas(), _DTYPES[product.dtype]
    left = _layout(product.left, product.m, product.k, size)
    right = _layout(product.right, product.k, product.n, size)
    if max(*blocks, product.n, left[1], right[1]) > library.largest:
        raise UnsupportedError(
            f"this BLAS takes sizes and strides up to {library.largest}, too few for a product of {product.m} by "
            f"{product.k} by {product.n}. Install a NumPy with 64-bit BLAS, such as its own wheels.",
            phase="run",
        )
    routine = library.routines[letter + ("gemv" if product.m == 1 else "gemm")]
    rest = [routine, *left, *right, *_one(product.dtype), 0, 0, 1]
    rest += [library.routines[letter + "syrk"], library.routines[letter + "copy"], ord("L"), size]
    cuts = _cuts(product, size, blocks, part_bytes)
    step = _step(product, function, blocks, rest, _nanoseconds(product, size, 200), cuts)
    if library.threads is None:
        return step._replace(most_threads=1)
    return step._replace(most_threads=BLAS_THREADS, blas_threads=address_of(library.threads))
