"""The C functions for distributions that NumPy exports, as its guide to extending `numpy.random` uses them."""

from __future__ import annotations

import ctypes
from functools import cache

import numpy as np

from tensorbackend_numpy.native.c_runtime import function_address
from tensorbackend_numpy.native.ir import Module, Value

_PREFIX = "random_"


class Unavailable(Exception):
    """This build of NumPy lacks something that a sampler needs."""


@cache
def address(name: str) -> int:
    try:
        return function_address(ctypes.CDLL(np.random._generator.__file__)[name])
    except (AttributeError, OSError) as error:
        raise Unavailable(name) from error


def call(name: str, bits: Value, *arguments: Value | int, returns: str) -> Value:
    address(_PREFIX + name)
    return bits.code.call(_PREFIX + name, bits, *arguments, returns=returns)


def imports(module: Module) -> dict[str, int]:
    return {name: address(name) for name in module.definitions if name.startswith(_PREFIX)}
