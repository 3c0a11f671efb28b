"""The rewriter's hooks while a function is traced. On what is known they act as plain Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorbackend.frontend import calls, rewriter, trust
from tensorbackend.frontend.control import conditions, growing, lookups, sources
from tensorbackend.frontend.control.constructs import Construct
from tensorbackend.frontend.control.either import Unbound, merged, unbound
from tensorbackend.frontend.control.listing import is_partial, listing_of
from tensorbackend.frontend.control.looping import Looping
from tensorbackend.frontend.control.patterns import alternatives_of
from tensorbackend.frontend.control.signals import falls_through, jump_of
from tensorbackend.frontend.control.slots import UNBOUND
from tensorbackend.frontend.libraries import StandIn
from tensorbackend.frontend.rewriter import RETURN
from tensorbackend.tracing.array import Array, Kind, wrap
from tensorbackend.tracing.nested import is_undecided, state_of
from tensorbackend.tracing.numbers import is_bool, truth_of
from tensorbackend.tracing.symint import SymInt
from tensorbackend.tracing.trace import CURRENT, refuse

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture


class Flow(Looping, rewriter.Flow):
    def __init__(self, capture: Capture) -> None:
        Looping.__init__(self, capture)
        rewriter.Flow.__init__(self, lambda f: f if capture.plain else capture.for_use(f, True))

    # Expressions.

    def truth(self, value: Any) -> Any:
        kind = type(value)
        if kind is bool or not self.is_on:
            return bool(value)
        if kind is Array and value._storage.value.varies:
            return truth_of(value)
        if kind is SymInt:
            return value != 0
        if is_undecided(value):
            return self._of_each(value, self.truth)
        if getattr(state := state_of(value), "kind", None) is list:
            return state.special(value, "__len__", (), {}) != 0
        return bool(value)

    def not_(self, value: Any) -> Any:
        return conditions.negated(self.truth(value))

    def is_(self, left: Any, right: Any) -> Any:
        if (plain := self.capture.plain) is not None:
            return plain.behind(left) is plain.behind(right)
        for one, other in (left, right), (right, left):
            if is_undecided(one):
                return self._of_each(one, lambda each, other=other: self.is_(each, other))  # type: ignore[misc]
            if type(one) is Array and is_bool(one) and is_bool(other):
                return one == other
        if type(left) is type(right) is Array and left is not right and (trace := CURRENT.get()) is not None:
            ends, found = {left._storage, right._storage}, []
            for link in left._storage.links(trace):
                if {link.storage(), link.other()} == ends:
                    if link.view != () or left._view or right._view:
                        raise refuse("cannot tell whether two views are one, after a loop or a branch has moved them")
                    found.append(link.condition)
            listing = listing_of(left._storage)
            if (
                listing
                and listing is listing_of(right._storage)
                and len(ends) == 2
                and not any(map(is_partial, (left, right)))
            ):
                first, second = (wrap(listing.ticket_of(x._storage), Kind.SCALAR) for x in (left, right))
                found.append(self.truth((first == second) & (first >= 0)))
            return conditions.any_of(found)
        return left is right

    def in_(self, item: Any, container: Any) -> Any:
        return lookups.contains(self, item, container) if self.is_on else item in container

    def known(self, subject: Any) -> Any:
        if self.capture.plain is not None:
            return self.capture.plain.wrapped(self.capture.plain.behind(subject))
        subject = state_of(subject).decided() if is_undecided(subject) else subject
        return bool(subject) if is_bool(subject) else subject

    def _of_each(self, undecided: Any, test: Callable[[Any], Any]) -> Any:
        if not self.is_on or not self.suppose(state_of(undecided).when(lambda each: each is not UNBOUND)):
            return test(state_of(undecided).decided())
        pairs = [(condition, each) for condition, each in alternatives_of(undecided) if each is not UNBOUND]
        return merged(self.capture, [(condition, test(each)) for condition, each in pairs])

    def choose(self, site: tuple[Any, ...], test: Any, then: Any, orelse: Any) -> Any:
        return self._fork(self.truth(test), site, then, orelse)

    def and_(self, site: tuple[Any, ...], left: Any, right: Any) -> Any:
        return self._fork(self.truth(left), site, right, None, (right, lambda: left), left)

    def or_(self, site: tuple[Any, ...], left: Any, right: Any) -> Any:
        return self._fork(self.truth(left), site, right, None, (lambda: left, right), left)

    def item(self, obj: Any, key: Any) -> Any:
        return lookups.item(self, obj, key) if self.bodies and self.is_on else obj[key]

    def target(self, obj: Any) -> Any:
        return lookups.Target(self, obj) if type(obj) is list and self.bodies and self.is_on else obj

    def repeated(self, items: Any, length: SymInt) -> Any:
        """What `items * length` gives, unless that is left to Python."""
        is_table = type(items) is list and len(items) == 1 and growing.is_flat(items[0]) and self.is_on
        return growing.repeated(self.capture, items[0], length) if is_table else NotImplemented

    def local(self, name: str, read: Callable[[], Any]) -> Any:
        value = super().local(name, read)
        if is_undecided(value) and any(each is UNBOUND for _, each in alternatives_of(value)):
            if self.suppose(state_of(value).when(lambda each: each is not UNBOUND)):
                *others, (_, last) = [pair for pair in alternatives_of(value) if pair[1] is not UNBOUND]
                return self.either([*others, (conditions.negated(conditions.any_of(c for c, _ in others)), last)])
        elif not isinstance(getattr(state_of(value), "real", None), Unbound):
            return value
        raise unbound(name)

    def total(self, start: Any) -> Any:
        return super().total(start) if self.capture.plain is not None else sum((), start)

    def source(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        real = function.real if type(function) is StandIn else function
        if not self.is_on:
            return self.callee(function)(*map(sources.real, args), **kwargs)
        place = getattr(state_of(function), "place", None)
        if place is not None and not self.bodies and self.capture.watch.look(place, trust.package_of) == "tqdm":
            # A range that is made while tracing has one length for all calls.
            recipe = sources.Recipe(function, tuple(map(sources.recipe_of, args)), kwargs)
            return calls.outside(self.capture, calls.Call(sources.real, (recipe,), {}, "tqdm.tqdm"))
        return sources.made_by(real, self.callee(function), args, kwargs)

    # Statements.

    def branch(self, site: tuple[Any, ...], test: Any, then: Any, orelse: Any) -> Any:
        return self._fork(self.truth(test), site, then, orelse)

    def then(self, site: tuple[Any, ...], signal: Any, rest: Any) -> Any:
        if not is_undecided(signal):
            return rest() if signal is None else signal
        return self._fork(falls_through(signal), site, rest, None, (rest, lambda: jump_of(signal)), signal)

    def returned(self, signal: Any) -> Any:
        return next(jump.value for _, jump in alternatives_of(signal) if jump is not None and jump.kind == RETURN)

    def _fork(
        self, condition: Any, site: tuple[Any, ...], first: Any, second: Any, arms: Any = None, held: Any = None
    ) -> Any:
        arms = arms or (first, second or (lambda: None))
        if type(condition) is not Array:
            return arms[not condition]()
        construct = Construct(site, first, second)
        raising = construct.site.raises.index(True) if any(construct.site.raises) else None
        return self.fork(condition, arms, [*construct.blocks, held], construct.key, construct.dead, raising)

    def for_(self, site: tuple[Any, ...], iterable: Any, body: Any, orelse: Any) -> Any:
        if not self.is_on and self.capture.plain is None:
            return super().for_(site, sources.real(iterable), body, orelse)
        if is_undecided(iterable):
            iterable = state_of(iterable).decided()
        loop = Construct(site, body, orelse, None)
        return self.after(loop, self.run_for(loop, iterable, body), orelse)

    def while_(self, site: tuple[Any, ...], test: Any, body: Any, orelse: Any) -> Any:
        if not self.is_on and self.capture.plain is None:
            return super().while_(site, test, body, orelse)
        loop = Construct(site, body, orelse, test)
        return self.after(loop, self.run_while(loop, lambda: self.truth(test()), body), orelse)
