"""Kernels without loops: each thread takes one chunk of points."""

from __future__ import annotations

from tensorbackend.kernels.form import Kernel, Loop
from tensorbackend.kernels.launch import Launch
from tensorbackend_cupy.kernels import sizes
from tensorbackend_cupy.kernels.sizes import BLOCK, Configuration, Schedule
from tensorbackend_cupy.kernels.writer import Writer, index_widths, lanes_for


class Flat:
    headers: tuple[str, ...] = ()

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._widths = index_widths(kernel)
        self.entries = tuple(f"flat{bits}" for bits in self._widths)
        has_vectors = bool(kernel.rows) and any(access.contiguous == kernel.rows[-1] for access in kernel.accesses)
        self._lanes = lanes_for(kernel, kernel.rows[-1], kernel.body) if has_vectors else 1

    def text(self) -> str:
        kernel, out = self.kernel, Writer(self.kernel)
        out.structure("Sizes", [*sizes.launch_fields(kernel), sizes.nest_field("rows", kernel.rows)])
        out.line("template <class I, int LANES>")
        with out.block(f"DEVICE void flat({out.parameters('const Sizes& s')})"):
            out.line("const I chunk = I(blockIdx.x) * BLOCK + I(threadIdx.x);", "if (chunk >= I(s.rows.count)) return;")
            out.apply_offsets()
            if kernel.rows:
                out.chunk(Loop(kernel.rows, kernel.body), "rows")
            else:
                for statement in kernel.body:
                    out.statement(statement)
        for bits in self._widths:
            out.entry(f"flat{bits}", f"flat<i{bits}, {self._lanes}>", "const Sizes s")
        return out.text

    def schedule(self, launch: Launch) -> Schedule:
        wide = 32 not in self._widths or sizes.is_wide(launch, [self.kernel.rows])
        rows = sizes.nest_words(launch, self.kernel.rows, self._lanes, wide)
        words = sizes.structure([*sizes.launch_words(launch), *rows])
        return Schedule(
            (Configuration("flat64" if wide else "flat32", (sizes.ceil_divide(rows[0], BLOCK),), (words,)),)
        )
