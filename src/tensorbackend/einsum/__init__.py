"""Contractions of many tensors: from labels to a path, and from the path to products. `tensordot` shares this."""
