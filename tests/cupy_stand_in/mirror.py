"""Arrays and functions that mean what CuPy's do and compute with NumPy. Each use is checked against the real one."""

from functools import reduce
from types import SimpleNamespace

import cupy
import cupyx
import numpy as np

from cupy_stand_in.disguise import class_like, function_like
from cupy_stand_in.driver import Device, at_address, driver, owner_of
from cupy_stand_in.installed import check_call, original
from cupy_stand_in.quirks import QUIRKS
from cupy_stand_in.shim import Pointer

POISON = 0xA5
REAL_ARRAY = cupy.ndarray
# These, like the lists below, go by the last part of a name.
_NO_WORK = {"empty", "empty_like", "shape", "ndim", "size", "result_type", "can_cast", "isscalar", "iscomplexobj"}
_TAKE_HOST_ARRAYS = _NO_WORK | {"zeros_like", "ones_like", "full_like", "isrealobj"}
_WAIT = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "compress", "extract", "trim_zeros", "expm"}
_GIVE_ARRAYS = {"allclose", "array_equal", "array_equiv", "count_nonzero"}
_CUBLAS = {"matmul", "dot", "tensordot", "inner"}


def _poison(host):
    np.ravel(host, "K").view(np.uint8)[: 1 << 24] = POISON


def compute(name, function, arguments, keywords, *, writes=False, kind="library"):
    """What CuPy gives for `function`, which takes NumPy's arrays. Unless it only makes views, that is work."""
    last, operands = name.rpartition(".")[2], []
    given = _mapped(lambda leaf: _Slot.of(leaf, operands, last in _TAKE_HOST_ARRAYS), (arguments, keywords))
    hosts = [operand.host for operand in operands]

    def run(hosts):
        arguments, keywords = _mapped(lambda leaf: hosts[leaf.number] if type(leaf) is _Slot else leaf, given)
        with np.errstate(all="ignore"):
            answer = function(*arguments, **keywords)
        return np.asarray(answer) if last in _GIVE_ARRAYS else answer

    is_captured = driver.capture() is not None
    before = [(host, host.copy()) for host in hosts if host.flags.writeable] if is_captured else ()
    answer, made = run(hosts), []
    for host, content in before:
        host[...] = content
    writes = writes or answer is None or keywords.get("out") is not None
    answer = _mapped(lambda leaf: _result(leaf, operands, made), answer)
    if last in _NO_WORK or not (made or writes):
        return answer
    if any(operand.device_id != driver.current.device for operand in operands):
        raise ValueError("The device where the array resides is different from the current device.")

    def again(arrays):
        results = []
        _mapped(lambda leaf: _result(leaf, wrap(arrays[: len(arrays) - made_count]), results), run(arrays))
        for target, result in zip(arrays[len(arrays) - made_count :], results, strict=True):
            target[...] = result

    made_count = len(made)
    if not is_captured or _calls_a_library(name, hosts):
        driver.now(kind, name)
    else:
        for host in made:
            _poison(host)
        driver.queue(kind, name, again, hosts + made)
    is_checked = ".linalg." in name and cupyx.geterr()["linalg"] == "raise"
    if last in _WAIT or is_checked or (last == "where" and len(arguments) == 1):
        driver.now("wait", name)
    return answer


def _calls_a_library(name, hosts):
    """cuBLAS, cuSOLVER or cuRAND, which CuPy refuses to capture."""
    last = name.rpartition(".")[2]
    if last in _CUBLAS:
        return any(host.dtype.kind in "fc" for host in hosts)
    return ".random." in name or (".linalg." in name and not last.endswith("norm"))


class _Slot:
    """Where an operand goes. A graph must not hold the array itself."""

    def __init__(self, number):
        self.number = number

    @staticmethod
    def of(leaf, operands, takes_host_arrays):
        if type(leaf) is DeviceArray:
            operands.append(leaf)
            return _Slot(len(operands) - 1)
        if isinstance(leaf, np.ndarray) and not takes_host_arrays:
            raise TypeError(f"Unsupported type {type(leaf)}")
        return leaf


