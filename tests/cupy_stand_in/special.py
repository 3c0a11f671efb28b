"""CuPy's own source for its special functions, built by g++ and run on the CPU in double precision.

The C library stands in for CUDA's functions, and plain methods for those that it lacks.
"""

import ctypes
import subprocess
from collections import defaultdict
from functools import partial
from pathlib import Path

import cupy
import cupyx.scipy.special
import numpy as np

INCLUDE = Path(cupy.__file__).parent / "_core/include"
PRELUDE = """
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // C's header alone, which is far quicker to read than C++'s.
#include <math.h>
#define abs fabs
#define __device__
#define __constant__
#define __noinline__
#define __forceinline__ inline
#define __int_as_float(bits) __builtin_bit_cast(float, unsigned(bits))
#define __longlong_as_double(bits) __builtin_bit_cast(double, (unsigned long long)(bits))
#include <cupy/math_constants.h>
#define isinf __builtin_isinf
#define isnan __builtin_isnan
#define isfinite __builtin_isfinite
typedef double out0_type, in0_type, in1_type, in2_type;
static double bessel_i(int order, long double x) {
    long double term = order ? x / 2 : 1, total = term;
    for (int k = 1; k < 1000; ++k) total += term *= x * x / (4 * k * (k + order));
    return total;
}
static double normcdfinv(double p) {
    double x = 0;
    for (double step = 32; step > 1e-16; step /= 2) x += erfc(-x * M_SQRT1_2) < 2 * p ? step : -step;
    return x;
}
#define cyl_bessel_i0(x) bessel_i(0, x)
#define cyl_bessel_i1(x) bessel_i(1, x)
#define cyl_bessel_i0f cyl_bessel_i0
#define cyl_bessel_i1f cyl_bessel_i1
#define yn(n, x) ((n) < 0 ? NAN : yn(n, x))
#define sinpi(x) sin(M_PI * (x))
"""


def from_source(names, folder):
    """A function of NumPy's arrays for each name."""
    by_preamble, functions = defaultdict(list), {}
    for name in names:
        by_preamble[getattr(cupyx.scipy.special, name)._preamble].append(name)
    for number, (preamble, sharing) in enumerate(by_preamble.items()):
        path = folder / f"special{number}.so"
        command = ["g++", "-std=c++11", "-w", "-shared", "-fPIC", "-I", INCLUDE, "-xc++", "-", "-o", path]
        subprocess.run(command, input="\n".join([PRELUDE, preamble, *map(_loop, sharing)]), text=True, check=True)
        functions |= {name: partial(_run, ctypes.CDLL(path)[f"run_{name}"]) for name in sharing}
    return functions


def _loop(name):
    ufunc = getattr(cupyx.scipy.special, name)
    code = ufunc._ops.ops[ufunc.types.index("d" * ufunc.nin + "->d")].routine
    operands = "".join(f"const double in{n} = x[{n} * count + i];" for n in range(ufunc.nin))
    return (
        f'extern "C" void run_{name}(double* x, double* y, int count) {{'
        f"for (int i = 0; i < count; ++i) {{ {operands} double& out0 = y[i]; {code}; }} }}"
    )


def _run(loop, *arrays):
    operands, result = np.array(arrays, np.float64), np.empty(arrays[0].shape)
    loop(operands.ctypes, result.ctypes, result.size)
    return result
