"""Trace NumPy and CuPy code as it is, differentiate it, and run it as fused native kernels.

What `__all__`, `tensorbackend.linalg` and `tensorbackend.array_api` offer is public; every other module is internal.
"""

from tensorbackend import array_api, interop, linalg, numpy_api, scipy_api  # noqa: F401  (these register their functions)
from tensorbackend.control import cond, scan, while_loop
from tensorbackend.einsum.structured import StructuredTensor
from tensorbackend.einsum_api.function import einsum
from tensorbackend.errors import (
    BackendUnavailableError,
    DegenerateSpectrumWarning,
    ElementCountError,
    FallbackWarning,
    FormatError,
    NativeCodeError,
    ShapeError,
    ShapeOverflowError,
    TensorBackendError,
    UnsupportedError,
)
from tensorbackend.export.function import to_stablehlo
from tensorbackend.frontend.builder import ProgramBuilder, trace
from tensorbackend.jit.function import jit
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op
from tensorbackend.program.program import Program
from tensorbackend.program.spec import AtMost, Spec
from tensorbackend.runtime.backend import Backend
from tensorbackend.runtime.compiled import CompiledGraph, compile
from tensorbackend.runtime.context import Context
from tensorbackend.runtime.interpreter import interpret
from tensorbackend.runtime.registry import available_backends
from tensorbackend.transfer.files import load, save
from tensorbackend.transfer.logical import LogicalTensor
from tensorbackend.transforms import (
    checkpoint,
    custom_vjp,
    grad,
    hessian,
    hvp,
    jacfwd,
    jacobian,
    jacrev,
    jvp,
    stop_gradient,
    value_and_grad,
    vjp,
    vmap,
)

__version__ = "0.1.0"

__all__ = [
    "AtMost",
    "Backend",
    "BackendUnavailableError",
    "CompiledGraph",
    "Context",
    "DegenerateSpectrumWarning",
    "ElementCountError",
    "FallbackWarning",
    "FormatError",
    "Guards",
    "LogicalTensor",
    "NativeCodeError",
    "Op",
    "Program",
    "ProgramBuilder",
    "ShapeError",
    "ShapeOverflowError",
    "Spec",
    "StructuredTensor",
    "TensorBackendError",
    "UnsupportedError",
    "array_api",
    "available_backends",
    "checkpoint",
    "compile",
    "cond",
    "custom_vjp",
    "einsum",
    "grad",
    "hessian",
    "hvp",
    "interpret",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jit",
    "jvp",
    "load",
    "save",
    "scan",
    "stop_gradient",
    "to_stablehlo",
    "trace",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
