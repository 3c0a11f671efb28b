"""Immutable, purely functional programs with symbolic sizes."""
