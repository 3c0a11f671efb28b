"""Turns Python's own loops and branches into regions. The rewriter has made each a call of a hook in `flow`."""
