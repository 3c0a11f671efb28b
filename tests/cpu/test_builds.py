"""Building, loading and dropping machine code."""

import ctypes
import sys
import threading

import pytest

import tensorbackend as tb
from tensorbackend_numpy.native import machine
from tensorbackend_numpy.native.machine import LOCK, Code, Processor, host


def giving(number):
    return Code(f"define i64 @f() {{\n ret i64 {number}\n}}", host(), ("f",))


def answer(code):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(code.addresses["f"])()


@pytest.mark.parametrize(("features", "size"), [("", 16), ("+avx,-avx512f", 32), ("+avx,+avx512f,+fma", 64)])
def test_the_features_decide_the_width(features, size):
    assert Processor.of("x86_64-unknown-linux-gnu", "generic", features).vector_bytes == size


def test_a_system_that_kernels_are_not_written_for_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "byteorder", "big")
    with pytest.raises(tb.NativeCodeError, match="little-endian"):
        host.__wrapped__()


def test_a_failure_says_why_and_does_no_harm_to_later_code():
    with pytest.raises(tb.NativeCodeError, match=r"(?s)could not build.*expected value token"):
        giving("nonsense")
    with pytest.raises(tb.NativeCodeError, match="could not load"):
        Code("declare i64 @tb_absent()\ndefine i64 @f() {\n %x = call i64 @tb_absent()\n ret i64 %x\n}", host(), ("f",))
    assert answer(giving(4)) == 4


def test_code_outlives_its_linker():
    code = giving(7)
    machine._linker.cache_clear()
    assert (answer(giving(8)), answer(code)) == (8, 7)


def test_dropping_code_never_waits_for_the_compiler():
    held = [giving(5)]
    assert answer(held[0]) == 5
    with LOCK:
        (thread := threading.Thread(target=held.clear)).start()
        thread.join(10)
        assert not thread.is_alive() and machine._discarded
    assert answer(giving(6)) == 6 and not machine._discarded
