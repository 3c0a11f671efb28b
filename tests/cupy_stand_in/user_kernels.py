"""CuPy's ways to write a kernel. Raw ones really run. The others are read as Python, so their C must be simple."""

import re
from collections import Counter
from functools import partial, reduce
from pathlib import Path

import cupy
import numpy as np

from cupy_stand_in.disguise import class_like
from cupy_stand_in.driver import driver
from cupy_stand_in.installed import check_call, original
from cupy_stand_in.mirror import DeviceArray, compute
from cupy_stand_in.shim import Fault, Pointer

MOST_DRY_LAUNCHES = 2000


class Runaway(BaseException):
    """A loop whose condition no kernel computes need never end."""


class Launcher:
    """Runs raw kernels on the shim. The newest one takes the launches."""

    current = None

    def __init__(self, shim):
        Launcher.current, self.shim = self, shim
        self.texts = {}
        """The source of each module loaded, as keys."""
        self.launches = Counter()
        """By entry point, those of graphs too."""
        self.is_dry = False

    def launch(self, code, name, grid, block, arguments):
        arguments = [each.data if type(each) is DeviceArray else each for each in arguments]
        pointers = {place: each for place, each in enumerate(arguments) if isinstance(each, Pointer)}
        if any(each.device_id != driver.current.device for each in pointers.values()):
            raise Fault(f"{name} was given memory of another device")
        offsets = {place: each.ptr - each.array.ctypes.data for place, each in pointers.items()}
        # What goes by value is copied at the launch, and so is fixed in a graph.
        values = [None if isinstance(x, Pointer) else x.copy() if isinstance(x, np.ndarray) else x for x in arguments]

        def work(arrays):
            self.launches[name] += 1
            if self.is_dry:
                if self.launches.total() > MOST_DRY_LAUNCHES:
                    raise Runaway
                return
            given = list(values)
            for (place, offset), array in zip(offsets.items(), arrays, strict=True):
                given[place] = Pointer(array, offset)
            self.shim.launch(code, name, grid, block, given)

        driver.queue("launch", name, work, [each.array for each in pointers.values()])


@class_like(cupy.RawKernel)
class RawKernel:
    def __init__(self, code, name, options=(), backend="nvrtc", **keywords):
        self.code, self.name, self._device = code, name, None
        Launcher.current.texts[code] = None

    def __call__(self, grid, block, args, *, shared_mem=0):
        assert type(grid) is type(block) is tuple
        if self._device not in (None, driver.current.device):
            raise Fault(f"{self.name} was loaded on device {self._device}, but launched on another")
        Launcher.current.launch(self.code, self.name, grid, block, args)

    @property
    def kernel(self):
        loaded = RawKernel(self.code, self.name)
        loaded._device = driver.current.device
        return loaded


@class_like(cupy.RawModule)
class RawModule:
    def __init__(self, **keywords):
        check_call(original(cupy, "RawModule"), (), keywords)
        self.code = keywords.get("code") or Path(keywords["path"]).read_text().removesuffix("\0")

    def get_function(self, name):
        return RawKernel(self.code, name)


_MATH = {**vars(np), "max": np.maximum, "min": np.minimum}


def _parameters(text):
    """Type, name and whether it is raw."""
    return [(words[-2], words[-1], words[0] == "raw") for each in text.split(",") if (words := each.split())]


def _bound(inputs, arguments):
    """The value of each input, and the dtype of each type name."""
    types = {}
    for (kind, _, _), argument in sorted(zip(inputs, arguments, strict=False), key=lambda pair: np.isscalar(pair[1])):
        types.setdefault(kind, np.asarray(argument).dtype if len(kind) == 1 else np.dtype(kind))
    return {name: np.asarray(x, types[kind]) for (kind, name, _), x in zip(inputs, arguments, strict=False)}, types


def _execute(statements, values):
    for statement in statements.split(";"):
        exec(re.sub(r"^(const )?\w+ (?=\w+ *=)", "", statement.strip()), _MATH, values)


def _elementwise(inputs, outputs, operation, *arguments, size=None):
    (values, types), given = _bound(inputs, arguments), arguments[len(inputs) :]
    shapes = [np.shape(x) for (_, _, is_raw), x in zip(inputs + outputs, arguments, strict=False) if not is_raw]
    shape = np.broadcast_shapes(*shapes) if size is None else (size,)
    results = given or [np.empty(shape, types.get(kind, kind)) for kind, _, _ in outputs]
    values |= {name: result for (_, name, _), result in zip(outputs, results, strict=True)}
    values["i"] = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    _execute(operation, values)
    for (_, name, _), result in zip(outputs, results, strict=True):
        result[...] = values[name]
    return results[0] if len(results) == 1 else tuple(results)


@class_like(cupy.ElementwiseKernel)
class ElementwiseKernel:
    def __init__(self, in_params, out_params, operation, name="kernel", **keywords):
        self.name, self.nin = name, len(_parameters(in_params))
        self._run = partial(_elementwise, _parameters(in_params), _parameters(out_params), operation)

    def __call__(self, *arguments, **keywords):
        for each in arguments:
            if hasattr(type(each), "__cupy_override_elementwise_kernel__"):
                return each.__cupy_override_elementwise_kernel__(self, *arguments, **keywords)
        return compute(self.name, self._run, arguments, keywords, writes=len(arguments) > self.nin, kind="launch")


def _reduction(inputs, output, mapping, join, finish, identity, *arguments, axis=None, keepdims=False):
    (values, types), (kind, name, _) = _bound(inputs, arguments), output
    terms = eval(mapping, _MATH, values)
    axes = range(terms.ndim) if axis is None else np.atleast_1d(axis)
    rows = np.moveaxis(terms, axes, range(len(axes)))
    rows = rows.reshape(-1, *rows.shape[len(axes) :])
    values["a"] = reduce(lambda a, b: eval(join, _MATH, {"a": a, "b": b}), rows, eval(identity))
    _execute(finish, values)
    result = np.array(values[name], types.get(kind, kind))
    return np.expand_dims(result, tuple(axes)) if keepdims else result


@class_like(cupy.ReductionKernel)
class ReductionKernel:
    def __init__(self, in_params, out_params, map_expr, reduce_expr, post_map_expr, identity, name="reduce_kernel"):
        self.name, (output,) = name, _parameters(out_params)
        self._run = partial(_reduction, _parameters(in_params), output, map_expr, reduce_expr, post_map_expr, identity)

    def __call__(self, *arguments, **keywords):
        return compute(self.name, self._run, arguments, keywords, kind="launch")


@class_like(type(cupy.fuse(abs)))
class Fusion:
    def __init__(self, function, name=None):
        self.func, self.name = function, name or function.__name__
        self.__name__ = function.__name__

    def __call__(self, *arguments):
        if not any(type(each) is DeviceArray for each in arguments):
            return self.func(*arguments)
        driver.note("launch" if driver.capture() is None else "captured", self.name)
        with driver.quiet():
            return self.func(*arguments)


def fuse(*function, kernel_name=None):
    return Fusion(*function, kernel_name) if function else partial(Fusion, name=kernel_name)
