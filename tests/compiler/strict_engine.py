"""An engine that evaluates the loop form with NumPy, and fails wherever a plan breaks one of the form's promises."""

import math

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensorbackend.kernels.form import Let, Load, Loop, Store, walk
from tensorbackend.kernels.launch import Product
from tensorbackend_numpy import NumpyBackend
from tensorbackend_numpy.engine import NumpyEngine

NAMES = {
    "sub": "subtract", "mul": "multiply", "neg": "negative", "lt": "less", "le": "less_equal", "eq": "equal",
    "ne": "not_equal", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "invert",
    "shl": "left_shift", "shr": "right_shift", "select": "where", "div": "divide", "rem": "fmod",
}  # fmt: skip
JOIN = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


class StrictBackend(NumpyBackend):
    def _engine(self, threads, device):
        return StrictEngine(threads)


class StrictEngine(NumpyEngine):
    def __init__(self, threads):
        super().__init__(threads)
        self.allocated, self.launched = [], []
        self.allocate = self.garbage

    def garbage(self, shape, dtype):
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = 1 if dtype.kind == "b" else 0x5A
        self.allocated.append(array.nbytes)
        return array

    def prepare(self, steps, on_build):
        def run(*buffers):
            for step in steps:
                self.launched.append(step)
                with np.errstate(all="ignore"):
                    self.multiply(step, buffers) if isinstance(step, Product) else Evaluation(self, step, buffers)

        return run

    def multiply(self, step, buffers):
        def matrices(window, rows, columns):
            shape, size = (*step.batch, rows, columns), np.dtype(step.dtype).itemsize
            down, along = window.strides[-2:]
            by_rows = (columns == 1 or along == size) and (rows == 1 or down >= columns * size)
            by_columns = (rows == 1 or down == size) and (columns == 1 or along >= rows * size)
            assert math.prod(shape) and (by_rows or by_columns)
            view = self.view(buffers[window.buffer], np.dtype(step.dtype), window.offset, shape, window.strides)
            (low, high), (least, most) = byte_bounds(view), byte_bounds(buffers[window.buffer])
            assert least <= low and high <= most
            return view

        left, right = matrices(step.left, step.m, step.k), matrices(step.right, step.k, step.n)
        out = matrices(step.out, step.m, step.n)
        assert out.flags.c_contiguous and not np.shares_memory(out, left) and not np.shares_memory(out, right)
        out[...] = left @ right


class Evaluation:
    """One launch. Each value is an array with an axis for each of the kernel's."""

    def __init__(self, engine, launch, buffers):
        self.engine, self.launch, self.buffers, self.kernel = engine, launch, buffers, launch.kernel
        self.touched = []
        kernel = self.kernel
        assert all(launch.extents[axis] for axis in kernel.rows)
        assert kernel.rows or sum(isinstance(statement, Loop) for statement in kernel.body) <= 1
        effects = [statement for statement in walk(kernel.body) if isinstance(statement, Store | Loop)]
        assert len(effects) == 1 or all(getattr(statement, "offset", None) is None for statement in effects)
        self.run(kernel.body, kernel.rows, {})

    def shape(self, axes):
        return [extent if axis in axes else 1 for axis, extent in enumerate(self.launch.extents)]

    def index(self, axis):
        return np.arange(self.launch.extents[axis]).reshape(self.shape([axis]))

    def run(self, body, axes, values):
        for statement in body:
            if isinstance(statement, Let):
                values[statement.result] = self.let(statement, axes, values)
            elif isinstance(statement, Loop):
                assert set(axes).isdisjoint(statement.axes)
                inner = dict(values)
                self.run(statement.body, axes + statement.axes, inner)
                for result, dtype, combine, value in statement.reductions:
                    terms = np.broadcast_to(inner[value], self.shape(axes + statement.axes))
                    # Only "any" and "all" are taken of nothing, or else the result has no elements.
                    start = {} if terms.size or combine in ("sum", "prod") else {"initial": combine == "min"}
                    values[result] = JOIN[combine].reduce(terms, statement.axes, dtype, keepdims=True, **start)
            else:
                self.access(statement, axes, values)

    def let(self, statement, axes, values):
        _, dtype, op, operands, literal = statement
        operands = [np.asarray(values[operand]) for operand in operands]
        if op == "const":
            return np.array(literal, dtype.replace("float", "uint")).view(dtype)
        if op == "param":
            return np.int64(self.launch.params[literal])
        if op == "index":
            assert literal in axes
            return self.index(literal)
        if op in ("cast", "bitcast"):
            return operands[0].astype(dtype) if op == "cast" else operands[0].view(dtype)
        if op == "div" and not dtype.startswith("float"):
            return (operands[0] - np.fmod(*operands)) // operands[1]
        if op == "fma":
            return operands[0] * operands[1] + operands[2]
        result = getattr(np, NAMES.get(op, op))(*operands)
        assert result.dtype == dtype
        return result

    def access(self, statement, axes, values):
        access, window = self.kernel.accesses[statement.access], self.launch.windows[statement.access]
        buffer, size, shape = self.buffers[window.buffer], np.dtype(access.dtype).itemsize, self.shape(axes)
        assert set(access.axes) <= set(axes)
        addresses = np.full(shape, buffer.ctypes.data + window.offset)
        for axis, stride in zip(access.axes, window.strides, strict=True):
            assert axis != access.contiguous or stride == size * access.parts
            addresses = addresses + stride * self.index(axis)
        if statement.offset is not None:
            addresses = addresses + values[statement.offset] * size * access.parts
        mask = np.broadcast_to(True if statement.mask is None else values[statement.mask], shape)
        addresses = np.asarray(addresses)
        low, high = byte_bounds(buffer)
        assert not mask.any() or (buffer.size and low <= addresses[mask].min() <= addresses[mask].max() < high)
        self.check_overlap(statement, axes, addresses, mask)
        memory = self.engine.view(
            buffer, np.dtype(access.dtype), low - buffer.ctypes.data, ((high - low) // size,), (size,)
        )
        for part in range(access.parts):
            places = (addresses[mask] - low) // size + part
            if isinstance(statement, Load):
                values[statement.results[part]] = np.zeros(shape, access.dtype)
                values[statement.results[part]][mask] = memory[places]
            elif statement.combine:
                JOIN[statement.combine].at(memory, places, np.broadcast_to(values[statement.values[part]], shape)[mask])
            else:
                memory[places] = np.broadcast_to(values[statement.values[part]], shape)[mask]

    def check_overlap(self, statement, axes, everywhere, mask):
        is_store, addresses = isinstance(statement, Store), everywhere[mask]
        if is_store and statement.offset is None:
            assert len(np.unique(addresses)) == len(addresses)
        for other, other_axes, others, other_mask in self.touched:
            if is_store or isinstance(other, Store):
                in_place = isinstance(other, Load) and other_axes == axes and statement.offset is None
                assert (in_place and np.array_equal(everywhere, others)) or not np.isin(
                    addresses, others[other_mask]
                ).any()
        self.touched.append((statement, axes, everywhere, mask))
