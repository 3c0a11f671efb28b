"""What code that was written for CuPy does beyond NumPy: it moves arrays, and asks where they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbackend.array_api.devices import Device
from tensorbackend.frontend import calls
from tensorbackend.numpy_api.conversion import asarray
from tensorbackend.ops.transfer import Side
from tensorbackend.runtime.context import context_on
from tensorbackend.runtime.registry import find_backend
from tensorbackend.tracing.array import Array, Kind
from tensorbackend.tracing.nested import leaves, state_of
from tensorbackend.tracing.sides import CONVERSIONS, side_of, transferred
from tensorbackend.tracing.trace import CURRENT, refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

_LIBRARIES: dict[str, Side] = {"numpy": "host", "scipy": "host", "cupy": "device", "cupyx": "device"}
_NO_ARRAYS = (
    *("get_array_module", "dtype", "finfo", "iinfo", "result_type", "promote_types", "can_cast", "issubdtype"),
    *("isscalar", "ndim", "shape", "size", "broadcast_shapes", "iscomplexobj", "isrealobj", "asnumpy"),
    *("array_namespace", "get_namespace"),
)
"""CuPy's functions that make no array on the device, and take any."""
_NEVER_WAIT = (
    "cupy.interp",
    *[f"cupy.linalg.{name}" for name in ("solve", "inv", "cholesky", "eigh", "eigvalsh", "svd", "pinv")],
)
"""Ours wait for the device, to fail as NumPy's do. CuPy's check nothing, so they are called where that is possible."""


def library_call(capture: Capture, call: calls.Call, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `function`, which stands for the one in `call`, gives, on the side where that would put it."""
    package, _, rest = call.name.removeprefix("array_api_compat.").partition(".")
    library, name = _LIBRARIES.get(package), rest.rpartition(".")[2]
    if not capture.keeps_sides or name in _NO_ARRAYS or (isinstance(call.function, type) and library == "device"):
        return function(*args, **kwargs)
    if call.name in _NEVER_WAIT and _is_between_kernels(capture) and capture.objection(call) is None:
        return calls.outside(capture, call)
    if library == "device":
        if capture.trace.sides is None:
            capture.meet_device(capture.watch.ask(lambda: context_on(find_backend("cupy"))))
        has_place = any(type(x) is Array and side_of(x) == "device" for x in leaves((args, kwargs), opens=False))
        if (name in CONVERSIONS or not has_place) and not capture.keeps_to_current_device():
            raise refuse(f"{call.name} makes an array on the current device, and there are arrays on another")
    if (sides := capture.trace.sides) is None:
        return function(*args, **kwargs)
    return sides.call(name, function, args, kwargs, library)


def _is_between_kernels(capture: Capture) -> bool:
    """Whether an outside call here would keep no loop, branch or transformation from being compiled."""
    return (
        capture.repeats and CURRENT.get() is capture.trace and not (capture.flow.bodies or capture.is_differentiating)
    )


def asnumpy(capture: Capture, x: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not capture.keeps_sides:
        raise refuse("cupy.asnumpy is traced only with its defaults, and where no backend is named")
    if type(x) is Array and side_of(x) == "device":
        return transferred(x, "host", tuple(range(x.ndim)))
    call = calls.Call(None, (), {}, "numpy.asarray")
    return library_call(capture, call, asarray, x, order="C")


def array_namespace(capture: Capture, real: Callable[..., Any], /, *arrays: Any, **options: Any) -> Any:
    """Ours, unless sides are kept apart: then only the library's own says where new arrays go."""
    if (sides := capture.trace.sides) is None:
        return real(*arrays, **options)

    def like(x: Any) -> Any:
        return x if type(x) is not Array else 0.0 if x._kind is Kind.NUMBER else kinds[side_of(x) != "host"]((0,))

    kinds = np.ndarray, sides.array_type
    return capture.root(real(*map(like, arrays), **options))


def method_of(capture: Capture, x: Array, name: str, outside: Callable[..., Any]) -> Callable[..., Any]:
    """`x.get` or `x.set`. Their options are left to CuPy, which `outside` calls."""

    def download(*args: Any, **kwargs: Any) -> Any:
        return outside(*args, **kwargs) if args or kwargs else asnumpy(capture, x)

    def upload(*args: Any, **kwargs: Any) -> Any:
        new = args[0] if len(args) == 1 and not kwargs else None
        is_array = type(new) is Array and new._kind is Kind.ARRAY and side_of(new) == "host"
        if not is_array or x._view or x._storage.packed or (new.dtype, new.shape) != (x.dtype, x.shape):  # type: ignore[union-attr]
            return outside(*args, **kwargs)
        x[...] = transferred(new, "device")  # type: ignore[arg-type]
        return None

    return {"get": download, "set": upload}.get(name, outside) if side_of(x) == "device" else outside


class ArrayDevice(Device):
    """`x.device` of an array of CuPy's. Our functions take it as it is; for all else it asks for CuPy's own."""

    __slots__ = ("_capture", "array")

    def __init__(self, capture: Capture, array: Array) -> None:
        assert capture.trace.sides is not None
        super().__init__(capture.trace.sides.contexts["device"])
        self._capture, self.array = capture, array

    def _real(self) -> Any:
        return calls.outside(self._capture, calls.Call(getattr, (self.array, "device"), {}, "ndarray.device", True))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._real(), name)

    def __int__(self) -> int:
        return int(self._real())

    def __repr__(self) -> str:
        return repr(self._real())

    def __enter__(self) -> Any:
        self._capture.entered_devices.append(real := self._real())
        return real.__enter__()

    def __exit__(self, *exception: Any) -> Any:
        return self._capture.entered_devices.pop().__exit__(*exception)

    def __eq__(self, other: object) -> bool:
        if type(other) is ArrayDevice and not self._capture.keeps_to_current_device():
            return bool(self._real() == other._real())
        return bool(self._real() == other) if state_of(other) is not None else super().__eq__(other)

    __hash__ = Device.__hash__
