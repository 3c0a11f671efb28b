"""How each library is asked to run a workload at its best."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import opt_einsum

OURS = "tensorbackend"


def _same(x: Any) -> Any:
    return x


class Engine(NamedTuple):
    xp: Any
    grad: Callable[..., Any]
    compile: Callable[..., Any] = _same
    load: Callable[[np.ndarray], Any] = _same
    wait: Callable[[Any], Any] = _same


def _with(module: Any, **extras: Any) -> Any:
    return SimpleNamespace(**{name: getattr(module, name) for name in dir(module) if name[0] != "_"} | extras)


def _contract(equation: str, operands: Any, path: Any) -> Any:
    return _expression(equation, tuple(tuple(x.shape) for x in operands), tuple(path))(*operands)


@cache
def _expression(equation: str, shapes: Any, path: Any) -> Any:
    return opt_einsum.contract_expression(equation, *shapes, optimize=list(path))


def _numpy(suite: str) -> Engine:
    import autograd
    import autograd.numpy

    return Engine(autograd.numpy if suite == "grad" else _with(np, contract=_contract), autograd.grad)


def _jax(suite: str) -> Engine:
    import jax

    jax.config.update("jax_enable_x64", True)
    return Engine(_with(jax.numpy, contract=_contract), jax.grad, jax.jit, jax.numpy.asarray, jax.block_until_ready)


def _torch(suite: str) -> Engine:
    import array_api_compat.torch
    import torch

    def gradient(function: Callable[..., Any], x: Any, *rest: Any) -> Any:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x, *rest), x)[0]

    return Engine(
        _with(array_api_compat.torch, contract=_contract), lambda f: partial(gradient, f), load=torch.from_numpy
    )


def _torch_compile(suite: str) -> Engine:
    import torch

    if suite == "einsum":
        raise NotImplementedError("it makes the same library calls as eager PyTorch")
    return _torch(suite)._replace(grad=torch.func.grad, compile=partial(torch.compile, dynamic=suite == "shapes"))


def _ours(suite: str) -> Engine:
    import tensorbackend as tb

    def contract(equation: str, operands: Any, path: Any) -> Any:
        return tb.einsum(equation, *operands, optimize=path)

    return Engine(_with(np, contract=contract), tb.grad, tb.jit)


ENGINES: dict[str, Callable[[str], Engine]] = {
    "NumPy": _numpy,
    "JAX": _jax,
    "PyTorch": _torch,
    "torch.compile": _torch_compile,
    OURS: _ours,
}
