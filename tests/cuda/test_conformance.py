"""The conformance suite passes on the stand-in, and NVRTC builds every kernel that it generates.

Nine tenths of NVRTC's time go to optimising and to machine code. So every kernel goes as far as unoptimised PTX, which
finds all that is wrong with its C++. Each construct is built as users get it; with `--exhaustive`, each kernel is.
"""

import re
from functools import cache, partial

import pytest

import tensorbackend as tb
from cupy_stand_in.shim import HEADERS, joined
from tensorbackend_conformance import lengths
from tensorbackend_conformance.suite import cases
from tensorbackend_cupy import nvrtc
from tensorbackend_cupy.library import Library

# The first of these runs nothing on a backend. The others are slow, and are made of ops that the rest cover.
CASES = [case for case in cases() if case.area not in ("completeness", "derivatives", "batches", "alone")]
SHARING_ENTRIES = ("teams", "held", "tiles")


@pytest.fixture(scope="module")
def built():
    """The texts that NVRTC has built so far, since areas have some in common."""
    return set()


def faults_of(case, context):
    try:
        case.run(context)
    except AssertionError as faults:
        return [f"{case.name}: {faults}"]
    return []


@cache
def constructs(text):
    """The functions that a kernel calls, with their template arguments, and all that it keeps in shared memory."""
    for known in HEADERS:
        text = text.replace(known, "")
    return {*re.findall(r"(\w+(?:<[^()\n]*>)?)\(", text), tuple(re.findall(r"__shared__ (.*)", text))}


def with_new_constructs(texts, earlier):
    """A few of `texts` that between them have every construct that the `earlier` ones lack."""
    seen = set().union(*map(constructs, earlier))
    for text in sorted(texts, key=lambda text: -len(constructs(text))):
        if not constructs(text) <= seen:
            seen |= constructs(text)
            yield text


def build_with_nvrtc(texts, architecture, *options):
    """In one translation unit, which saves starting NVRTC for each."""
    unit, signatures = joined(texts)
    build = nvrtc.build(Library(), unit, architecture, *options, "--ptxas-options=-v")
    if architecture.startswith("sm_"):
        entries = re.findall(r"Compiling entry function '(\w+)'", build.log)
    else:
        entries = re.findall(r"\.entry (\w+)", build.image.decode())
    assert set(entries) == {f"{name}_{number}" for number, names in enumerate(signatures) for name in names}


@pytest.mark.parametrize("area", dict.fromkeys(case.area for case in CASES))
def test_an_area_passes_and_its_kernels_build(backend, built, monkeypatch, pytestconfig, area):
    gpu, context, is_exhaustive = backend.gpu, tb.Context(backend), pytestconfig.getoption("exhaustive")
    if not is_exhaustive:  # The largest is for the cores of a CPU. A fifth of it is still many blocks each way.
        monkeypatch.setattr(lengths, "SHAPES", [*lengths.SHAPES[:-1], (53, 517)])
    chosen = [case for case in CASES if case.area == area]
    # Transfers need only the copies that the identity program does.
    gpu.build_ahead([partial(case.run, context) for case in chosen if not case.topic.startswith("by_")])
    faults = []
    for case in chosen:
        gpu.launches.clear()
        faults += faults_of(case, context)
        if any(entry.startswith(SHARING_ENTRIES) for entry in gpu.launches):
            with monkeypatch.context() as patch:
                patch.setattr(gpu.shim, "backwards", True)
                faults += faults_of(case, context)
    assert not faults, "\n".join(faults)

    if texts := [text for text in gpu.texts if text not in built]:
        build_with_nvrtc(texts, "sm_80" if is_exhaustive else "compute_80", "--Ofast-compile=max")
        if optimised := texts if is_exhaustive else list(with_new_constructs(texts, built)):
            build_with_nvrtc(optimised, "sm_90")
        built.update(texts)
