"""Turns what was traced for one example into ops on a whole batch. It is one more sweep, over a region."""
