"""The benchmark's workloads as whole programs: right on the stand-in, and well built by NVIDIA's compilers."""

import re
import shutil
import subprocess
from functools import cache, partial

import numpy as np
import pytest

import tensorbackend as tb
from benchmarks.gpu_check.workloads import WORKLOADS
from cupy_stand_in.mirror import wrap
from tensorbackend_cupy import nvrtc
from tensorbackend_cupy.library import Library

LAUNCHES = {"sum_of_squares": 2, "pair_energy": 2, "column_likelihood": 2}


@cache
def sources(name):
    """At the size that is timed."""
    workload = WORKLOADS[name]
    arrays = [np.empty(shape, workload.dtype) for shape in workload.large]
    return tb.compile(tb.trace(partial(workload.function, tb.array_api), *arrays)).kernel_sources("cupy")


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_one_kernel_with_numpys_answer(backend, order, name):
    workload = WORKLOADS[name]
    arguments = workload.arguments(np.random.default_rng(0), workload.small)
    result = tb.jit(partial(workload.function, tb.array_api), strict=True)(*wrap(arguments))
    tolerance = 0 if workload.kind == "permute" else 20 * np.finfo(workload.dtype).eps
    np.testing.assert_allclose(result.get(), workload.function(np, *arguments), tolerance, tolerance, strict=True)
    [(entry, count)] = backend.gpu.launches.items()
    assert (entry == "tiles32", count) == (workload.kind == "permute", LAUNCHES.get(name, 1))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", [name for name, workload in WORKLOADS.items() if workload.kind != "rows"])
def test_a_workload_builds_without_spills_or_warnings(name, architecture):
    [source] = sources(name)
    built = nvrtc.build(Library(), source, architecture, "--ptxas-options=-v")
    assert built.image.startswith(b"\x7fELF") and "warning" not in built.log
    spills = dict(re.findall(r"entry function '(\w+)'.*?(\d+) bytes spill", built.log, re.DOTALL))
    # The largest block fills its registers with the row, on purpose.
    assert int(spills.pop("held_by_block", 0)) <= 16 and set(spills.values()) == {"0"}
    # More would leave a multiprocessor too few threads to hide the latency of memory.
    assert (
        max(map(int, re.findall(r"entry function '(?:\w+32|held|short_rows)'.*?Used (\d+)", built.log, re.DOTALL)))
        <= 64
    )


def ptx(source):
    return nvrtc.build(Library(), source, "compute_90").image.decode()


@pytest.mark.parametrize("name", ["rational", "gelu", "softmax", "layer_norm", "nonlinear_phase"])
def test_contiguous_work_moves_16_bytes_at_a_time(name):
    text = ptx(*sources(name))
    for direction in ("ld", "st"):
        assert re.search(direction + r"\.global\.(v4\.[fbu]32|v2\.[fbu]64)", text)


def test_arithmetic_is_neither_fused_nor_flushed_nor_approximate():
    program = tb.trace(lambda x, y: np.sqrt(x * y + x) / y, *[tb.Spec("float32", ("n",))] * 2)
    text = ptx(*tb.compile(program).kernel_sources("cupy"))
    arithmetic = set(re.findall(r"\b(?:add|mul|fma|mad|div|sqrt|rcp)\S*\.f32", text))
    assert arithmetic == {"mul.rn.f32", "add.rn.f32", "sqrt.rn.f32", "div.rn.f32"}


@pytest.mark.parametrize("name", ["nonlinear_phase", "softmax", "shuffle_24d"])
def test_the_text_builds_with_no_header_and_none_of_our_options(name, monkeypatch, tmp_path):
    monkeypatch.setattr(nvrtc, "_OPTIONS", ())
    [source] = sources(name)
    built = nvrtc.build(Library(), source, "sm_90")
    assert "#include" not in source and built.image.startswith(b"\x7fELF") and not built.log.strip("\0\n ")
    if shutil.which("nvcc"):  # It has the same front end, and adds the host's headers.
        (tmp_path / "kernel.cu").write_text(source)
        subprocess.run(["nvcc", "--cubin", "--Werror=all-warnings", "kernel.cu"], cwd=tmp_path, check=True)


def test_a_text_that_does_not_build_is_reported_with_the_log():
    with pytest.raises(tb.UnsupportedError, match='identifier "missing" is undefined'):
        nvrtc.build(Library(), "__global__ void f() { missing(); }", "sm_90")
