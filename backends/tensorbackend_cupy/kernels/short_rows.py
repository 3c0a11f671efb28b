"""Rows of a few elements that lie end to end, as in a softmax over ten classes: a thread takes each row.

Straight from global memory, a warp's access would touch a sector for each of its threads. So a block moves all its rows
into shared memory as one run, works on them there, and moves the results out in the same way.
"""

from __future__ import annotations

from tensorbackend.kernels.form import Kernel, Load, Loop, Store, walk
from tensorbackend.kernels.launch import Launch
from tensorbackend_cupy.kernels.scalars import memory_type
from tensorbackend_cupy.kernels.sizes import BLOCK, ceil_divide
from tensorbackend_cupy.kernels.writer import Writer, index_widths, is_packed

# Several blocks must fit a multiprocessor, so that some compute while others wait for memory.
_SHARED_BYTES = 1 << 15
# A thread's turns over its row follow each other, so they must be few, and there must be rows for many threads.
_LONGEST, _FEWEST_ROWS = 32, BLOCK // 2


class _StagedWriter(Writer):
    def __init__(self, kernel: Kernel, staged: list[int], along: int) -> None:
        super().__init__(kernel)
        self._staged, self._along = staged, along

    def address(self, statement: Load | Store) -> str:
        if statement.access in self._staged:
            return f"stage{statement.access}.at(start + x{self._along})"
        return super().address(statement)


class ShortRows:
    """One more entry point for `Teams`, whose `Sizes` it takes."""

    entry = "short_rows"

    def __init__(self, kernel: Kernel, along: int, staged: list[Load | Store]) -> None:
        self._kernel, self._along = kernel, along
        self._loaded, self._stored = (sorted({s.access for s in staged if type(s) is kind}) for kind in (Load, Store))
        self._staged = sorted({*self._loaded, *self._stored})
        size = sum(kernel.accesses[access].itemsize for access in self._staged)
        self._capacity = min(_SHARED_BYTES // size // BLOCK, _LONGEST) * BLOCK

    @classmethod
    def of(cls, kernel: Kernel) -> ShortRows | None:
        """None unless its loops store whole rows: the cache makes up for scattered loads, but not for stores."""
        loops = [statement for statement in walk(kernel.body) if isinstance(statement, Loop)]
        axes = {loop.axes for loop in loops}
        if len(kernel.rows) != 1 or len(axes) > 1 or len(loops[0].axes) > 1 or 32 not in index_widths(kernel):
            return None
        along = loops[0].axes[0]
        touches = [statement for statement in walk(kernel.body) if isinstance(statement, Load | Store)]
        unfit = {s.access for s in touches if not is_packed(kernel, s, along)}
        staged = [s for s in touches if s.access not in unfit and kernel.rows[0] in kernel.accesses[s.access].axes]
        if not any(isinstance(statement, Store) for statement in staged):
            return None
        made = cls(kernel, along, staged)
        return made if made._capacity else None

    def text(self) -> str:
        kernel, out = self._kernel, _StagedWriter(self._kernel, self._staged, self._along)
        [across] = kernel.rows
        out.line("")
        with out.block(f"ENTRY void {self.entry}({out.parameters('const Sizes s')})"):
            out.line("typedef i32 I;")
            for number in self._staged:
                access = kernel.accesses[number]
                out.line(f"__shared__ Stage<{memory_type(access)}, {access.parts}, {self._capacity}> stage{number};")
            out.apply_offsets()
            out.line(
                f"const I length = s.extent{self._along};",
                f"const I rows_per_block = length * BLOCK <= {self._capacity} ? BLOCK : {_FEWEST_ROWS};",
                "const I first_row = I(blockIdx.x) * rows_per_block;",
                f"const I rows = least<I>(rows_per_block, I(s.extent{across}) - first_row);",
                f"const I x{across} = first_row + I(threadIdx.x), start = I(threadIdx.x) * length;",
            )
            out.line(*(f"stage{n}.fill({self._run(n)});" for n in self._loaded), "__syncthreads();")
            with out.block(f"if (x{across} < first_row + rows)"):
                for statement in kernel.body:
                    out.statement(statement)
            out.line("__syncthreads();", *(f"stage{n}.drain({self._run(n)});" for n in self._stored))
        return out.text

    def _run(self, access: int) -> str:
        return f"m{access} + first_row * I(s.stride{access}_{self._kernel.rows[0]}), rows * length"

    def grid(self, launch: Launch) -> tuple[int] | None:
        """None if this entry point does not suit the launch."""
        [across] = self._kernel.rows
        rows, length = launch.extents[across], launch.extents[self._along]
        if rows < _FEWEST_ROWS or not 1 < length <= min(_LONGEST, self._capacity // _FEWEST_ROWS):
            return None
        for number in self._staged:
            access = self._kernel.accesses[number]
            if launch.windows[number].strides[access.axes.index(across)] != length * access.itemsize:
                return None
        return (ceil_divide(rows, BLOCK if length * BLOCK <= self._capacity else _FEWEST_ROWS),)
