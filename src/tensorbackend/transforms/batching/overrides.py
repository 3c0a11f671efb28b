"""A call of a `custom_vjp` function for a whole batch, on the tape of a derivative around the batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorbackend import array_api as xp
from tensorbackend.program.sizes import Extent, Size
from tensorbackend.program.spec import Spec
from tensorbackend.tracing.array import wrap
from tensorbackend.tracing.regions import Region
from tensorbackend.tracing.trace import Trace, Value
from tensorbackend.transforms.bodies import Function
from tensorbackend.transforms.cotangents import zeros
from tensorbackend.transforms.custom import Custom
from tensorbackend.transforms.indeterminate import pull_masks
from tensorbackend.transforms.linearize import Port
from tensorbackend.transforms.sweeps import Reverse, Values
from tensorbackend.transforms.tape import tape_of

_GROUPS = ("operands", "computed", "saved", "results")


@dataclass(frozen=True, eq=False)
class BatchedCustom(Custom):
    """Its backward rule is that of one example, batched in turn."""

    example: Custom
    mapped: tuple[int, ...]
    """Those of the example's values that have the batch's axis here."""
    size: Extent
    over_batch: Callable[[Trace, Function, Sequence[Value], Extent], list[Value]]

    @classmethod
    def of(cls, example: Custom, mapped: tuple[int, ...], size: Extent, over_batch: Any) -> BatchedCustom:
        """It has the example's numbers until it is recorded `again`."""
        numbers = example.operands, example.computed, example.saved, example.results
        return cls(example.call, *numbers, example, mapped, size, over_batch)

    def again(self, trace: Trace, values: Values) -> None:
        if (tape := tape_of(trace)) is not None:
            adopted = {number: trace.adopt(values[number]) for number in self.reads}
            groups: dict[str, Any] = {name: tuple([adopted[n].number for n in getattr(self, name)]) for name in _GROUPS}
            tape.append(replace(self, **groups), list(adopted.values()))

    def pull(self, sweep: Reverse) -> None:
        example, ours = self.example, dict(zip(self.example.reads, self.reads, strict=True))
        values = {old: sweep.values[new] for old, new in ours.items()}
        mapped = [number for number in dict.fromkeys(example.operands + example.saved) if number in self.mapped]
        active = [number for number in dict.fromkeys(example.operands) if ours[number] in sweep.active]
        arrived, has_zeros = sweep.take(self.results)
        cotangents = [x or zeros(values[number].spec) for x, number in zip(arrived, example.results, strict=True)]

        def pulled(inner: Region, rows: list[Value]) -> list[Value]:
            given = dict(zip(example.results, rows[len(mapped) :], strict=True))
            back = Reverse(inner, values | dict(zip(mapped, rows, strict=False)) | given, set(active))
            for number, cotangent in given.items():
                back.sum_for(number, has_zeros=has_zeros).add(cotangent)
            example.pull(back)
            sweep.survey[self.results[0]].is_elementwise = back.survey[example.results[0]].is_elementwise
            return [back.total(number) for number in active]

        terms = self.over_batch(sweep.trace, pulled, [values[number] for number in mapped] + cotangents, self.size)
        for number, term in zip(active, terms, strict=True):
            term = term if number in self.mapped else xp.sum(wrap(term), axis=0)._value
            sweep.add(ours[number], term, has_zeros=has_zeros)
        pull_masks(sweep, self, arrived)


def resized(entry: Custom, change: Callable[[Extent], Extent]) -> Custom:
    """With other sizes in what it knows of its arguments, results and residuals."""

    def leaf(x: Any) -> Any:
        if type(x) is Port:
            return replace(x, spec=Spec(x.spec.dtype, map(change, x.spec.shape)))
        return change(x) if type(x) is Size else x

    trees = {name: getattr(entry.call, name) for name in ("arguments", "outputs", "residuals")}
    call = entry.call._replace(
        **{name: tree._replace(leaves=list(map(leaf, tree.leaves))) for name, tree in trees.items()}
    )
    if isinstance(entry, BatchedCustom):
        return replace(entry, call=call, example=resized(entry.example, change), size=change(entry.size))
    return replace(entry, call=call)
