"""Derivatives and batches. Each appends ops to the trace in progress, so it compiles and nests like other code."""

from tensorbackend.transforms import branches, loops  # noqa: F401  (they give tapes their rules)
from tensorbackend.transforms.checkpoints import checkpoint
from tensorbackend.transforms.custom import custom_vjp, stop_gradient
from tensorbackend.transforms.derivatives import grad, hvp, jvp, value_and_grad, vjp
from tensorbackend.transforms.jacobians import hessian, jacfwd, jacobian, jacrev
from tensorbackend.transforms.mapping import vmap

__all__ = [
    "checkpoint",
    "custom_vjp",
    "grad",
    "hessian",
    "hvp",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jvp",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
]
