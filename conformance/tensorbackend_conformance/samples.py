"""Seeded operands, as recipes that any dtype can fill."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbackend.program.dtypes import DType

Recipe = Callable[[DType], np.ndarray]
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Sample:
    """An operand. For derivatives, `tame` stands in for values that are special, tied or far from 1."""

    make: Recipe
    tame: Recipe | None = None


def fixed(values: Any, dtype: str | None = None) -> Sample:
    """These values, in `dtype` or else in that of the case."""
    return Sample(lambda own: np.array(values).astype(dtype or own))


def plain(shape: Shape, seed: int = 0) -> Sample:
    return Sample(lambda dtype: spaced(dtype, shape, seed))


def spiked(shape: Shape, seed: int = 0) -> Sample:
    """Plain values, among which are a few special ones, or the ends of an integer's range."""

    def make(dtype: DType) -> np.ndarray:
        x = spaced(dtype, shape, seed)
        if dtype.kind in "iu":
            spikes: list[float] = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
        else:
            # What an infinity does to a complex product depends on the order of the factors.
            spikes = {"b": [], "f": [np.nan, np.inf, -np.inf, -0.0, 0.0], "c": [np.nan, -0.0]}[dtype.kind]
        x.flat[np.random.default_rng(seed).choice(x.size, len(spikes), replace=False)] = np.array(spikes, dtype)
        return x

    return Sample(make, plain(shape, seed).make)


def noise(shape: Shape, seed: int = 0) -> Sample:
    return Sample(lambda dtype: any_bits(dtype, shape, seed), plain(shape, seed).make)


def spaced(dtype: DType, shape: Shape, seed: int = 0) -> np.ndarray:
    """Small odd integers, or floats whose parts have sizes from 0.2 to 0.8 and are never close to each other."""
    random, count = np.random.default_rng(seed), math.prod(shape)
    if dtype.kind in "biu":
        whole = random.integers(-50, 50, shape)
        return np.asarray(whole > 20 if dtype.kind == "b" else whole | 1).astype(dtype)

    def part() -> np.ndarray:
        sizes = 0.2 + 0.6 * (random.permutation(count) + random.uniform()) / max(count, 1)
        return (sizes * random.choice([-1, 1], count)).reshape(shape)

    return np.asarray(part() + 1j * part() if dtype.kind == "c" else part()).astype(dtype)


def any_bits(dtype: DType, shape: Shape, seed: int = 0) -> np.ndarray:
    """Random bit patterns, among which are NaNs with payloads and as many edges as fit."""
    random, count = np.random.default_rng(seed), math.prod(shape)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    x = np.frombuffer(random.bytes(count * dtype.itemsize), dtype).copy()
    parts = x.view(x.real.dtype)
    special = edges(parts.dtype)
    if dtype.kind in "fc":
        # A signalling NaN, and a quiet one with its sign set.
        nans = np.array([np.inf, -np.nan], parts.dtype).view(f"u{parts.itemsize}") | 5
        special = np.concatenate([np.array([-0.0], parts.dtype), nans.view(parts.dtype), special])
    places = random.permutation(len(parts))[: len(special)]
    parts[places] = special[: len(places)]
    return x.reshape(shape)


def edges(dtype: DType) -> np.ndarray:
    """The values at which formulas break."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        whole = [0, 1, 2, 7, limits.bits - 1, limits.bits, limits.max - 1, limits.max]
        return np.array(whole + [-1, -2, -7, limits.min + 1, limits.min] * (dtype.kind == "i"), dtype)
    if dtype.kind == "c":
        return plane(dtype, [0.0, -0.0, 1, -1, 2.5, -0.5, np.inf, -np.inf, np.nan])
    info = np.finfo(dtype)
    overflow = float(np.log(info.max))
    ends = [np.inf, info.smallest_subnormal, info.tiny, info.max]
    sizes = np.array([0, *ends, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 30, overflow - 0.5, overflow + 0.5, 1 / info.eps], dtype)
    return np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])


def plane(dtype: DType, parts: Any) -> np.ndarray:
    """Every complex number whose parts are among these."""
    z = np.empty((len(parts), len(parts)), dtype)
    z.real, z.imag = np.array(parts)[:, None], parts
    return z.ravel()


def ordinary(dtype: DType, count: int, seed: int = 0) -> np.ndarray:
    """Values of several magnitudes."""
    random = np.random.default_rng(seed)
    if dtype.kind in "biu":
        return np.where(random.random(count) < 0.5, any_bits(dtype, (count,), seed), spaced(dtype, (count,), seed))
    real, imag = random.standard_normal((2, count)) * 10.0 ** random.integers(-2, 2, (2, count))
    return (real + 1j * imag if dtype.kind == "c" else real).astype(dtype)
