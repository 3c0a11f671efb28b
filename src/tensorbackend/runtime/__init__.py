"""Backends, contexts, and the two ways to run a program: interpreted and compiled."""
