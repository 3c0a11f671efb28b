"""A plan as text, for people."""

from __future__ import annotations

from collections.abc import Iterable

from tensorbackend.compiler.places import Buffer
from tensorbackend.compiler.plan import KernelStep, LibraryStep, Plan, ProductStep
from tensorbackend.compiler.routines.plan import RoutinePlan
from tensorbackend.kernels.form import Loop, Store, walk
from tensorbackend.program.op import name_of
from tensorbackend.program.spec import Spec


def describe(plan: Plan | RoutinePlan, backend_name: str) -> str:
    """One line for each step. Slots are written `$0`, `$1` and so on, the inputs first."""
    if isinstance(plan, RoutinePlan):
        return "\n".join([f"routine for {backend_name}:", *plan.lines])
    kernels = {kernel: number for number, kernel in enumerate(plan.kernels())}

    def names(buffers: Iterable[Buffer]) -> str:
        return ", ".join(f"${plan.slots[buffer]}" for buffer in dict.fromkeys(buffers))

    def typed(buffers: Iterable[Buffer]) -> str:
        return ", ".join(f"${plan.slots[buffer]}: {Spec(buffer.dtype, buffer.shape)}" for buffer in buffers)

    def launch(step: KernelStep) -> str:
        statements = list(walk(step.kernel.body))
        stores = {statement.access for statement in statements if isinstance(statement, Store)}
        reads = [operand.buffer for access, operand in enumerate(step.operands) if access not in stores]
        domains = [step.kernel.rows] + [statement.axes for statement in statements if isinstance(statement, Loop)]
        rows, *loops = [str([step.extents[axis] for axis in axes]) for axes in domains]
        text = f"{names(step.operands[a].buffer for a in sorted(stores))} = kernel {kernels[step.kernel]}"
        return f"{text}({names(reads)}) over {rows}" + (f", loops {' '.join(loops)}" if loops else "")

    def multiply(step: ProductStep) -> str:
        left, right, out = (names([operand.buffer]) for operand in step.operands)
        return f"{out} = product({left}, {right}) of {list(step.shape)}"

    lines = [f"plan for {backend_name}({typed(place.buffer for place in plan.inputs)}):"]
    lines += [f"  guard {guard}" for guard in plan.guards]
    for stage, undo in zip(plan.stages, plan.undo, strict=True):
        if isinstance(stage, LibraryStep):
            call = f"library {name_of(stage.node.op)}({names(place.buffer for place in stage.operands)})"
            lines.append(f"  {typed(stage.results)}{' = ' * bool(stage.results)}{call}")
            continue
        lines.append("  run:")
        for label, lives in ("allocate", stage.made), ("scratch", stage.scratch):
            lines += [f"    {label} {typed([b])}{', zeros' * b.starts_zero}" for b, _, _ in lives]
        lines += [f"    {launch(step) if isinstance(step, KernelStep) else multiply(step)}" for step in stage.steps]
        lines += [f"    if a later step fails, restore {names([s.operands[0].buffer for s in undo])}"] * bool(undo)
    return "\n".join([*lines, f"  return {', '.join(names([place.buffer]) for place in plan.outputs)}".rstrip()])
