"""The ways to a convolution: sums of products, Fourier transforms of the whole, and transforms of blocks.

Each gives a part of the full convolution, which for each axis is named by its start and its length.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorbackend import array_api as xp
from tensorbackend.array_api import fft
from tensorbackend.array_api.manipulation import section
from tensorbackend.numpy_api.shapes import moveaxis
from tensorbackend.ops.filters import Correlate
from tensorbackend.ops.views import Reshape, Slice
from tensorbackend.program.dtypes import INT64
from tensorbackend.program.sizes import Extent
from tensorbackend.scipy_api.fft import next_fast_len
from tensorbackend.scipy_api.margins import extended
from tensorbackend.tracing.array import Array, wrap
from tensorbackend.tracing.convert import cast
from tensorbackend.tracing.symint import extent_of

Part = Sequence[tuple[Extent, Extent]]

WIDTHS_PER_BLOCK = 8
"""The length of a block, in lengths of the kernel. A shorter one is mostly overlap, a longer one leaves the cache."""


def by_sums(x: Array, kernel: Array, part: Part, mode: str = "constant", fill: object = 0) -> Array:
    """`mode` and `fill` say what lies beyond `x`. The part must reach at least as far as all the kernel lies on `x`."""
    sizes = zip(part, x._spec.shape, kernel._spec.shape, strict=True)
    widths = [(width - 1 - start, start + count - length) for (start, count), length, width in sizes]
    # Integers wrap around alike, whether that happens at each step or at the end.
    wide = INT64 if x.dtype.kind in "iu" else x.dtype
    return cast(Correlate()(cast(extended(x, widths, mode, fill), wide), cast(xp.flip(kernel), wide)), x.dtype)


def by_transform(x: Array, kernel: Array, part: Part, axes: Sequence[int]) -> Array:
    """Along the other axes, the two are broadcast."""
    is_real = "c" not in (x.dtype.kind, kernel.dtype.kind)
    lengths = [next_fast_len(x.shape[axis] + kernel.shape[axis] - 1, is_real) for axis in axes]
    return cropped(_circular(x, kernel, lengths, axes) if axes else x * kernel, part)


def by_blocks(x: Array, kernel: Array, part: Part, axis: int) -> Array:
    """Overlap and save along one axis, for a kernel that is much shorter than `x`."""
    x, kernel = moveaxis(x, axis, -1), moveaxis(kernel, axis, -1)
    *others, length = x._spec.shape
    overlap = kernel._spec.shape[-1] - 1
    block = next_fast_len(WIDTHS_PER_BLOCK * kernel.shape[-1], "c" not in (x.dtype.kind, kernel.dtype.kind))
    step = extent_of(block) - overlap
    count = (length + overlap - 1) // step + 1
    # Each block is a row of `step` elements, behind the end of the row before it.
    padded = extended(x, [*[(0, 0)] * len(others), (step, count * step - length)])
    rows = Reshape((*others, count + 1, step))(padded)
    ends = section(rows[..., :-1, :]._value, x.ndim, step - overlap, overlap)
    blocks = _circular(xp.concat([wrap(ends), rows[..., 1:, :]], axis=-1), kernel[..., None, :], [block], [-1])
    kept = wrap(section(blocks._value, x.ndim, overlap, step))
    return cropped(moveaxis(Reshape((*kept._spec.shape[:-2], count * step))(kept), -1, axis), part)


def cropped(full: Array, part: Part) -> Array:
    starts, lengths = zip(*part, strict=True)
    return Slice(starts, (1,) * full.ndim, lengths)(full)


def _circular(x: Array, kernel: Array, lengths: Sequence[int], axes: Sequence[int]) -> Array:
    there, back = (fft.fftn, fft.ifftn) if "c" in (x.dtype.kind, kernel.dtype.kind) else (fft.rfftn, fft.irfftn)
    return back(there(x, s=lengths, axes=axes) * there(kernel, s=lengths, axes=axes), s=lengths, axes=axes)
