"""Compile one vector math function, sample its whole range, and measure its error.

Run as a script, this prints the table in docs/vector-math.md.
"""

import ctypes
import math
from functools import cache

import llvmlite.binding as llvm
import mpmath
import numpy as np
import scipy.special

from tensorbackend.kernels.form import FLOATS, FUNCTIONS
from tensorbackend_numpy.vector_math import math_function

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

ARITY = {**FUNCTIONS, "rem": 2}
REFERENCES = {"erf": scipy.special.erf, "erfc": scipy.special.erfc, "rem": np.fmod}
# The largest error allowed, in units in the last place of the exact result.
FAST = {"exp": 1.3, "log": 1.6, "sin": 2.6, "cos": 2.6, "tanh": 2.8}
CAREFUL = {
    "exp2": 1.2, "expm1": 1.2, "log2": 1.3, "log10": 1.3, "log1p": 1.0, "pow": 1.0, "hypot": 1.1, "erf": 1.3,
    "tan": 2.0, "asin": 1.0, "acos": 1.0, "atan": 1.0, "atan2": 1.2, "sinh": 2.0, "cosh": 2.0,
}  # fmt: skip


def reference(name):
    return REFERENCES.get(name) or getattr(np, name)


def optimised(text, machine):
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return module


def kernel_text(name, dtype, lanes, fma):
    """A module whose `kernel(count, out, *arguments)` maps the function over `count` vectors."""
    symbol, definitions = math_function(name, dtype, lanes, fma)
    vector = f"<{lanes} x {'float' if dtype == 'float32' else 'double'}>"
    operands = range(ARITY[name])
    lines = [
        f"define void @kernel(i64 %count, ptr %out, {', '.join(f'ptr %in{j}' for j in operands)}) {{",
        "entry: br label %loop",
        "loop: %i = phi i64 [0, %entry], [%next, %loop]",
        *(f"%at{j} = getelementptr {vector}, ptr %in{j}, i64 %i" for j in operands),
        *(f"%x{j} = load {vector}, ptr %at{j}, align 4" for j in operands),
        f"%y = call {vector} @{symbol}({', '.join(f'{vector} %x{j}' for j in operands)})",
        f"%to = getelementptr {vector}, ptr %out, i64 %i",
        f"store {vector} %y, ptr %to, align 4",
        "%next = add i64 %i, 1",
        "%more = icmp ult i64 %next, %count",
        "br i1 %more, label %loop, label %exit",
        "exit: ret void }",
    ]
    return "\n".join([*lines, *definitions.values()])


