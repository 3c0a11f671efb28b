"""Random numbers that a loop or a branch takes from one of NumPy's generators."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tensorbackend.errors import BodyError, UnsupportedError
from tensorbackend.ops.base import require_lengths
from tensorbackend.ops.control import HOST
from tensorbackend.program.dtypes import DType
from tensorbackend.program.guards import Guards
from tensorbackend.program.op import Op
from tensorbackend.program.sizes import Shape
from tensorbackend.program.spec import Spec

Owner = Literal["Generator", "RandomState"]

_BAD_PARAMETERS = "a random draw has parameters that NumPy may reject"


@dataclass(frozen=True)
class Draw(Op):
    """Calls a method of the generator at `position` in `HOST`, whose class is `numpy.random`'s `owner` itself.

    If the method raises, the generator is as it was, so Python can make the call again for its own error.
    """

    family = "tensorbackend.draw.v1"
    _can_be_saved = False  # It belongs to one jitted call.
    effects = ("draw",)
    position: int
    owner: Owner
    method: str
    names: tuple[str, ...]
    """The keyword of each operand."""
    numbers: tuple[str, ...]
    """Those of them that are Python's own numbers, which NumPy converts more readily than its scalars."""
    constants: tuple[tuple[str, Any], ...]
    """The other keywords, but for the size."""
    size: Shape | None
    shape: Shape
    dtype: DType

    def infer(self, guards: Guards, *specs: Spec) -> Spec:
        require_lengths(guards, self.shape)
        return Spec(self.dtype, self.shape)

    def evaluate(self, xp: Any, *arrays: Any) -> Any:
        return xp.call(self._on_host, *arrays)

    def vjp(self, xp: Any, cotangent: Any, result: Any, *parameters: Any) -> tuple[Any, ...]:
        raise UnsupportedError(
            f"cannot differentiate through the parameters of {self.owner}.{self.method}. Draw standard numbers and "
            "compute with those, as in mean + scale * rng.normal(), or pass the parameters through stop_gradient"
        )

    def _on_host(self, *arrays: np.ndarray) -> np.ndarray:
        generator, keywords = HOST.get()[self.position], dict(self.constants)
        for name, x in zip(self.names, arrays, strict=True):
            # What `permuted` draws depends on the layout.
            keywords[name] = np.ascontiguousarray(x) if x.ndim else x.item() if name in self.numbers else x[()]
        if self.size is not None:
            keywords["size"] = self.size
        # This one alone draws first, and looks at its parameters afterwards.
        before = state_of(generator) if self.method == "multivariate_normal" else None
        try:
            return np.asarray(getattr(generator, self.method)(**keywords), self.dtype)
        except (ValueError, TypeError, OverflowError, Warning) as error:
            if before is not None:
                restore_state(generator, before)
            raise BodyError(f"{_BAD_PARAMETERS}: {error}", phase="run") from None


@dataclass(frozen=True)
class Rejected(Op):
    """The error of a routine that has looked at the parameters of a `Draw` itself."""

    family = "tensorbackend.rejected.v1"
    _can_be_saved = False  # It belongs to one jitted call.

    def evaluate(self, xp: Any) -> tuple[()]:
        raise BodyError(_BAD_PARAMETERS, phase="run")


def state_of(generator: Any) -> Any:
    """All that its later draws depend on."""
    is_legacy = isinstance(generator, np.random.RandomState)
    return generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state


def restore_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def throwaway(owner: Owner) -> Any:
    """A generator that is nobody's, always in the same state."""
    return getattr(np.random, owner)(np.random.SFC64(0))
