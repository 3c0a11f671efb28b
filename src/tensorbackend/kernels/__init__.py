"""The loop form: the one description of a kernel that every code generator reads."""
