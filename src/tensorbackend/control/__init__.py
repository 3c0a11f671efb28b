"""Loops and branches whose bodies are traced and compiled once."""

from tensorbackend.control.branches import cond
from tensorbackend.control.scans import scan
from tensorbackend.control.while_loops import while_loop

__all__ = ["cond", "scan", "while_loop"]
