"""The loop form's scalar vocabulary as CUDA expressions. The helper functions that they call are in prelude.cuh."""

from __future__ import annotations

import numpy as np

from tensorbackend.kernels.form import FLOATS, FUNCTIONS, Access, Let, Reduction

TYPES = {
    "bool": "bool", "float32": "float", "float64": "double",
    "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64",
    "uint8": "u8", "uint16": "u16", "uint32": "u32", "uint64": "u64",
}  # fmt: skip

_OPERATORS = {
    "div": "/", "rem": "%", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
    "and": "&", "or": "|", "xor": "^", "shr": ">>",
}  # fmt: skip
_HELPERS = {name: name for name in ("add", "sub", "mul", "neg", "shl", "floor_div", "floor_mod")}
_HELPERS |= {"abs": "magnitude", "hypot": "hypotenuse"}
_C_FUNCTIONS = {name: name for name in (*FUNCTIONS, "fma", "sqrt", "copysign", "floor", "ceil", "trunc", "rint")}
_C_FUNCTIONS["rem"] = "fmod"


def c_type(dtype: str) -> str:
    """Also for the integers of routines that are wider than 64 bits, which integers.cuh defines."""
    return TYPES.get(dtype) or f"Wide<{int(dtype.removeprefix('int')) // 64}>"


def memory_type(access: Access) -> str:
    """The C type of one scalar of `access` in memory."""
    return "u8" if access.dtype == "bool" else TYPES[access.dtype]


def element_type(access: Access) -> str:
    return f"Pack<{memory_type(access)}, {access.parts}>"


def expression(let: Let, dtypes: dict[int, str]) -> str:
    """The value of `let`, given that value n is called `vn`, the position on axis n `xn`, and the sizes `s`."""
    op, target = let.op, c_type(let.dtype)
    operands = [f"v{number}" for number in let.operands]
    if op == "const":
        return _constant(let.dtype, let.literal)
    if op == "param":
        return f"s.param{let.literal}"
    if op == "index":
        return f"x{let.literal}"
    if op == "select":
        return "{} ? {} : {}".format(*operands)
    if op == "cast":
        return f"{target}({operands[0]})"
    if op == "bitcast":
        source = f"bits({operands[0]})" if dtypes[let.operands[0]] in FLOATS else operands[0]
        return f"as_{target}({source})" if let.dtype in FLOATS else f"{target}({source})"
    if op == "not":
        return f"!{operands[0]}" if let.dtype == "bool" else f"{target}(~{operands[0]})"
    if op in _HELPERS:
        return f"{_HELPERS[op]}({', '.join(operands)})"
    if op in _C_FUNCTIONS and let.dtype in FLOATS:
        return f"{_C_FUNCTIONS[op]}{'f' if let.dtype == 'float32' else ''}({', '.join(operands)})"
    return f" {_OPERATORS[op]} ".join(operands)


def accumulator(reduction: Reduction) -> str:
    """Declares `rn`, which takes the values of the reduction that defines value n."""
    dtype, name = reduction.dtype, f"r{reduction.result}"
    if reduction.combine == "sum" and dtype in FLOATS:
        return f"Compensated<{TYPES[dtype]}> {name} = {{}};"
    return f"Running<{reduction.combine.title()}, {TYPES[dtype]}> {name} = {{{_identity(reduction)}}};"


def _identity(reduction: Reduction) -> str:
    dtype = np.dtype(reduction.dtype)
    if reduction.combine in ("sum", "prod"):
        return f"{TYPES[dtype.name]}({int(reduction.combine == 'prod')})"
    is_max = reduction.combine == "max"
    if dtype.kind == "f":
        return _constant(dtype.name, int(np.array(-np.inf if is_max else np.inf, dtype).view(f"u{dtype.itemsize}")))
    lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return _constant(dtype.name, lowest if is_max else highest)


def _constant(dtype: str, literal: int) -> str:
    if dtype not in TYPES:
        words = [f"{(literal >> shift) % (1 << 64):#x}ull" for shift in range(0, int(dtype.removeprefix("int")), 64)]
        return f"{c_type(dtype)}({', '.join(words)})"
    if dtype not in FLOATS:
        # C has no literal for the least int64, so large numbers are written unsigned.
        return f"{TYPES[dtype]}({literal if abs(literal) < 1 << 31 else f'{literal % (1 << 64):#x}ull'})"
    is_single = dtype == "float32"
    value = np.array(literal, "u4" if is_single else "u8").view(dtype)[()]
    if np.isfinite(value) and (value == 0 or abs(value) >= np.finfo(dtype).smallest_normal):
        return repr(float(value)) + ("f" if is_single else "")
    return f"as_float({literal:#x}u)" if is_single else f"as_double({literal:#x}ull)"
