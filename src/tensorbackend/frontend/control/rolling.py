"""Decides whether a loop or a branch becomes a region, and what happens if it cannot."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from types import CellType, FrameType
from typing import TYPE_CHECKING, Any
from weakref import ref

from tensorbackend.frontend import undoing
from tensorbackend.frontend.control import conditions
from tensorbackend.frontend.control.bodies import Body, WentOn
from tensorbackend.frontend.control.branches import ArmFails, Arms, record_branch
from tensorbackend.frontend.control.cases import contents_of
from tensorbackend.frontend.control.either import either
from tensorbackend.frontend.control.growing import Growing
from tensorbackend.frontend.control.loops import Hints
from tensorbackend.frontend.control.patterns import Alternatives, Scope
from tensorbackend.frontend.control.slots import Grows, Snapshot
from tensorbackend.frontend.rewriter import Jump
from tensorbackend.frontend.shadows import new_shadow
from tensorbackend.ops.checks import Holds, Require
from tensorbackend.ops.control import Callback
from tensorbackend.tracing.apply import apply
from tensorbackend.tracing.array import Array
from tensorbackend.tracing.nested import Undecided, state_of
from tensorbackend.tracing.storage import Storage
from tensorbackend.tracing.trace import CURRENT, current, refuse, withdraw

if TYPE_CHECKING:
    from tensorbackend.frontend.capture import Capture

_MOST_RETRIES = 32
_DEEPEST_RECURSION = 4
FEW_MEETINGS = 8
"""One site may be traced so often for the sake of the regions around it."""


class _NeedsSavepoints(BaseException):
    """The outermost region does something that could not be done again, so a failure must be resumed from inside."""


class Refused(Exception):
    """A region could not be traced. All that the attempt did has been taken back."""


class Rolling:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.bodies: list[Body] = []
        """Those that are being traced, the outermost first."""
        self.unclosed: list[Body] = []
        """Those, and the ones whose results are being merged."""
        self.unrolling: list[Any] = []
        """The loops that are being unrolled and could be stepped instead, the outermost first."""
        self.hints: dict[Hashable, Hints] = {}
        self.sites: dict[Hashable, None] = {}
        """Of the regions in this segment."""
        self.exits: list[str] = []
        """Why branches in this segment could not be traced. The program leaves to Python if one is taken."""
        self.is_long = False
        """The outermost loop has too many turns to unroll."""
        self.failed: dict[Hashable, str] = {}
        """Sites at which an attempt has failed, each with the reason."""
        self._met: Counter[Hashable] = Counter()
        self._active: list[Hashable] = []
        self._frozen: list[Storage] = []
        self._can_resume = self._is_resumable = self._has_loop = False
        self._is_taped = False
        """The outermost region is under a derivative. It has no savepoints, but its effects can be undone."""
        self._remembers = False
        """It has a derivative inside that draws, so at each savepoint it notes the states of its generators."""
        self.needs_undoing = False
        """This segment has such effects."""
        self._has_optional = self._tests_none = False
        self._saves = 0
        self._made: list[ref[Any]] = []

    @property
    def is_on(self) -> bool:
        trace = CURRENT.get()
        return self.capture.plain is None and trace is not None and trace.rolls and trace.refusal is None

    @property
    def may_have_effects(self) -> bool:
        return self.capture.repeats or self._is_taped

    def may_try(self, key: Hashable) -> bool:
        return self.is_on and key not in self.failed and not self.capture.is_left_outside(key)

    def either(self, alternatives: Alternatives) -> Any:
        kinds = {type(obj) for condition, obj in alternatives if condition is not False}
        self._has_optional |= type(None) in kinds and len(kinds) > 1 and Jump not in kinds
        self.note_unseen_tests(frozenset())
        return either(self.capture, alternatives)

    def note_unseen_tests(self, kinds: frozenset[type]) -> None:
        """Code that could not be rewritten asks `is None` or `is True`, to which a stand-in gives the wrong answer."""
        self._tests_none |= type(None) in kinds
        if bool in kinds and not self.bodies:
            self.capture.trace.may_roll = False
        elif bool in kinds or (self._tests_none and self._has_optional):
            raise refuse("a function whose source was not found tests with `is` what may depend on data")

    def note_made(self, shadow: Any) -> Any:
        self._made.append(ref(shadow))
        return shadow

    def made(self) -> list[Any]:
        """The shadows that stand for no real object yet, and hold traced values."""
        return [*[shadow for link in self._made if (shadow := link()) is not None], *self.capture.texts]

    def fork(
        self,
        condition: Any,
        arms: Arms,
        roots: Iterable[Any],
        key: Hashable = None,
        dead: Sequence[CellType] = (),
        raising: int | None = None,
    ) -> Any:
        """What the first arm gives if `condition` holds, and else the second. `raising` is one that always raises.

        `roots` lead to all that they can change, and `key` names a site of the user's.
        """
        if type(condition) is not Array or not condition._value.varies:
            return arms[not condition]()
        # A trace for one call gains nothing from the arm that is not taken.
        may_roll = self.is_on if key is None or self.bodies else self.may_try(key) and not current().is_single_use
        if raising is None and may_roll:
            try:
                return self.region(lambda scope: record_branch(self, scope, condition, arms, list(dead)), roots, key)
            except WentOn as went_on:
                return went_on.answer
            except ArmFails as failure:
                raising, refusal = failure.arm, failure.refusal
            except Refused as error:
                refusal = str(error)
            if self.capture.plain is not None:
                return arms[not condition]()
            if not self.bodies:
                self.failed[key] = refusal or "one arm raises"
            elif refusal is not None:
                # An arm that depends on the counter is sure to be taken. One that depends on data may never be.
                if raising is None or not (self.is_long and self._can_resume) or _is_on_sizes(condition):
                    raise refuse(refusal)
                self.exits.append(refusal)
        trace = current()
        if raising is None or (trace.parent is None and trace.context is not None):
            return arms[not self.decide(condition)]()
        if key is not None:
            self.note_effect(is_needed=False)
        self.suppose(condition if raising else conditions.negated(condition))
        return arms[not raising]()

    def decide(self, condition: Any) -> bool:
        if self.bodies and type(condition) is Array and condition._value.varies:
            raise refuse("a loop or a branch inside a loop cannot be compiled, and goes by data")
        return bool(condition)

    def suppose(self, condition: Any) -> bool:
        """What it is for the examples. Where there are none it is taken to hold, and checked."""
        if type(condition) is not Array or not condition._value.varies:
            return bool(condition)
        trace, value = current(), condition._value
        if trace.parent is None and trace.context is not None:
            return bool(condition)
        if value.source is not None and type(op := value.source.node.op) is Holds:
            if trace.guards._prove(op.relation) is False:
                return False
            trace.guards.require(op.relation, "a loop or a branch")
        else:
            apply(Require("body", "a loop or a branch has taken a way that was not compiled"), value)
        return True

    def region(
        self, record: Callable[[Scope], Any], roots: Iterable[Any], key: Hashable, *, is_loop: bool = False
    ) -> Any:
        """What `record` gives, once the lists that it grows and the savepoints that it needs are in place."""
        trace, saves = current(), self._saves
        is_outermost = not self.bodies
        if key is not None and self._active.count(key) >= _DEEPEST_RECURSION:
            raise Refused("a function calls itself to a depth that depends on data")
        if is_outermost:
            self._can_resume = trace.parent is None and self.capture.can_resume(sys._getframe())
            self._remembers = False
            self._is_taped = trace.parent is None and trace.tape is not None and not self.capture.is_pure
            self._is_resumable, self._has_loop, self._frozen = False, False, []
        self._has_loop |= is_loop
        if not any(body.scope.is_loop for body in self.bodies):
            self._met[key] += 1
            if key is not None and self._met[key] > FEW_MEETINGS:
                self.capture.note_repeat("loop" if is_loop else "branch")
        self._active.append(key)
        try:
            answer = self._attempts(record, list(roots), is_outermost)
        except BaseException:
            for storage in self._frozen if is_outermost else ():
                storage.unwritable = None
            raise
        finally:
            self._active.pop()
        self.sites[key] = None
        if is_loop and is_outermost:
            self.capture.note_loop("compiled loop")
        trace.root.has_looped |= is_loop
        if not is_outermost and (trace.is_dirty or self._saves != saves):
            self.save()
        elif is_outermost and trace.parent is None and (self._is_resumable or (self._has_loop and not trace.tape)):
            self._frozen, self.needs_undoing = [], self._is_taped or self._remembers
            self.capture.end_loop()
        return self.plainly(answer)

    def _attempts(self, record: Callable[[Scope], Any], roots: list[Any], is_outermost: bool) -> Any:
        trace, capture = current(), self.capture
        for _ in range(_MOST_RETRIES):
            first = len(trace.recorder.nodes)
            try:
                scope = Scope(capture, trace, Snapshot(capture, roots))
                try:
                    with capture.hosting() if is_outermost and self._is_taped else nullcontext():
                        return record(scope)
                except Grows as grows:
                    if self.bodies and self.bodies[-1].snapshot.has(grows.items):
                        raise
                    box, added, is_stored = [grows.items], grows.added, grows.is_stored
                self._make_room(scope, box, added, is_stored)
                del box, added
            except _NeedsSavepoints:
                if not is_outermost:
                    raise
                self._is_resumable = True
            except Exception as error:
                if capture.plain is not None or capture.is_abandoned:
                    raise
                # If its op has been recorded, the effects of that must not add to those of the next attempt.
                trace.recorder.optional.update(range(first, len(trace.recorder.nodes)))
                reason = str(trace.refusal or f"{type(error).__name__}: {error}")
                withdraw(None)
                raise Refused(reason) from None
            except ArmFails:
                withdraw(None)
                raise
            scope = None  # type: ignore[assignment]
            withdraw(None)
            if is_outermost and self._is_resumable and capture.has_pending():
                capture.end_loop()
                self._require_tracing()
        raise Refused("too many lists grow in it")

    def _require_tracing(self) -> None:
        if self.capture.plain is not None:
            raise Refused("Python has taken over")

    def _make_room(self, scope: Scope, box: list[Any], added: list[Any], is_stored: bool) -> None:
        assert scope.snapshot is not None
        if (state := state_of(box[0]) or self.shadow_list(scope.snapshot, box)) is None:
            raise refuse("a list grows in a loop or a branch, and is held where that cannot be followed")
        state.make_room(scope, added, is_stored=is_stored)

    def shadow_list(self, snapshot: Snapshot, box: list[Any]) -> Growing | None:
        """Put a shadow wherever the list in `box` is held, unless that is not known."""
        if (slots := snapshot.slots_of(box)) is None:
            return None
        shadow = self.note_made(new_shadow(state := Growing(self.capture, list(box[0]))))
        state.listing.serve(shadow)
        for slot in slots:
            slot.set(shadow)
        return state

    def note_effect(self, *, is_needed: bool = True) -> None:
        """The body does something that outlives the call, so that it should not, or must not, be run again."""
        if (self._can_resume or (is_needed and self._is_taped)) and not self._is_resumable:
            raise _NeedsSavepoints
        if is_needed and not self._is_resumable and self.capture.repeats:
            raise refuse("a loop or a branch has effects, and is called from code that Python could not go on in")

    def note_write(self) -> None:
        """To the caller's memory. Without savepoints, a run that fails has written nothing."""
        self.note_effect(is_needed=False)

    def save(self, frame: FrameType | None = None) -> bool:
        """Let Python take over from here if what follows fails. Gives whether it can."""
        trace = CURRENT.get()
        if trace is None or not self.bodies or trace is not self.bodies[-1].region:
            return False
        if self._is_taped:
            return self._is_resumable
        if self._is_resumable and not self.capture.can_resume(frame or sys._getframe()):
            return False
        trace.is_dirty = False
        if self._is_resumable:
            self._saves += 1
            self.capture.savepoint(self._saves, self.bodies)
        if self._remembers and self.capture.plain is None:
            hosted, remember = self.capture.hosted, self.capture.watch.constant(undoing.remember)
            hosted += [remember] * (remember not in hosted)
            trace.record(Callback(hosted.index(remember), ()), ())
        return self._is_resumable

    def note_unsaved_draw(self) -> bool:
        """Whether a draw that no savepoint can follow is in a derivative, and will be undone if Python takes over."""
        if not (self.capture.is_differentiating and current() is self.bodies[-1].region):
            return False
        if not self._remembers:
            self._remembers = True
            raise _NeedsSavepoints
        return True

    def note_listed(self, container: Any) -> None:
        """A growing list has got a copy of it. So it must be new, and nothing may change it or use it later."""
        for body in reversed(self.bodies):
            if not body.snapshot.has(container) and not self.is_listed(container):
                body.listed[id(container)] = container, contents_of(container)
                return
            if body.scope.is_loop:
                break
        raise refuse(f"a list grows in a loop or a branch by a {container.__class__.__name__} that is not new")

    def is_listed(self, container: Any) -> bool:
        return any(id(container) in body.listed for body in self.unclosed)

    def freeze(self, storage: Storage, reason: str) -> None:
        """Nothing may write to it, or to any that it may be."""
        ends = [end() for link in storage.links(current()) for end in (link.storage, link.other)]
        for each in [storage, *ends]:
            if each is not None and not each.unwritable:
                each.unwritable = reason
                self._frozen.append(each)

    def plainly(self, answer: Any) -> Any:
        """If Python has taken over meanwhile, it is known which of several things `answer` is."""
        plain = self.capture.plain
        return (
            plain.wrapped(plain.real(answer)) if plain is not None and issubclass(type(answer), Undecided) else answer
        )

    def next_segment(self) -> None:
        self.sites, self.exits, self.is_long, self.needs_undoing = {}, [], False, False


def _is_on_sizes(condition: Array) -> bool:
    return any(next(conditions.facts_of(condition._value, truth), None) is not None for truth in (True, False))
