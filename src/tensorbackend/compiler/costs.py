"""Weighs computing a value again against storing it. Costs are for one element, counted in additions."""

from __future__ import annotations

import math

from tensorbackend.compiler.facts import Cone
from tensorbackend.compiler.groups import Term
from tensorbackend.compiler.indices import axes_of

_MEMORY = 10
"""A read or a write of an array that is not in the cache."""
_LAUNCH = 10
_LONG = 12
"""What an axis of unknown length counts for. It is modest because a repeated load comes from the cache."""
_MOST_SCALAR_NODES = 16
_MOST_PAIR_PASSES = 4


def times_computed(terms: list[Term]) -> float:
    """How often an element would be computed, if each term were computed where it is used."""
    if len(terms) == 1:
        return _repeats(terms[0])
    # Terms at different constant positions are different elements.
    parts = {tuple([None if p.terms else p.constant for p in term.index]) for term in terms}
    return sum(map(_repeats, terms)) / len(parts)


def recomputing_pays(terms: list[Term], cone: Cone, outgrows: bool) -> bool:
    if not any(axes_of(term.index) for term in terms):
        return cone.nodes <= _MOST_SCALAR_NODES and not cone.reductions
    times, kernels = times_computed(terms), len({term.group for term in terms})
    if outgrows and not cone.reductions and times <= _MOST_PAIR_PASSES:
        return True
    loads = cone.loads + cone.cached_loads
    if loads < 2:
        # Storing would spare no load, and a few additions hide behind one however often they are repeated.
        times = min(times, _LONG)
    once = cone.work + loads
    recomputing = times * once + kernels * cone.loads * _MEMORY
    storing = once + times + (cone.loads + 1 + kernels) * _MEMORY + _LAUNCH
    # One of several kernels can often store the value in passing.
    return recomputing <= storing - (_MEMORY + _LAUNCH) * (kernels > 1)


def _repeats(term: Term) -> float:
    axes = axes_of(term.index)
    if not axes:
        return 1  # Backends compute it outside their loops.
    idle = [axis.extent for axis in term.scope.bound_axes() if axis not in axes]
    count = math.prod(max(extent, 1) if isinstance(extent, int) else _LONG for extent in idle)
    return count * (1.5 if term.may_stray else 1)
