"""Routines as machine code."""
