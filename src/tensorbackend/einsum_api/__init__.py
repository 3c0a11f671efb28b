"""`tb.einsum`: a contraction that is compiled by itself, or cut into slices that run here or on workers."""
