"""CUDA text for kernels of the loop form, and the launches that run it at given sizes. Nothing here needs CuPy.

Each of the strategies writes its entry points and schedules them, so the two halves of its contract sit together.
"""

from __future__ import annotations

from tensorbackend.kernels.form import Kernel, Loop
from tensorbackend.kernels.routine import LoopKernel
from tensorbackend_cupy.kernels.flat import Flat
from tensorbackend_cupy.kernels.scatter import Scatter, scattering_store
from tensorbackend_cupy.kernels.teams import Teams
from tensorbackend_cupy.kernels.tiles import Tiles, staged_loads
from tensorbackend_cupy.kernels.turns import Turns
from tensorbackend_cupy.kernels.writer import header

Strategy = Flat | Tiles | Teams | Scatter | Turns


def strategy_for(kernel: Kernel) -> Strategy:
    if isinstance(kernel, LoopKernel):
        return Turns(kernel)
    if store := scattering_store(kernel):
        return Scatter(kernel, store)
    if any(isinstance(statement, Loop) for statement in kernel.body):
        return Teams(kernel)
    return Tiles(kernel) if staged_loads(kernel) else Flat(kernel)


def source(strategy: Strategy) -> str:
    """One self-contained text with every entry point that the kernel needs at any size."""
    return "\n".join([*map(header, ("prelude", *strategy.headers)), strategy.text()])
