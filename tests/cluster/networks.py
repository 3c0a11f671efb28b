"""Contractions to slice."""

import numpy as np


def operands_for(equation, sizes, dtype=float, seed=0):
    """Small whole numbers if `dtype` is not inexact."""
    rng = np.random.default_rng(seed)
    shapes = [[sizes[label] for label in term] for term in equation.split("->")[0].split(",")]
    if np.dtype(dtype).kind in "biu":
        return [(rng.random(shape) * 1.2).astype(int).astype(dtype) for shape in shapes]
    imaginary = 1j if np.dtype(dtype).kind == "c" else 0
    return [np.asarray(rng.normal(size=shape) + imaginary * rng.normal(size=shape), dtype) for shape in shapes]


def tetrahedron(size, output=""):
    """Four tensors of rank 3. Every path makes one of rank 4."""
    equation = f"abc,ade,bdf,cef->{output}"
    return equation, *operands_for(equation, dict.fromkeys("abcdef", size))
