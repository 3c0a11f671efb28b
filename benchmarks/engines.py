"""How each library is asked to run a workload at its best."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import opt_einsum

from benchmarks.suites import PLAIN, Workload

OURS = "tensorbackend"


def _same(x: Any) -> Any:
    return x


class Engine(NamedTuple):
    xp: Any
    grad: Callable[..., Any]
    compile: Callable[..., Any] = _same
    load: Callable[[np.ndarray], Any] = _same
    wait: Callable[[Any], Any] = _same
    port: Callable[[Workload], Callable[..., Any]] = attrgetter("function")
    """Gives what it runs for a plain function."""


def _with(module: Any, **extras: Any) -> Any:
    return SimpleNamespace(**{name: getattr(module, name) for name in dir(module) if name[0] != "_"} | extras)


def _contract(equation: str, operands: Any, path: Any) -> Any:
    return _expression(equation, tuple(tuple(x.shape) for x in operands), tuple(path))(*operands)


@cache
def _expression(equation: str, shapes: Any, path: Any) -> Any:
    return opt_einsum.contract_expression(equation, *shapes, optimize=list(path))


def _leave_out(suite: str, *suites: str) -> None:
    if suite in suites:
        raise NotImplementedError("it cannot run this, or is so far behind that timing it would take minutes")


def _transforms(library: Any) -> dict[str, Any]:
    return {name: getattr(library, name) for name in ("grad", "vmap", "jacfwd", "hessian")}


def _numba(suite: str) -> Engine:
    if suite not in ("scalar", "stepping"):
        raise NotImplementedError("it is the peer for loops, and has no derivatives")
    import numba

    return Engine(np, _same, numba.njit)


def _numpy(suite: str) -> Engine:
    import autograd
    import autograd.numpy

    _leave_out(suite, "scalar", "adjoint", "batch")
    return Engine(autograd.numpy if suite == "grad" else _with(np, contract=_contract), autograd.grad)


def _jax(suite: str) -> Engine:
    import jax

    def port(workload: Workload) -> Callable[..., Any]:
        if workload.port is None:
            raise NotImplementedError("its loops cannot be written for JAX as they are")
        return partial(workload.port, jax)

    jax.config.update("jax_enable_x64", True)
    xp = _with(jax.numpy, contract=_contract, **_transforms(jax))
    # The last argument of a loop is its number of turns, which a scan must know.
    jit = partial(jax.jit, static_argnums=-1) if suite in PLAIN else jax.jit
    return Engine(xp, jax.grad, jit, jax.numpy.asarray, jax.block_until_ready, port)


def _torch(suite: str) -> Engine:
    import array_api_compat.torch
    import torch

    _leave_out(suite, *PLAIN)

    def gradient(function: Callable[..., Any], x: Any, *rest: Any) -> Any:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x, *rest), x)[0]

    def vmap(function: Callable[..., Any], in_axes: Any = 0) -> Any:
        return torch.func.vmap(function, in_axes)

    xp = _with(array_api_compat.torch, contract=_contract, **_transforms(torch.func) | {"vmap": vmap})
    return Engine(xp, lambda f: partial(gradient, f), load=torch.from_numpy)


def _torch_compile(suite: str) -> Engine:
    import torch

    if suite == "einsum":
        raise NotImplementedError("it makes the same library calls as eager PyTorch")
    return _torch(suite)._replace(grad=torch.func.grad, compile=partial(torch.compile, dynamic=suite == "shapes"))


def _ours(suite: str) -> Engine:
    import tensorbackend as tb

    def contract(equation: str, operands: Any, path: Any) -> Any:
        return tb.einsum(equation, *operands, optimize=path)

    return Engine(_with(np, contract=contract, **_transforms(tb)), tb.grad, tb.jit)


ENGINES: dict[str, Callable[[str], Engine]] = {
    "NumPy": _numpy,
    "numba": _numba,
    "JAX": _jax,
    "PyTorch": _torch,
    "torch.compile": _torch_compile,
    OURS: _ours,
}
