"""Calling LLVM, and compiling kernels side by side."""

import ctypes
import gc
import subprocess
import sys
import threading

import llvmlite.binding
import numpy as np
import pytest

import tensorbackend as tb
from tensorbackend_numpy.native import llvm_direct, machine
from tensorbackend_numpy.native.machine import LOCK, Code, host, side_by_side


def giving(number):
    return Code(f"define i64 @f() {{\n ret i64 {number}\n}}", host(), ("f",))


def answer(code):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(code.addresses["f"])()


def passed_as(kind):
    return "pointer" if issubclass(kind, ctypes._Pointer | ctypes.c_void_p | ctypes.c_char_p) else ctypes.sizeof(kind)


@pytest.mark.skipif(machine.llvm is not llvm_direct, reason="this llvmlite is used through its Python layer")
def test_signatures_are_those_that_llvmlite_declares():
    for name, (result, *arguments) in llvm_direct.SIGNATURES.items():
        theirs = getattr(llvmlite.binding.ffi.lib, f"LLVMPY_{name}")
        assert name == "DisposeString" or list(map(passed_as, arguments)) == list(map(passed_as, theirs.argtypes or ()))
        assert result is None or passed_as(result) == passed_as(theirs.restype), name
    for ours, theirs in (llvm_direct.LinkElement, "_LinkElement"), (llvm_direct.SymbolAddress, "_SymbolAddress"):
        fields = getattr(llvmlite.binding.orcjit, theirs)._fields_
        assert [kind for _, kind in ours._fields_] == [kind for _, kind in fields]
    assert host().name == llvmlite.binding.get_host_cpu_name()


def test_another_series_of_llvmlite_builds_and_drops_kernels_through_its_python_layer(empty_cache):
    script = """
import gc, sys, llvmlite, numpy as np, tensorbackend as tb
llvmlite.__version__ = "0.500.0"
x = np.linspace(0, 1, 900).reshape(30, 30)
for _ in range(2):
    with tb.Context(threads=2) as context:
        assert np.allclose(tb.jit(lambda x: np.exp(x @ x - x.sum(0)), strict=True)(x), np.exp(x @ x - x.sum(0)))
    context.clear(), gc.collect()
print([name for name in sys.modules if ".llvm_" in name])
"""
    done = subprocess.run([sys.executable, "-c", script], text=True, capture_output=True, check=True)
    assert (done.stdout.strip(), done.stderr) == ("['tensorbackend_numpy.native.llvm_layer']", "")


@pytest.mark.parametrize("threads", [1, 3])
def test_no_thread_outlives_a_batch_even_if_a_build_fails(empty_cache, threads):
    before = set(threading.enumerate())
    with pytest.raises(RuntimeError, match="expected value token"), side_by_side(threads):
        codes = [giving(number) for number in (1, 2, "nonsense", 4)]
        codes[2].load()
    assert set(threading.enumerate()) <= before
    assert [answer(codes[index]) for index in (0, 1, 3)] == [1, 2, 4]


def test_kernels_are_built_without_threads_if_none_will_start(empty_cache, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    centred, x = tb.jit(lambda x: x - x.max(), strict=True, backend=tb.Context(threads=2)), np.arange(5)
    np.testing.assert_array_equal(centred(x), x - 4)
    assert centred.stats().compiles > 0 and gc.isenabled()


def test_dropping_code_never_waits_for_the_compiler(empty_cache):
    held = [giving(5)]
    assert answer(held[0]) == 5
    with LOCK:
        (thread := threading.Thread(target=held.clear)).start()
        thread.join(10)
        assert not thread.is_alive() and machine._discarded
    assert answer(giving(6)) == 6 and not machine._discarded
