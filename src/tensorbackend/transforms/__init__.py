"""Derivatives. Each appends ops to the trace in progress, so it compiles and differentiates like any other code."""

from tensorbackend.transforms import branches, loops  # noqa: F401  (they give tapes their rules)
from tensorbackend.transforms.checkpoints import checkpoint
from tensorbackend.transforms.custom import custom_vjp, stop_gradient
from tensorbackend.transforms.derivatives import grad, hvp, jvp, value_and_grad, vjp

__all__ = ["checkpoint", "custom_vjp", "grad", "hvp", "jvp", "stop_gradient", "value_and_grad", "vjp"]
