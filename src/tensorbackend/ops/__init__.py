"""The primitives. Each states its types, its meaning and its derivative in one place; the rest is composed."""
