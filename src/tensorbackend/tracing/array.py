"""The array that users' code holds: traced inside a trace, and eager outside one."""

from __future__ import annotations

import enum
import gc
import operator
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from tensorbackend.errors import ArgumentError, DTypeError
from tensorbackend.ops.creation import Constant
from tensorbackend.ops.views import Broadcast, Reshape, inverse
from tensorbackend.program.dtypes import DType
from tensorbackend.program.sizes import Shape
from tensorbackend.program.spec import Spec
from tensorbackend.runtime.context import Context
from tensorbackend.tracing.apply import eager, unshared
from tensorbackend.tracing.direct import call_directly
from tensorbackend.tracing.nested import LEAVES, is_undecided, state_of
from tensorbackend.tracing.storage import Storage, layout_of
from tensorbackend.tracing.trace import CURRENT, Value, check_alive, refuse
from tensorbackend.tracing.views import ViewStep, Window, extended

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

    __hash__ = object.__hash__  # An enum's own is Python, and signatures hold these.

    ARRAY = "array"
    SCALAR = "NumPy scalar"
    NUMBER = "Python number"
    """A float, a complex or a bool. Ints are sizes."""


_NUMBER = Kind.NUMBER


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


def in_trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What one of `FUNCTIONS` gives. The current trace may know that from an earlier call."""
    return function(*args, **kwargs) if (trace := CURRENT.get()) is None else trace.call(function, args, kwargs)


def _applied(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (trace := CURRENT.get()) is None:
        return function(*args, **kwargs)
    if trace.root.sides is None:
        return trace.call(function, args, kwargs)
    return trace.root.sides.call(name, function, args, kwargs)


def _forward(name: str, library: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A method of `Array`. `library` does the same for the library's own arrays."""

    def method(*args: Any, **kwargs: Any) -> Any:
        is_eager = CURRENT.get() is None
        if library and is_eager and (answer := call_directly(Array, library, args, kwargs)) is not NotImplemented:
            return answer
        if is_for_arrays and not is_eager:
            args[0]._require_member(name)
        function = FUNCTIONS.get(key) or FUNCTIONS.get(name)
        if function is None:
            raise refuse(f"ndarray.{name} is not supported")
        function = partial(_applied, name, function)
        return _done(function(*args, **kwargs) if is_indexing else called(function, args, kwargs))

    key, is_indexing = f"ndarray.{name}", name.endswith("item__")
    is_for_arrays = name in ("__getitem__", "T", "mT", "device", "flat")
    method.__name__, method.__qualname__ = name, f"Array.{name}"
    return method


@cache
def _member(name: str) -> Callable[..., Any]:
    """The method or the property of `ndarray` of that name, as a function."""
    if not callable(getattr(np.ndarray, name, None)):
        return _forward(name, operator.attrgetter(name))
    return _forward(name, lambda data, /, *args, **kwargs: getattr(data, name)(*args, **kwargs))


def _operator(name: str, library: Callable[..., Any], *, writes: bool = False) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        if CURRENT.get() is None and (answer := call_directly(Array, library, args)) is not NotImplemented:
            return answer
        answer = _applied(name, FUNCTIONS[key], *args)
        return _done(answer) if writes else answer

    key = f"ndarray.__{name}__"
    return method


def _plain(name: str) -> Callable[..., Any]:
    return _operator(name, getattr(operator, f"__{name}__"))


