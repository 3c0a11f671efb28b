"""From a loop or a branch to a routine: scalar code in registers, and the kernels of its array work."""
