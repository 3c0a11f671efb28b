"""Processors to generate code for. LLVM legalises any vector on any machine, so the host can run every width."""

from tensorbackend_numpy import NumpyBackend
from tensorbackend_numpy.engine import NumpyEngine
from tensorbackend_numpy.native.machine import host

RUNNABLE = {
    # On x86 that is SSE2, with no masked moves, rounding or fused multiply-add.
    "16 bytes": host()._replace(name="generic", features="", vector_bytes=16),
    "32 bytes": host()._replace(vector_bytes=32),
    "64 bytes": host()._replace(vector_bytes=64),
}


class BackendFor(NumpyBackend):
    def __init__(self, processor):
        self.processor = processor

    def _engine(self, threads, device):
        return NumpyEngine(threads, self.processor)