def _result(leaf, operands, made):
    if not isinstance(leaf, np.ndarray | np.generic):
        return leaf
    host = np.asarray(leaf)
    owner = owner_of(host)
    for operand in operands:
        if host is operand.host:
            return operand
    for operand in operands:
        if owner is owner_of(operand.host):
            return _array(host, operand.device_id, operand if operand.base is None else operand.base)
    made.append(host)
    return _array(host, driver.current.device)


def _array(host, device_id, base=None):
    array = object.__new__(DeviceArray)
    array.host, array.device_id, array.base = host, device_id, base
    return array


def wrap(value):
    """Device arrays over the memory of these NumPy arrays, with nothing logged."""
    is_array = lambda leaf: isinstance(leaf, np.ndarray | np.generic)  # noqa: E731
    return _mapped(lambda leaf: _array(np.asarray(leaf), driver.current.device) if is_array(leaf) else leaf, value)


def _mapped(function, value):
    if type(value) is dict:
        return {key: _mapped(function, each) for key, each in value.items()}
    if issubclass(type(value), tuple | list):
        return getattr(type(value), "_make", type(value))([_mapped(function, each) for each in value])
    return function(value)


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    options = {"dtype": dtype, "order": order or "K", "ndmin": ndmin}
    leaves = []
    _mapped(leaves.append, obj)
    if type(obj) is DeviceArray and obj.device_id != driver.current.device:
        driver.now("peer", size=obj.nbytes)
        return wrap(np.array(obj.host, **options))
    if any(type(leaf) is DeviceArray for leaf in leaves):
        if not all(type(leaf) is DeviceArray for leaf in leaves):
            raise TypeError("Implicit conversion to a NumPy array is not allowed.")
        return compute("cupy.array", np.array, (obj,), {**options, "copy": copy or None})
    host = np.array(obj, **options)
    if host.dtype.kind not in "biufc":
        raise ValueError(f"Unsupported dtype {host.dtype}")
    if host.ndim == 0:  # It goes as a number, and any zero as +0.0.
        return compute("cupy.ndarray.fill", np.full, ((), host[()] if host else 0, host.dtype), {})
    if host.size:
        driver.now("upload", size=host.nbytes)
    return wrap(host)


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return array(a, dtype, copy, order)


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(stream, order, out, blocking) if type(a) is DeviceArray else np.asarray(a, order=order)


def get_array_module(*arrays):
    return cupy if any(isinstance(each, DeviceArray) for each in arrays) else np


def _prepared(key):
    """Indices from the host are uploaded, and a mask is counted by the host."""
    items = key if type(key) is tuple else (key,)
    items = [asarray(item) if isinstance(item, np.ndarray | list) else item for item in items]
    if any(type(item) is DeviceArray and item.dtype.kind == "b" for item in items):
        driver.now("wait", "mask")
    return tuple(items)


def _wrapped(host, items):
    """The same key with its index arrays wrapped round, and such that one element is a view."""
    axes = [0 if x is None or x is ... else x.ndim if np.asarray(x).dtype == bool else 1 for x in items]
    key, axis = [], 0
    for item, taken in zip(items, axes, strict=True):
        is_array = isinstance(item, np.ndarray) and item.dtype.kind in "iu" and axis < host.ndim
        key.append(np.asarray(item.astype(np.int64) % host.shape[axis]) if is_array and host.shape[axis] else item)
        axis += host.ndim - sum(axes) if item is ... else taken
    return tuple(key) if any(item is ... for item in items) else (*key, ...)


def _get_item(host, items):
    part = host[_wrapped(host, items)]
    return part.copy("K") if any(isinstance(item, np.ndarray) for item in items) else part


def _set_item(host, items, value):
    host[_wrapped(host, items)] = value


