"""From a program to a plan: simplify, fuse into kernels, and give each stored value a place."""
