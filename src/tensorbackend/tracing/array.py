"""The array that users' code holds: traced inside a trace, and eager outside one."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.ops.creation import Constant
from tensorbackend.ops.views import Broadcast, Reshape
from tensorbackend.program.dtypes import DType
from tensorbackend.program.sizes import Shape
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.apply import unshared
from tensorbackend.tracing.nested import is_undecided, state_of
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.trace import CURRENT, Value, check_alive, refuse
from tensorbackend.tracing.views import ViewStep, extended

_Function = TypeVar("_Function", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Our version of what NumPy calls "sum", "linalg.svd" or "ndarray.reshape". Higher layers fill it in."""


def implements(*names: str) -> Callable[[_Function], _Function]:
    """Register a function under NumPy's names for it. `x.name` is "ndarray.name" if there is one, else "name"."""

    def register(function: _Function) -> _Function:
        for name in names:
            assert name not in FUNCTIONS, name
            FUNCTIONS[name] = function
        return function

    return register


class Kind(enum.Enum):
    """What an `Array` stands for. They differ in promotion, in `+=`, and in the type that the caller gets back."""

    ARRAY = "array"
    SCALAR = "NumPy scalar"
    NUMBER = "Python number"
    """A float, a complex or a bool. Ints are sizes."""


def called(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, for whichever object an undecided argument is."""
    for argument in (*args, *kwargs.values()):
        if is_undecided(argument):
            return state_of(argument).call(function, args, kwargs)
    return function(*args, **kwargs)


def _done(answer: Any) -> Any:
    """On the way back to the user's code. If a loop's body has just written, Python can take over from here."""
    if (trace := CURRENT.get()) is not None and trace.is_dirty:
        trace.root.frontend.flow.save(sys._getframe(2))
    return answer


def _applied(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (trace := CURRENT.get()) is None or trace.root.sides is None:
        return function(*args, **kwargs)
    return trace.root.sides.call(name, function, args, kwargs)


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Array, /, *args: Any, **kwargs: Any) -> Any:
        function = FUNCTIONS.get(f"ndarray.{name}") or FUNCTIONS.get(name)
        if function is None:
            raise refuse(f"ndarray.{name} is not supported")
        function = partial(_applied, name, function)
        return _done(function(self, *args, **kwargs) if is_indexing else called(function, (self, *args), kwargs))

    is_indexing = name.endswith("item__")
    method.__name__, method.__qualname__ = name, f"Array.{name}"
    return method


def _binary(name: str) -> Callable[[Any, Any], Any]:
    key = f"ndarray.__{name}__"
    return lambda self, other, /: _applied(name, FUNCTIONS[key], self, other)


def _operators(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """The plain, reflected and in-place forms of an operator."""
    in_place = _binary(f"i{name}")
    return _binary(name), _binary(f"r{name}"), lambda self, other, /: _done(in_place(self, other))


def _unary(name: str) -> Callable[[Any], Any]:
    key = f"ndarray.__{name}__"
    return lambda self, /: _applied(name, FUNCTIONS[key], self)


class Array:
    """An array with NumPy's meaning, views and writes included. Make one with `tensorbackend.array_api`."""

    __slots__ = ("__weakref__", "_cache", "_kind", "_spec", "_storage", "_view", "_writeable")
    __array_priority__ = 1000

    def __init__(
        self,
        storage: Storage,
        view: tuple[ViewStep, ...] = (),
        spec: Spec | None = None,
        kind: Kind = Kind.ARRAY,
        writeable: bool = True,
    ) -> None:
        self._storage, self._view, self._kind, self._writeable = storage, view, kind, writeable
        self._spec = spec or storage.value.spec
        self._cache: tuple[Value, Value] | None = None
        if (trace := storage.value.trace) is not None:
            trace.root.note(self)

    @property
    def _value(self) -> Value:
        """What the array holds now."""
        held = self._storage.value
        if not self._view:
            return held
        if self._cache is not None and self._cache[0] is held:
            return self._cache[1]
        value = self._storage.read(self._view)
        if value.trace is not None and value.trace is held.trace:
            self._cache = held, value
        return value

    def _write(self, new: Value) -> None:
        """Replace every element. `new` has this array's dtype and shape."""
        if self._kind is not Kind.ARRAY:
            raise DTypeError(f"a {self._kind.value} does not support item assignment")
        if not self._writeable:
            raise ArgumentError("assignment destination is read-only")
        self._storage.write(self._view, new)
        if new.trace is not None and new.trace is self._storage.value.trace:
            self._cache = self._storage.value, new

    def _viewed(self, step: ViewStep, spec: Spec, *, writeable: bool = True) -> Array:
        # A scalar never changes, so what is made from it has memory of its own.
        storage = self._storage if self._kind is Kind.ARRAY else Storage(unshared(self._storage.value))
        return Array(storage, extended(self._view, step), spec, Kind.ARRAY, self._writeable and writeable)

    def _strides(self) -> Shape:
        """In elements, and true only as to order and to which axes merge."""
        strides = self._storage.strides()
        for step in self._view:
            strides = step.strides_from(strides)
        return strides

    def _concrete(self) -> Any:
        """The backend's own array behind an eager one."""
        if (trace := self._storage.value.trace) is not None:
            check_alive(trace)
            raise refuse(
                "a traced array has no data to hand over to another library, a compiled graph or interpret. "
                "For the gradient of a graph, differentiate its function first: compile(trace(grad(f), ...))"
            )
        value = self._storage.value
        if not self._view:
            return value.data
        if value.context is not None and hasattr(value.data, "strides"):
            data = value.data
            for step in self._view:
                data = step.of_array(data, {})
            return data
        return self._value.data

    def _repeated_number(self) -> Any:
        """The number that every element is on every call, if that is plain to see; otherwise None."""
        source = self._value.source
        while source is not None and isinstance(source.node.op, Broadcast | Reshape) and source.operands:
            source = source.operands[0].source
        return source.node.op.value if source is not None and isinstance(source.node.op, Constant) else None

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """While tracing, these act as ints and stay symbolic until Python needs their values."""
        return FUNCTIONS["ndarray.shape"](self)

    @shape.setter
    def shape(self, shape: Any) -> None:
        _forward("shape.set")(self, shape)

    @property
    def size(self) -> int:
        return FUNCTIONS["ndarray.size"](self)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Code that asks `isinstance(x, np.ndarray)` must take the branch that it takes for the real thing.
        trace = self._storage.value.trace
        if trace is None or not trace.open or trace.array_type is None:
            return Array
        if self._kind is Kind.NUMBER:
            return type(self.dtype.type().item())
        kind = trace.array_type
        if (sides := trace.root.sides) is not None:
            side = self._storage.value.side or ("device" if self._kind is Kind.ARRAY else "host")
            kind = np.ndarray if side == "host" else sides.array_type
        return self.dtype.type if self._kind is Kind.SCALAR and kind is np.ndarray else kind

    def __getattr__(self, name: str) -> Any:
        trace = None if name.startswith("_") else self._storage.value.trace
        if name.startswith("_") or not (hasattr(np.ndarray, name) or f"ndarray.{name}" in FUNCTIONS):
            if trace and trace.root.frontend and self._kind is Kind.ARRAY and hasattr(self.__class__, name):
                return trace.root.frontend.method_of(self, name, callable(getattr(self.__class__, name)))  # CuPy's.
            raise AttributeError(f"'{self.__class__.__name__}' object has no attribute {name!r}")
        found = _forward(name)
        is_method = callable(getattr(np.ndarray, name, found))
        if f"ndarray.{name}" not in FUNCTIONS and name not in FUNCTIONS and trace and trace.root.frontend:
            return trace.root.frontend.method_of(self, name, is_method)
        return found.__get__(self) if is_method else found(self)

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Array]:
        if not self.ndim:
            raise DTypeError("iteration over a 0-d array")
        return (self[i] for i in range(len(self)))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """`tensorbackend.array_api`."""
        return FUNCTIONS["ndarray.__array_namespace__"](self, api_version)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule over the memory of an eager array."""
        export = FUNCTIONS["ndarray.__dlpack__"]
        return export(self, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    def to_device(self, device: Any, /, *, stream: Any = None) -> Array:
        """This array if it is on `device`, and otherwise a copy there."""
        return FUNCTIONS["ndarray.to_device"](self, device, stream=stream)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("and")
    __or__, __ror__, __ior__ = _operators("or")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("lshift")
    __rshift__, __rrshift__, __irshift__ = _operators("rshift")
    __divmod__, __rdivmod__ = map(_binary, ("divmod", "rdivmod"))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_binary, ("lt", "le", "gt", "ge", "eq", "ne"))
    __neg__, __pos__, __abs__, __invert__ = map(_unary, ("neg", "pos", "abs", "invert"))

    __getitem__, __setitem__, __contains__ = map(_forward, ("__getitem__", "__setitem__", "__contains__"))
    __bool__, __int__, __float__ = map(_forward, ("__bool__", "__int__", "__float__"))
    __complex__, __index__, __hash__ = map(_forward, ("__complex__", "__index__", "__hash__"))
    __round__, __floor__, __ceil__, __trunc__ = map(_forward, ("__round__", "__floor__", "__ceil__", "__trunc__"))
    __repr__, __str__, __format__ = map(_forward, ("__repr__", "__str__", "__format__"))
    __copy__, __deepcopy__, __reduce_ex__ = map(_forward, ("__copy__", "__deepcopy__", "__reduce_ex__"))
    __array__, __array_ufunc__ = map(_forward, ("__array__", "__array_ufunc__"))
    __array_function__, __dlpack_device__ = map(_forward, ("__array_function__", "__dlpack_device__"))
    T, mT, device = (property(_forward(name)) for name in ("T", "mT", "device"))
    real, imag, flat = (property(_forward(name), _forward(f"{name}.set")) for name in ("real", "imag", "flat"))


def wrap(value: Value, kind: Kind = Kind.ARRAY) -> Array:
    """A new array in C order. If `value` is eager, nothing else may hold its memory: see `unshared`."""
    return Array(Storage(value), (), None, kind)


def result(value: Value) -> Array:
    """As `wrap`, but 0-d is a scalar, as from a ufunc or a reduction."""
    return Array(Storage(value), (), None, Kind.ARRAY if value.spec.shape else Kind.SCALAR)
