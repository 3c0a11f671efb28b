"""The conformance suite passes on the stand-in, and NVRTC builds every kernel that it generates."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import tensorbackend as tb
from cupy_stand_in.shim import joined
from tensorbackend_conformance.suite import cases
from tensorbackend_cupy import nvrtc
from tensorbackend_cupy.library import Library

# The first of these runs nothing on a backend. The others are slow, and are made of ops that the rest cover.
CASES = [case for case in cases() if case.area not in ("completeness", "derivatives", "batches", "alone")]
# One build is exactly what users get. The other skips optimisation, which is most of NVRTC's time.
BUILDS = [("sm_90",), ("sm_80", "--Ofast-compile=max")]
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


def build_with_nvrtc(texts):
    """In one translation unit for each architecture, which saves starting NVRTC for each."""
    unit, signatures = joined(texts)
    entries = {f"{name}_{number}" for number, names in enumerate(signatures) for name in names}
    with ThreadPoolExecutor() as pool:
        for build in pool.map(lambda each: nvrtc.build(Library(), unit, *each, "--ptxas-options=-v"), BUILDS):
            assert set(re.findall(r"Compiling entry function '(\w+)'", build.log)) == entries


@pytest.mark.parametrize("area", dict.fromkeys(case.area for case in CASES))
def test_an_area_passes_and_its_kernels_build(backend, built, monkeypatch, area):
    gpu, context = backend.gpu, tb.Context(backend)
    chosen = [case for case in CASES if case.area == area]
    gpu.build_ahead([partial(case.run, context) for case in chosen])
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
        build_with_nvrtc(texts)
        built.update(texts)