def _operator(name, side=""):
    def method(self, *others):
        if side == "i":
            return _ufunc(name)(self, *others, out=self)
        if others and type(others[0]) is not DeviceArray and not np.isscalar(others[0]):
            kind = type(others[0])
            is_first = getattr(others[0], "__array_priority__", 0) > self.__array_priority__
            if getattr(kind, "__array_ufunc__", None if is_first else 0) is None:
                return NotImplemented
            return getattr(np, name)(*((*others, self) if side else (self, *others)))
        return _ufunc(name)(*((*others, self) if side else (self, *others)))

    return method


def _member(name):
    real = getattr(REAL_ARRAY, name)
    if not callable(real):
        return property(lambda self: compute(f"cupy.ndarray.{name}", getattr, (self, name), {}))
    host = QUIRKS.get(f"cupy.ndarray.{name}", getattr(np.ndarray, name))

    def method(self, *arguments, **keywords):
        check_call(real, (self, *arguments), keywords)
        return compute(f"cupy.ndarray.{name}", host, (self, *arguments), keywords)

    return method


_BINARY = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "true_divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
    "matmul": "matmul",
    "divmod": "divmod",
}
_OTHERS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "absolute",
    "invert": "invert",
}


def _with_numpys_members(kind):
    members = {f"__{side}{key}__": _operator(name, side) for key, name in _BINARY.items() for side in ("", "r", "i")}
    members |= {f"__{key}__": _operator(name) for key, name in _OTHERS.items()}
    for name in "shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes":
        members[name] = property(lambda self, name=name: getattr(self.host, name))
    for name in "item", "tolist", "tobytes", "__bool__", "__int__", "__float__", "__complex__", "__format__", "__str__":
        members[name] = lambda self, *arguments, name=name: getattr(self.get(), name)(*arguments)
    for name in dir(REAL_ARRAY):
        if name in members:
            setattr(kind, name, members[name])
        elif name[0] != "_" and hasattr(np.ndarray, name) and not hasattr(kind, name):
            setattr(kind, name, _member(name))
    return kind


@class_like(REAL_ARRAY)
@_with_numpys_members
class DeviceArray:
    """Like `cupy.ndarray`, it does not mix with NumPy's arrays or turn into one unasked. `host` is its memory."""

    __slots__ = ("__weakref__", "base", "device_id", "host")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.base = None
        if memptr is None:
            self.host, self.device_id = np.empty(shape, dtype, order), driver.current.device
            _poison(self.host)
        else:
            self.host = at_address(memptr.ptr, dtype, shape, strides, owner=memptr.array)
            self.device_id = memptr.device_id

    @property
    def data(self):
        return Pointer(self.host, 0, self.device_id)

    @property
    def device(self):
        return Device(self.device_id)

    @property
    def flags(self):
        flags = self.host.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous, owndata=flags.owndata)

    def get(self, stream=None, order="C", out=None, blocking=True):
        with self.device:
            if self.size:
                driver.now("download", size=self.nbytes, stream=stream)
            if self.size and blocking:
                driver.now("wait", "download", stream=stream)
        if out is None:
            return self.host.copy(order)
        np.copyto(out, self.host, "no")
        return out

    def set(self, arr, stream=None):
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError("Only a numpy.ndarray of the same dtype can be set to cupy.ndarray")
        if arr.shape != self.shape:
            raise ValueError(f"Shape mismatch. Old shape: {self.shape}, new shape: {arr.shape}")
        with self.device:
            driver.now("upload", size=self.nbytes, stream=stream)
        self.host[...] = arr

    def fill(self, value):
        if isinstance(value, np.ndarray) and value.ndim:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        value = value[()] if isinstance(value, np.ndarray) else value
        compute("cupy.ndarray.fill", np.ndarray.fill, (self, value), {})

    def __array__(self, *arguments, **keywords):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        outputs = keywords.pop("out", ())
        is_known = all(isinstance(each, DeviceArray | np.ndarray) or np.isscalar(each) for each in inputs + outputs)
        if not is_known or not hasattr(cupy, ufunc.__name__):
            return NotImplemented
        if ufunc.__name__ in list(_OTHERS.values())[:6]:  # NumPy turns its scalars into arrays to compare them.
            inputs = [each.item() if type(each) is np.ndarray and each.ndim == 0 else each for each in inputs]
        if outputs:
            (keywords["out"],) = outputs
        return getattr(_ufunc(ufunc.__name__), method)(*inputs, **keywords)

    def __array_function__(self, function, types, arguments, keywords):
        """CuPy takes over those of NumPy's functions that it has too."""
        _, *modules = function.__module__.split(".")
        module = reduce(lambda module, name: getattr(module, name, None), modules, cupy)
        if not hasattr(module, function.__name__) or any(each not in (DeviceArray, np.ndarray) for each in types):
            return NotImplemented
        path, real = f"{module.__name__}.{function.__name__}", original(module, function.__name__)
        return mirrored(path, real, QUIRKS.get(path, function))(*arguments, **keywords)

    def __dlpack__(self, **options):
        return self.host.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, self.device_id  # kDLCUDA

    @property
    def __cuda_array_interface__(self):
        return self.host.__array_interface__

    def __getitem__(self, key):
        return compute("cupy.ndarray.__getitem__", _get_item, (self, _prepared(key)), {})

    def __setitem__(self, key, value):
        key = _prepared(key)
        if type(value) is not DeviceArray and not np.isscalar(value):
            if not any(type(item) is DeviceArray for item in key):
                return self[key].fill(np.asarray(value))
            value = asarray(value, self.dtype)
        compute("cupy.ndarray.__setitem__", _set_item, (self, key, value), {})

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        return self.copy()

    def __repr__(self):
        return repr(self.host)


