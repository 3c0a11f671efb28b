"""Objects that look like CuPy's and compute with NumPy. Each use is first checked against the installed CuPy."""

import operator
from functools import reduce
from types import ModuleType, SimpleNamespace

import cupy
import numpy as np

from cupy_stand_in.installed import check_call
from cupy_stand_in.shim import Pointer

POISON = 0xA5
TAKE_HOST_ARRAYS = {"asarray", "array"}


class DeviceArray:
    """Like `cupy.ndarray`, it does not mix with NumPy's arrays or turn into one unasked."""

    __array_priority__ = 100
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        if memptr is None:
            self.host = np.empty(shape, dtype)
            self.host.reshape(-1).view(np.uint8)[: 1 << 24] = POISON
        else:
            self.host = at_address(memptr.ptr, dtype, shape, strides, owner=memptr.array)

    @property
    def data(self):
        return Pointer(self.host)

    @property
    def device(self):
        return Device(0)

    @property
    def flags(self):
        flags = self.host.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous, owndata=flags.owndata)

    def get(self, *arguments, **keywords):
        check_call(cupy.ndarray.get, (self, *arguments), keywords)
        return self.host.copy(keywords.get("order", "C"))

    def __array__(self, *arguments, **keywords):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_function__(self, function, types, arguments, keywords):
        """CuPy takes over those of NumPy's functions that it has too."""
        _, *modules = function.__module__.split(".")
        real = getattr(reduce(getattr, modules, cupy), function.__name__, None)
        if real is None or any(each is not DeviceArray for each in types):
            return NotImplemented
        return _mirrored(function.__name__, real, function)(*arguments, **keywords)

    def __dlpack_device__(self):
        return 2, 0  # kDLCUDA

    @property
    def __cuda_array_interface__(self):
        return self.host.__array_interface__

    def __getattr__(self, name):
        real, value = getattr(cupy.ndarray, name), getattr(self.host, name)
        if not callable(value):
            return wrap(value)

        def method(*arguments, **keywords):
            check_call(real, (self, *arguments), keywords)
            return wrap(value(*unwrap(arguments), **unwrap(keywords)))

        return method

    def __getitem__(self, key):
        return wrap(self.host[unwrap(key)])

    def __setitem__(self, key, value):
        self.host[unwrap(key)] = unwrap(value)

    def __iter__(self):
        return map(wrap, self.host)

    def __repr__(self):
        return f"Device{self.host!r}"


def _forward(name):
    def method(self, *others):
        with np.errstate(all="ignore"):
            return wrap(getattr(self.host, name)(*unwrap(others)))

    assert hasattr(cupy.ndarray, name), name
    setattr(DeviceArray, name, method)


for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor", "lshift", "rshift"):
    for _side in ("", "r", "i"):
        _forward(f"__{_side}{_name}__")
_forward("__matmul__")
for _name in (
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "neg",
    "pos",
    "abs",
    "invert",
    "bool",
    "int",
    "float",
    "complex",
    "len",
):
    _forward(f"__{_name}__")


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = 0 if device is None else operator.index(getattr(device, "id", device))
        assert self.id == 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def __eq__(self, other):
        return isinstance(other, Device)


class Mirror:
    """The module `real`, with `host`'s functions behind its names, or those of `overrides` (by dotted name)."""

    def __init__(self, name, real, host, overrides):
        self.__name__, self._real, self._host, self._overrides = name, real, host, overrides

    def __dir__(self):
        return dir(self._real)

    def __getattr__(self, name):
        real, path = getattr(self._real, name), f"{self.__name__}.{name}"
        host = self._overrides.get(path, getattr(self._host, name, None))
        if isinstance(real, ModuleType):
            value = Mirror(path, real, host, self._overrides)
        elif isinstance(real, type) or not callable(real):
            value = self._overrides.get(path, real)
        else:
            value = _mirrored(path, real, host)
        self.__dict__[name] = value
        return value


def _mirrored(path, real, host):
    def function(*arguments, **keywords):
        assert host is not None, f"the stand-in has no {path}"
        check_call(real, arguments, keywords)
        keywords.pop("device", None)
        if path.rpartition(".")[2] in TAKE_HOST_ARRAYS and not isinstance(arguments[0], DeviceArray):
            return wrap(host(np.array(arguments[0]), *arguments[1:], **keywords))
        with np.errstate(all="ignore"):
            return wrap(host(*unwrap(arguments), **unwrap(keywords)))

    if isinstance(real, cupy.ufunc):
        function.types = real.types
    return function


def wrap(value):
    if isinstance(value, np.ndarray | np.generic):
        array = object.__new__(DeviceArray)
        array.host = np.asarray(value)
        return array
    return _mapped(wrap, value)


def unwrap(value):
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value.host if isinstance(value, DeviceArray) else _mapped(unwrap, value)


def _mapped(function, value):
    if isinstance(value, dict):
        return {key: function(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(map(function, value))
    return value


class _Memory:
    def __init__(self, interface, owner):
        self.__array_interface__, self.owner = interface, owner


def at_address(address, dtype, shape, strides, owner=None):
    interface = {"version": 3, "data": (address, False), "typestr": np.dtype(dtype).str}
    return np.asarray(_Memory({**interface, "shape": tuple(shape), "strides": strides}, owner))
