"""All kinds of machine code build for other systems, and need nothing there that the system lacks. None is run."""

import ctypes
import os
from functools import cache

import numpy as np
import pytest
from llvmlite import binding

import tensorbackend as tb
from cpu.symbols import undefined_symbols
from sketch import Sketch
from tensorbackend.kernels.form import ARITHMETIC, FLOATS, FUNCTIONS, INTEGERS, SCALAR_TYPES
from tensorbackend_numpy.codegen.emit import kernel_module
from tensorbackend_numpy.kernels import KernelCache, general_variant
from tensorbackend_numpy.native.c_runtime import C_FUNCTIONS, named_imports
from tensorbackend_numpy.native.driver import driver_imports, driver_module
from tensorbackend_numpy.native.machine import Processor, compile_object
from tensorbackend_numpy.products import routines, tasks
from tensorbackend_numpy.routines import support

binding.initialize_all_targets()
binding.initialize_all_asmprinters()

AVX512 = "skylake-avx512", "+avx,+avx512f,+fma"
# With what the linker finds there besides C's functions. The oldest processors leave the most to the C library.
PLATFORMS = {
    "Linux, AVX-512": (Processor.of("x86_64-unknown-linux-gnu", *AVX512), ()),
    "Linux, NEON": (Processor.of("aarch64-unknown-linux-gnu", "generic", "+neon"), ()),
    "macOS, NEON": (Processor.of("arm64-apple-darwin23.0.0", "apple-m1", ""), ()),
    "macOS, SSE2": (Processor.of("x86_64-apple-darwin23.0.0", "x86-64", ""), ()),
    # The probe of a large stack frame, from ntdll.
    "Windows, SSE2": (Processor.of("x86_64-pc-windows-msvc", "x86-64", ""), ("__chkstk",)),
    "Windows, AVX-512": (Processor.of("x86_64-pc-windows-msvc", *AVX512), ("__chkstk",)),
}
ON_FLOATS = [*FUNCTIONS, "rem", "div", "fma", "sqrt", "abs", "copysign", "floor", "ceil", "trunc", "rint"]


def calling(dtype, names):
    """Those operations on a dtype, and its casts."""
    sketch = Sketch("i", i=9)
    operands = [sketch.load(np.empty(9, dtype), "i") for _ in range(3)]
    results = [operands[0].call(name, *operands[1 : (FUNCTIONS | ARITHMETIC)[name]]) for name in names]
    for result in results + [operands[0].cast(target) for target in SCALAR_TYPES]:
        sketch.store(np.empty(9, result.dtype), "i", result)
    return sketch.launch().kernel


def scattered(x, rows):
    total = np.zeros_like(x)
    np.add.at(total, rows, x[rows])
    return total


@cache
def kernels():
    x, rows = tb.Spec("float32", ["m", "n"]), tb.Spec("int64", ["k"])
    programs = [
        tb.trace(lambda x: np.sin(x), x),
        tb.trace(lambda x: np.exp(x) / np.sum(np.exp(x), axis=1, keepdims=True), x),
        tb.trace(lambda x: (np.max(x, axis=0), x.T.copy(), np.zeros_like(x, bool)), x),
        tb.trace(scattered, x, rows),
    ]
    found = [kernel for program in programs for kernel in tb.compile(program)._executable.plan().kernels()]
    found += [calling(dtype, ON_FLOATS) for dtype in FLOATS]
    return found + [calling(dtype, ["div", "rem", "mul", "shl"]) for dtype in (INTEGERS[0], "int64", "uint64")]


def needs(source, processor, *_, optimise=True):
    return undefined_symbols(compile_object(str(source), processor, optimise))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_kernels_need_only_c_functions(platform):
    processor, extras = PLATFORMS[platform]
    modules = [kernel_module(general_variant(kernel, processor).schedule, processor) for kernel in kernels()]
    needed = set().union(*(needs(module, processor) for module in modules))
    assert {"cbrtf", "fmod"} <= needed <= {*C_FUNCTIONS, *extras}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_driver_and_products_need_only_what_they_are_given(platform, monkeypatch):
    processor, extras = PLATFORMS[platform]
    driver = driver_module(processor)
    assert needs(driver, processor, optimise=False) - set(extras) == set(driver_imports(driver))
    monkeypatch.setattr(routines, "Code", needs)
    monkeypatch.setattr(tasks, "Code", needs)
    needed = routines.blas_callers.__wrapped__(processor) | tasks._caller.__wrapped__(processor)
    assert needed | routines.direct.__wrapped__("float32", processor) <= set(extras)


def scalar_work(x, k):
    out, state = np.zeros_like(x), 1
    for i in range(len(x)):
        out[i] = np.exp(x[i]) + np.floor(x[i]) % 3
    for i in range(len(x)):
        state = (state * state * k + 1) % (k * k + 1) % 2**40
        out[i] += np.sin(out[i - 1]) * np.cos(out[i - 1]) * state + np.sum(x[:i])
    return out


@pytest.mark.parametrize("platform", PLATFORMS)
def test_routines_need_only_c_functions_and_their_support(platform, monkeypatch):
    (processor, extras), sources = PLATFORMS[platform], []
    build = KernelCache.routine
    monkeypatch.setattr(KernelCache, "routine", lambda self, *given: sources.append(given[0]) or build(self, *given))
    tb.compile(tb.trace(scalar_work, np.ones(30), 5))(np.ones(30), 5)
    needed = set().union(*(undefined_symbols(compile_object(source, processor, True, True)) for source in sources))
    assert {"sin", "share_turns"} <= needed <= {*C_FUNCTIONS, *support.EXPORTS, *extras}
    assert needs(module := support.support_module(), processor, optimise=False) <= {*module.definitions, *extras}


def test_this_system_has_every_c_function():
    found = named_imports() if os.name == "nt" else {x for x in C_FUNCTIONS if hasattr(ctypes.CDLL(None), x)}
    assert set(found) == set(C_FUNCTIONS)
