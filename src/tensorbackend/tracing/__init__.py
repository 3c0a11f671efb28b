"""Turns Python that uses arrays into programs. Storage, views and memory order are known here and nowhere else."""

# Each of these fills in a part of `Array`'s behaviour.
from tensorbackend.tracing import indexing, numbers, protocols, ufuncs  # noqa: F401