@cache
def compiled(name, dtype, lanes, fma):
    """The function on arrays. Without `fma` it is built for the architecture's oldest processor."""
    host = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()} if fma else {}
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True, **host)
    engine = llvm.create_mcjit_compiler(optimised(kernel_text(name, dtype, lanes, fma), machine), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + ARITY[name]))

    def apply(*arguments):
        size = len(arguments[0])
        padded = [np.pad(np.asarray(x, dtype), (0, -size % lanes)) for x in arguments]
        out = np.empty_like(padded[0])
        signature(engine.get_function_address("kernel"))(len(out) // lanes, *(x.ctypes.data for x in (out, *padded)))
        return out[:size]

    return apply


def neighbours(centres, dtype):
    """Each of `centres` with the two floats on either side of it, in both signs."""
    bits = np.abs(np.asarray(centres, dtype)).view(f"i{np.dtype(dtype).itemsize}")
    near = np.concatenate([bits + step for step in range(-2, 3)]).view(dtype)
    return np.concatenate([near, -near])


def convergent_multiples(dtype):
    """For each exponent, a float that continued fractions show to be very near to a multiple of pi/2."""
    precision = np.finfo(dtype).nmant + 1
    found = []
    with mpmath.workprec(1400):
        for exponent in range(1, np.finfo(dtype).maxexp + 1):
            rest = mpmath.pi / 2 * mpmath.mpf(2) ** (precision - exponent)
            before, numerator = 0, 1
            while (following := int(rest) * numerator + before) < 2**precision:
                before, numerator, rest = numerator, following, 1 / mpmath.frac(rest)
            found.append(math.ldexp(numerator, exponent - precision))
    return found


@cache
def hard_cases(dtype):
    """Where a reduction changes its multiple, a result vanishes, or a range ends."""
    info = np.finfo(dtype)
    centres = [
        np.arange(1, 4400) * (math.log(2) / 4),
        np.arange(1, 2000) * (math.pi / 4),
        np.arange(1, 2200) / 2,
        np.outer(2.0 ** np.arange(info.minexp - info.nmant, info.maxexp), [1, math.sqrt(2)]).ravel(),
        [math.sqrt(2) - 1, 1 - math.sqrt(0.5), info.max],
        convergent_multiples(dtype),
    ]
    return neighbours(np.concatenate(centres), dtype)


@np.errstate(all="ignore")
def samples(name, dtype, count):
    """Seeded arguments: `count` from each of several spreads, of which one is every bit pattern, and the hard cases."""
    rng = np.random.default_rng(0)
    info = np.finfo(dtype)

    def signed_sizes(low, high):
        return rng.choice([-1, 1], count) * 2 ** rng.uniform(low, high, count)

    def spread():
        parts = [
            np.frombuffer(rng.bytes(count * info.bits // 8), dtype),
            *(rng.uniform(-limit, limit, count) for limit in (1, 3, 20, 0.75 * info.maxexp)),
            signed_sizes(-info.nmant - 2, 42),
            1 + signed_sizes(-info.nmant, 0),
            hard_cases(dtype),
        ]
        return np.concatenate(parts, dtype=dtype)

    x = spread()
    if ARITY[name] == 1:
        return (x,)
    if name == "pow":
        # Exponents that spread the result over all of its range, and whole ones for negative bases.
        partner = rng.uniform(info.minexp - info.nmant, info.maxexp + 1, len(x)) / np.log2(np.abs(x))
        partner = np.where(x < 0, np.rint(partner), partner)
    else:
        partner = x * rng.uniform(-3, 3, len(x))
    return np.tile(x, 2), np.concatenate([rng.permutation(spread()), partner], dtype=dtype)


def mpmath_errors(name, results, *arguments):
    """The error of each result, in ULP. The exact results must be finite."""
    info = np.finfo(results.dtype)
    function = {"pow": mpmath.power, "exp2": lambda x: 2**x, "log2": lambda x: mpmath.log(x, 2)}.get(name)
    errors = []
    with mpmath.workprec(120):
        for result, *point in zip(results.tolist(), *(x.tolist() for x in arguments), strict=True):
            exact = (function or getattr(mpmath, name))(*map(mpmath.mpf, point))
            exponent = max(mpmath.frexp(exact)[1] - 1, info.minexp) if exact else info.minexp
            errors.append(float(mpmath.ldexp(abs(result - exact), info.nmant - exponent)))
    return np.array(errors)


@np.errstate(all="ignore")
def errors(name, results, *arguments):
    """Errors in ULP against a wider type, or those of every 40th result against mpmath where there is none."""
    info = np.finfo(results.dtype)
    wider = np.float64 if info.bits == 32 else np.longdouble
    if name == "erf":
        wider = np.float64  # SciPy has nothing wider.
    exact = reference(name)(*(x.astype(wider) for x in arguments))
    rounded = exact.astype(results.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(results[~finite], rounded[~finite])
    if np.finfo(exact.dtype).nmant == info.nmant:
        return mpmath_errors(name, *(x[finite][::40] for x in (results, *arguments)))
    exponent = np.frexp(np.maximum(np.abs(exact[finite]), info.tiny))[1] - 1
    return np.ldexp(np.abs(results - exact)[finite], info.nmant - exponent)


def largest_error(name, dtype, fma, count):
    arguments = samples(name, dtype, count)
    return float(errors(name, compiled(name, dtype, 8, fma)(*arguments), *arguments).max())


if __name__ == "__main__":
    for name in FAST | CAREFUL:
        found = [
            f"{largest_error(name, dtype, fma, 300_000):.2f}" if fma or name in FAST else "C library"
            for fma in (True, False)
            for dtype in FLOATS
        ]
        print(f"| `{name}` | {' | '.join(found)} |", flush=True)
