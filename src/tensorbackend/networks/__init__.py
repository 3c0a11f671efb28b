"""Networks of tensors with a given path, as matrix products and kernels. `einsum` and `tensordot` share this."""