def _reflected(name: str, library: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return _operator(f"r{name}", lambda x, other: library(other, x))


def _operators(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """The plain, reflected and in-place forms of an operator."""
    in_place = _operator(f"i{name}", getattr(operator, f"__i{name}__"), writes=True)
    return _plain(name), _reflected(name, getattr(operator, f"__{name}__")), in_place


_MODELLED = frozenset(["_cache", "_spec", "_storage", "_view", "_writeable"])
_OURS = frozenset(["base", "flat", "resize"])
"""The library's own would hand out or change its array."""
_WRITES = frozenset(["fill", "put"])
"""A scalar of the library's takes these, and drops the write."""


class Array:
    """An array with NumPy's meaning, views and writes included. Make one with `tensorbackend.array_api`."""

    # One that comes straight from the library has just the first three, until something asks for the others.
    __slots__ = ("_data", "_context", "_varies", "_kind", *_MODELLED, "__weakref__")
    _data: Any
    """The library's own array or scalar, once a call has gone straight to the library; otherwise None."""
    _context: Context
    _varies: bool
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
        self._data = None
        if (trace := storage.value.trace) is not None:
            trace.root.note(self)

    def _model(self) -> None:
        """Describe the library's array as a storage and a view, for a call that is composed."""
        data = np.asarray(self._data)
        layout = layout_of(data)
        lying = data if layout is None else data.transpose(layout.order)
        storage = Storage(eager(lying, self._context, varies=self._varies), layout and layout.packed)
        storage.is_lent = True
        self._view = () if layout is None else extended((), Window.over(lying.shape, inverse(layout.order)))
        self._storage, self._spec, self._cache = storage, Spec(data.dtype, data.shape), None
        if self._kind is Kind.SCALAR:
            self._data, self._writeable = None, True  # The storage is a copy, and the one that can be written.

    def _lent(self) -> Any:
        """The library's own array or scalar, for a call that goes straight to it. None if none can."""
        value = self._storage.value
        if value.context is None or not value.context._is_direct or self._kind is Kind.NUMBER:
            return None
        self._context, self._varies, data = value.context, value.varies, self._concrete()
        if self._kind is Kind.SCALAR:
            return data[()]
        if not self._writeable:
            data = data.view()
            data.flags.writeable = False
        self._data, self._storage.is_lent = data, True
        del self._writeable
        return data

    def _take_back(self) -> None:
        """Undo `_lent`."""
        self._writeable, self._data = self._writeable, None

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
        if self._storage.is_lent and new.trace is not None and CURRENT.get() is None:
            _hand_to_builder(self._storage)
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
        if type(self._data) is np.ndarray:
            return self._data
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

    @property
    def _is_standard_scalar(self) -> bool:
        """Whether it is a 0-d result of the array API, which takes writes, rather than one of NumPy's scalars."""
        if self._kind is not Kind.SCALAR:
            return False
        trace = self._storage.value.trace
        return trace is None or trace.array_type is None or trace.root.takes_our_arrays

    def _repeated_number(self) -> Any:
        """The number that every element is on every call, if that is plain to see; otherwise None."""
        source = self._value.source
        while source is not None and isinstance(source.node.op, Broadcast | Reshape) and source.operands:
            source = source.operands[0].source
        return source.node.op.value if source is not None and isinstance(source.node.op, Constant) else None

    def _require_member(self, name: str) -> None:
        """Code tells a Python number from an array by what it lacks. Ours, and the body of a `scan`, need not."""
        if self._kind is not _NUMBER or not hasattr(sys._getframe(2).f_globals, "is_users"):
            return
        trace, kind = CURRENT.get(), self.__class__
        if trace is None or hasattr(kind, name) or any(t.parent and not t.is_rolled for t in trace.around()):
            return
        if name == "__getitem__":
            raise TypeError(f"'{kind.__name__}' object is not subscriptable")
        raise AttributeError(f"'{kind.__name__}' object has no attribute {name!r}")

    @property
    def dtype(self) -> DType:
        if (data := self._data) is not None:
            return data.dtype
        if self._kind is _NUMBER:
            self._require_member("dtype")
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        if (data := self._data) is not None:
            return data.ndim
        if self._kind is _NUMBER:
            self._require_member("ndim")
        return len(self._spec.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """While tracing, these act as ints and stay symbolic until Python needs their values."""
        if (data := self._data) is not None:
            return data.shape
        self._require_member("shape")
        return FUNCTIONS["ndarray.shape"](self)

    @shape.setter
    def shape(self, shape: Any) -> None:
        _forward("shape.set")(self, shape)

    @property
    def size(self) -> int:
        if (data := self._data) is not None:
            return data.size
        self._require_member("size")
        return FUNCTIONS["ndarray.size"](self)

    @property
    def itemsize(self) -> int:
        self._require_member("itemsize")
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        self._require_member("nbytes")
        return self.size * self.itemsize

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Code that asks `isinstance(x, np.ndarray)` must take the branch that it takes for the real thing.
        trace = self._storage.value.trace if self._data is None else None
        if trace is None or not trace.open or trace.array_type is None:
            return Array
        if self._kind is Kind.NUMBER:
            return type(self.dtype.type().item())
        if sys._getframe(1).f_globals.get("__package__") == "autoray":
            return Array  # Its code is not being followed, and has functions for ours: see `interop`.
        kind = trace.array_type
        if (sides := trace.root.sides) is not None:
            side = self._storage.value.side or ("device" if self._kind is Kind.ARRAY else "host")
            kind = np.ndarray if side == "host" else sides.array_type
        return self.dtype.type if self._kind is Kind.SCALAR and kind is np.ndarray else kind

    def __getattr__(self, name: str) -> Any:
        if name == "_kind":
            self._kind = Kind.ARRAY if type(self._data) is np.ndarray else Kind.SCALAR
            return self._kind
        if name == "_writeable" and type(self._data) is np.ndarray:
            return self._data.flags.writeable  # The caller may set this at any time.
        if name in _MODELLED:
            self._model()
            return object.__getattribute__(self, name)
        trace = None if name.startswith("_") or self._data is not None else self._storage.value.trace
        if trace:
            self._require_member(name)
        if name.startswith("_") or not (hasattr(np.ndarray, name) or f"ndarray.{name}" in FUNCTIONS):
            if trace and trace.root.frontend and hasattr(kind := self.__class__, name):
                if self._kind is Kind.ARRAY:
                    return trace.root.frontend.method_of(self, name, callable(getattr(kind, name)))  # CuPy's.
                return getattr(kind(float(self) if self.dtype.kind == "f" else int(self)), name)
            raise AttributeError(f"'{self.__class__.__name__}' object has no attribute {name!r}")
        is_ours = name in _OURS or not hasattr(np.ndarray, name) or (name in _WRITES and self._kind is not Kind.ARRAY)
        found = _forward(name) if is_ours else _member(name)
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

    @property
    def to_numpy(self) -> Callable[[], np.ndarray]:
        """Matplotlib asks for this, and otherwise takes a matrix for a list of rows. A traced array has none."""
        if self._data is None and self._storage.value.trace is not None:
            raise AttributeError("to_numpy")
        return self.__array__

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
    __divmod__, __rdivmod__ = _operator("divmod", divmod), _reflected("divmod", divmod)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_plain, ("lt", "le", "gt", "ge", "eq", "ne"))
    __neg__, __pos__, __abs__, __invert__ = map(_plain, ("neg", "pos", "abs", "invert"))

    __getitem__, __setitem__ = _forward("__getitem__", operator.getitem), _forward("__setitem__", operator.setitem)
    __contains__, __bool__, __int__, __float__ = map(_member, ("__contains__", "__bool__", "__int__", "__float__"))
    __complex__, __index__, __hash__ = _member("__complex__"), _member("__index__"), _forward("__hash__", hash)
    __round__, __str__, __format__ = _forward("__round__", round), _member("__str__"), _member("__format__")
    __floor__, __ceil__, __trunc__, __repr__ = map(_forward, ("__floor__", "__ceil__", "__trunc__", "__repr__"))
    __copy__, __deepcopy__, __reduce_ex__ = _member("__copy__"), _forward("__deepcopy__"), _forward("__reduce_ex__")
    __array__, __array_ufunc__ = map(_forward, ("__array__", "__array_ufunc__"))
    __array_function__, __dlpack_device__ = map(_forward, ("__array_function__", "__dlpack_device__"))
    T, mT, device = property(_member("T")), property(_member("mT")), property(_forward("device"))
    real, imag = (property(_member(name), _forward(f"{name}.set")) for name in ("real", "imag"))
    flat = property(_forward("flat"), _forward("flat.set"))


LEAVES.add(Array)


def _hand_to_builder(storage: Storage) -> None:
    """A builder's value is about to be written to it, which no view that the library has made would see."""
    # Keeping track of views would cost every eager call, so they are looked for now.
    sharers = []
    for x in [x for x in gc.get_objects() if type(x) is Array]:
        data = x._storage.value.data if x._data is None else x._data
        if type(data) is np.ndarray and np.shares_memory(data, storage.value.data):
            sharers.append(x)
    if any(x._storage is not storage for x in sharers):
        raise refuse(
            "cannot write a builder's value to an array that has a view from before the builder. Copy it first"
        )
    for x in sharers:
        x._take_back()
    storage.is_lent = False


def wrap(value: Value, kind: Kind = Kind.ARRAY) -> Array:
    """A new array in C order. If `value` is eager, nothing else may hold its memory: see `unshared`."""
    return Array(Storage(value), (), None, kind)


def unchanged(x: Array) -> Array:
    """What a view gives that has nothing to change. A scalar has no views, so a write to the result must miss it."""
    return wrap(unshared(x._value), Kind.SCALAR) if x._is_standard_scalar else x


def result(value: Value) -> Array:
    """As `wrap`, but 0-d is a scalar, as from a ufunc or a reduction."""
    return Array(Storage(value), (), None, Kind.ARRAY if value.spec.shape else Kind.SCALAR)
