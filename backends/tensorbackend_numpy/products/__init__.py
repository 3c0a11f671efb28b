"""Matrix products, which the driver runs between kernels."""