@class_like(cupy.ufunc)
class Ufunc:
    def __init__(self, path, real, host):
        self._path, self._real, self._host = path, real, host
        self.__name__ = self.name = real.__name__

    def __getattr__(self, name):
        if name not in ("nin", "nout", "nargs", "types"):
            raise AttributeError(name)
        return getattr(self._real, name)

    def __call__(self, *arguments, **keywords):
        for each in (*arguments, keywords.get("out")):
            if hasattr(type(each), "__cupy_override_elementwise_kernel__"):
                return each.__cupy_override_elementwise_kernel__(self, *arguments, **keywords)
        check_call(self._real, arguments, keywords)
        for each in arguments:
            if type(each) is not DeviceArray and each is not None and not np.isscalar(each):
                raise TypeError(f"Unsupported type {type(each)}")
        return compute(self._path, self._host, arguments, keywords, writes=len(arguments) > self.nin)

    def at(self, a, indices, b=None):
        at = getattr(np, self._path.rpartition(".")[2]).at
        arguments = a, _prepared(indices), asarray(b)
        compute(f"{self._path}.at", lambda a, items, b: at(a, _wrapped(a, items), b), arguments, {})

    def _method(name):
        def method(self, *arguments, **keywords):
            host = getattr(getattr(np, self._path.rpartition(".")[2]), name)
            return compute(f"{self._path}.{name}", host, arguments, keywords)

        return method

    reduce, accumulate, reduceat, outer = map(_method, ("reduce", "accumulate", "reduceat", "outer"))
    del _method


def _ufunc(name):
    return mirrored(f"cupy.{name}", original(cupy, name), QUIRKS.get(f"cupy.{name}", getattr(np, name)))


def mirrored(path, real, host):
    """What looks like CuPy's function `real`, and does what `host` does to NumPy's arrays."""
    if type(real).__name__ == "ufunc":
        return Ufunc(path, real, host)

    def run(*arguments, **keywords):
        assert host is not None, f"the stand-in has no {path}"
        keywords.pop("device", None)
        return compute(path, host, arguments, keywords)

    return checked(real, run)


def checked(real, run):
    """What looks like CuPy's function `real`, and is `run`."""

    def function(*arguments, **keywords):
        check_call(real, arguments, keywords)
        return run(*arguments, **keywords)

    return function_like(real, function)
