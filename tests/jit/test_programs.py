"""Ordinary Python gives what it gives undecorated: compiled, replayed, and when it goes on plainly from the middle.

Each program calls `midway()` while it holds what it has made. That does nothing, makes an outside call and then takes
one of two ways, or catches an error from an outside call.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import io
import logging
import sys
import types
import warnings

import numpy as np
import pytest

import tensorbackend as tb
from jit.random_effects import outside


@outside
def check(turn):
    if turn == 2:
        raise KeyError(turn)


def nothing(x, turn):
    pass


def another_way(x, turn):
    check(0)
    if x[0] > 1:
        check(0)


def caught(x, turn):
    with contextlib.suppress(KeyError):
        check(turn)


class Incremented:
    def __get__(self, obj, owner):
        return obj.__dict__["value"]

    def __set__(self, obj, value):
        obj.__dict__["value"] = value + 1


class Thing:
    value = Incremented()
    twice = property(None, lambda self, x: setattr(self, "doubled", 2 * x))

    def __setattr__(self, name, value):
        super().__setattr__(name, value)

    def method(self):
        pass


class Other(Thing):
    def method(self):
        return 1


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: np.ndarray

    def finish(self, midway):
        y = self.x * 2
        midway()
        object.__setattr__(self, "y", y)
        return self


class Lazy:
    @functools.cached_property
    def value(self):
        return MIDWAY.pop()()


LAZY, MIDWAY, TAGGED = Lazy(), [], functools.partial(nothing, 1)
TAGGED.gain = 2.0


class Phase(enum.Enum):
    HOT, COLD = 1, 2


class Diverged(Exception):
    def __init__(self, world, x):
        world.errors += 1
        super().__init__("diverged", x)
        self.gain = world.gain


class Counted(Exception):
    made = 0

    def __init__(self):
        type(self).made += 1


LEVEL, LEVELS = 0, {}


class Worded(Exception):
    def __str__(self):
        return f"at {LEVEL}"


class Tabled(Exception):
    def __str__(self):
        return f"at {LEVELS['now']}"


def scaled(x, gain=1.0, *, shift=0.0):
    return x * gain + shift


def descriptors(x, world, midway):
    thing = Thing()
    thing.value = thing.twice = x
    midway()
    return thing.value, thing.doubled, thing


def held_dicts(x, world, midway):
    thing = Thing()
    old, new = vars(world.thing), vars(thing)
    outside(id)(thing)
    size = len(x)
    midway()
    vars(world)["size"] = size
    old["a"], new["b"], thing.c = x + 1, x + 2, x + 3
    return world.thing.a, thing.b, new["c"], "a" in dir(world.thing)


def views(x, world, midway):
    own, keys = {"y": x * 2}, world.table.keys()
    midway()
    return own.values(), keys, list(reversed(world.table.items())), repr(keys), world.table.fromkeys("ab")


def containers(x, world, midway):
    made = collections.Counter([len(x)]), frozenset([len(x)]), types.SimpleNamespace(y=x * 2)
    items = [x + 1]
    midway()
    world.kept = items.append
    return made, items


def kept_and_then_filled(x, world, midway):
    y = x * 2
    midway()
    world.history.append(row := {})
    row["y"] = y


def records(x, world, midway):
    made = Frozen(x).finish(midway)
    return made, dataclasses.asdict(made), dataclasses.is_dataclass(made)


def patterns(x, world, midway):
    midway()
    match world.queue, world.counts:
        case [first, _], {"a": count}:
            return x * first * count


def identities(x, world, midway):
    function, y = nothing, x * 2
    z = y
    midway()
    y += 1
    thing = world.thing
    return y is z, function is nothing, type(Phase.HOT) is Phase, thing.__class__ is Thing, thing.method == thing.method


def true_strings(x, world, midway):
    name = f"a{len(x)}"
    midway()
    return "a4a4".replace(name, "b"), name in "a4", getattr(world, name, None), dict(**{name: 1})


def own_error(x, world, midway):
    midway()
    try:
        raise Diverged(world, x)
    except Diverged as error:
        return x * error.gain


def worded_error(x, world, midway, kind=Worded):
    midway()
    try:
        raise kind
    except kind as error:
        return str(error)


def tabled_error(x, world, midway):
    return worded_error(x, world, midway, Tabled)


def changed_function(x, world, midway):
    before = scaled(x)
    scaled.__defaults__, scaled.__doc__ = (world.gain,), "Changed."
    midway()
    scaled.__kwdefaults__["shift"] = 2 * world.gain
    return before, scaled(x), outside(lambda: scaled.__doc__)()


def attributes_of_constants(x, world, midway):
    Counted.made = 0
    midway()
    try:
        raise Counted
    except Counted:
        return x * Counted.made * Phase.COLD.gain


def raised(x, world, midway):
    y, text = x * 2, f"at {x[0]}"
    midway()
    raise Diverged(world, y) from ValueError(text)


def changed_while_iterated(x, world, midway):
    midway()
    for key in world.table:
        world.table[key + "b"] = 1


def iterators(x, world, midway):
    def product(y):
        yield y * (yield y)

    started, pairs = product(x * 2), enumerate([x + 1])
    next(started)
    midway()
    return outside(lambda: (started.send(3), list(pairs)))()


def array_of_objects(x, world, midway):
    y = x * 2
    midway()
    objects = np.empty(1, object)
    objects[0] = y
    return objects


def unbound_methods(x, world, midway):
    midway()
    list.append(world.history, dict.get(world.table, "a"))


def changed_class(x, world, midway):
    midway()
    world.thing.__class__ = Other
    return world.thing.method()


def undone_change(x, world, midway):
    first, second = world.lists
    first.append(1)
    length = len(second)
    first.pop()
    midway()
    return length


def tagged_partial(x, world, midway):
    tagged = TAGGED
    midway()
    return x * tagged.gain, outside(lambda f: f is TAGGED)(tagged)


def cached(x, world, midway):
    LAZY.__dict__.pop("value", None)
    MIDWAY[:] = [midway]
    return LAZY.value, "value" in vars(LAZY)


def swapped_stream(x, world, midway):
    stream, before = io.StringIO(), sys.stdout
    midway()
    print("before")
    sys.stdout = stream
    print("during")
    sys.stdout = before
    return stream.getvalue()


def who_speaks(x, world, midway):
    midway()
    warnings.warn("careful", UserWarning, stacklevel=1)
    logging.getLogger("programs").warning("careful")


COMPILED = [descriptors, held_dicts, views, containers, kept_and_then_filled, records, patterns, identities]
COMPILED += [
    attributes_of_constants,
    true_strings,
    own_error,
    changed_function,
    undone_change,
    tagged_partial,
    cached,
    swapped_stream,
    who_speaks,
]
OTHERS = [worded_error, tabled_error]
OTHERS += [raised, changed_while_iterated, iterators, array_of_objects, unbound_methods, changed_class]


def spelled(obj):
    """With every type in it. A shadow passes for its object in all but that."""
    kind = type(obj)
    if isinstance(obj, BaseException):
        parts = [obj.args, vars(obj), obj.__cause__]
    elif isinstance(obj, np.ndarray):
        parts = obj.tolist()
    elif isinstance(obj, dict):
        parts = obj.items()
    elif isinstance(obj, collections.abc.Collection) and not isinstance(obj, str):
        parts = obj
    elif isinstance(obj, types.BuiltinMethodType):
        parts = [obj.__self__]
    else:
        return kind.__module__, kind.__name__, spelled(vars(obj)) if hasattr(obj, "__dict__") else obj
    return kind.__module__, kind.__name__, list(map(spelled, parts))


@pytest.mark.parametrize("way", [nothing, another_way, caught])
@pytest.mark.parametrize("program", COMPILED + OTHERS)
def test_a_program_does_what_it_does_undecorated(program, way, caplog):
    def step(x, world, turn):
        return program(x, world, lambda: way(x, turn))

    def story(step):
        world, seen = types.SimpleNamespace(thing=Thing(), errors=0, history=[]), []
        world.queue, world.counts = collections.deque([2, 3]), collections.Counter("aa")
        scaled.__defaults__, scaled.__kwdefaults__, scaled.__doc__ = (1.0,), {"shift": 0.0}, None
        caplog.clear()
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", tb.FallbackWarning)
            for turn in range(4):
                world.gain, world.table = turn / 2, {"a": 1}
                Phase.COLD.gain = globals()["LEVEL"] = LEVELS["now"] = turn
                world.lists = [[], []] if turn < 3 else [[]] * 2
                try:
                    result = step(np.arange(4.0) + turn, world, turn)
                except (Diverged, RuntimeError) as error:
                    result = error
                seen.append(spelled((result, world)))
        return seen, [(w.filename, w.lineno) for w in said], [(r.funcName, r.lineno) for r in caplog.records]

    compiled = tb.jit(step, backend="numpy")
    assert story(compiled) == story(step)
    if program in COMPILED and way is not caught:
        assert compiled.stats().fallbacks == 0, compiled.explain()
