"""Type checkers see a function's signature through `jit` and the transformations."""

import subprocess
import sys
from pathlib import Path

import tensorbackend as tb

# Each `type: ignore` must be needed, so those lines are errors.
USER = """
from typing import Any, TypeVar, assert_type

import tensorbackend as tb

T = TypeVar("T")


def energy(x: list[float], *, scale: float = 1.0) -> float: ...
def same(x: T) -> T: ...


class Model:
    @tb.jit
    def step(self, x: float) -> str: ...
    @tb.jit(strict=True)
    def strict(self, x: float) -> str: ...
    @staticmethod
    @tb.jit
    def static(x: float) -> str: ...
    @classmethod
    @tb.jit
    def make(cls, x: float) -> str: ...


assert_type(tb.jit(energy)([1.0], scale=2), float)
assert_type(tb.jit(energy, strict=True)([1.0]), float)
assert_type(tb.jit(backend="numpy")(energy)([1.0]), float)
assert_type((tb.jit(energy).explain(), tb.jit(energy).__name__), tuple[str, str])
tb.jit(energy)("text")  # type: ignore[arg-type]
tb.jit(strict=True)(energy)([1.0], size=2)  # type: ignore[call-arg]
assert_type(tb.jit(same)(1), int)

assert_type(Model().step(1.0), str)
assert_type(Model().strict(x=1.0), str)
assert_type(Model.step(Model(), 1.0), str)
assert_type(Model().step.explain(), str)
assert_type((Model.static(1.0), Model().static(1.0)), tuple[str, str])
assert_type((Model.make(1.0), Model().make(1.0)), tuple[str, str])
Model().step()  # type: ignore[call-arg]

assert_type(tb.jit(tb.value_and_grad(energy))([1.0]), tuple[float, Any])
assert_type(tb.checkpoint(energy)([1.0]), float)
assert_type(tb.custom_vjp(energy)([1.0]), float)
assert_type(tb.stop_gradient([1.0]), list[float])
tb.jit(tb.grad(energy))([1.0], size=2)  # type: ignore[call-arg]
tb.jacobian(energy)("text")  # type: ignore[arg-type]
tb.hessian(energy)()  # type: ignore[call-arg]
tb.vmap(energy)([[1.0]])  # A batch has another type than its rows.
"""
MODULES = (
    "__init__",
    "jit/function",
    "frontend/wrappers",
    *(f"transforms/{name}" for name in ("__init__", "checkpoints", "custom", "derivatives", "jacobians", "mapping")),
)


def test_mypy_sees_the_signature(tmp_path):
    # The other modules are left out, and so are Any: reading them all, and NumPy's, would take most of a minute.
    for module in MODULES:
        (copy := tmp_path / "tensorbackend" / f"{module}.py").parent.mkdir(parents=True, exist_ok=True)
        copy.write_text((Path(tb.__file__).parent / f"{module}.py").read_text())
    (tmp_path / "user.py").write_text(USER)
    options = ["--no-site-packages", "--follow-imports=silent", "--warn-unused-ignores", "--allow-empty-bodies"]
    command = [sys.executable, "-m", "mypy", *options, "user.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env={})
    assert done.returncode == 0, done.stdout + done.stderr
