"""Parameters that are dataclasses."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorbackend as tb

X = np.array([0.5, -1.0])
SCALE = 1.0


@dataclass(frozen=True, slots=True)
class Layer:
    w: np.ndarray
    b: float = 0.25
    name: str = "layer"

    def __call__(self, x):
        return SCALE * (self.w * x + self.b)


@dataclass
class Model:
    layers: list
    order: np.ndarray
    activation: object = np.sin
    repeats: int = 2
    extra: None = None

    def __post_init__(self):
        assert self.repeats > 0 and len(self.layers) == 2


def model():
    return Model([Layer(np.array([1.0, 2.0])), Layer(np.array([3.0, -1.0]), 0.5, "last")], np.array([1, 0]))


def loss(m, x):
    for layer in m.layers:
        x = m.activation(layer(x))[m.order]
    return m.repeats * np.sum(x)


def floats(m):
    return [x for layer in m.layers for x in (layer.w, layer.b)]


def loss_of_floats(parts):
    return loss(replace(model(), layers=[Layer(*parts[:2]), Layer(*parts[2:])]), X)


GRADIENTS = {
    "grad": lambda m: tb.grad(loss)(m, X),
    "value_and_grad": lambda m: tb.value_and_grad(loss)(m, X)[1],
    "vjp": lambda m: tb.vjp(lambda m: loss(m, X), m)[1](1.0)[0],
    "checkpoint": lambda m: tb.grad(tb.checkpoint(loss))(m, X),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_is_of_the_same_class(wrap, name):
    found = wrap(GRADIENTS[name])(model())
    assert type(found) is Model and [type(layer) for layer in found.layers] == [Layer, Layer]
    assert (found.activation, found.repeats, found.extra, found.layers[1].name) == (np.sin, 2, None, "last")
    assert type(found.order) is np.ndarray and list(found.order) == [1, 0]
    for got, wanted in zip(floats(found), tb.grad(loss_of_floats)(floats(model())), strict=True):
        assert type(got) is type(wanted)
        assert_allclose(got, wanted)


def test_tangents_are_of_the_same_class(wrap):
    m = model()
    assert_allclose(
        wrap(lambda m: tb.jvp(lambda m: loss(m, X), (m,), (m,))[1])(m),
        tb.jvp(loss_of_floats, (floats(m),), (floats(m),))[1],
    )
    found = wrap(lambda m: tb.hvp(lambda m: loss(m, X), m, m))(m)
    for got, wanted in zip(floats(found), tb.hvp(loss_of_floats, floats(m), floats(m)), strict=True):
        assert_allclose(got, wanted)


def test_methods_are_followed_and_one_trace_serves_other_instances(monkeypatch):
    slope = tb.jit(tb.grad(lambda layer: np.sum(layer(1.0) ** 2)), strict=True)
    assert slope(Layer(X, 0.0)).b == -1
    assert slope(Layer(np.ones(3), 1.0)).b == 12
    assert slope.stats().traces == 1
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert slope(Layer(np.ones(3), 1.0)).b == 48


def test_stop_gradient_and_custom_rules_see_inside(wrap):
    @tb.custom_vjp
    def total(layer):
        return np.sum(layer.w) + layer.b

    total.defvjp(lambda layer: (total(layer), layer), lambda layer, g: (Layer(g * layer.w, 7 * g),))
    found = wrap(tb.grad(lambda layer: total(layer) + tb.stop_gradient(layer).b))(Layer(X))
    assert (list(found.w), found.b) == (list(X), 7)


def test_loops_carry_them(wrap):
    @dataclass
    class State:
        q: float
        p: float

    def energy(state):
        last = tb.scan(lambda s, _: (State(s.q + s.p, s.p), None), state, length=3)[0]
        return tb.cond(last.q > 0, lambda s: s.q * s.p, lambda s: s.q, last)

    assert wrap(tb.grad(energy))(State(1.0, 2.0)) == State(2.0, 13.0)


def test_a_program_takes_and_gives_them():
    @dataclass
    class Pair:
        second: np.ndarray
        first: np.ndarray

    graph = tb.compile(tb.trace(tb.grad(lambda p: p.first @ p.second**2), Pair(X, X)))
    found = graph(Pair(X, np.ones(2)))
    assert (list(found.second), list(found.first)) == (list(2 * X), list(X**2))


@dataclass
class Plate:
    side: float
    calls: int = 0
    notes: list = field(default_factory=list)

    def __post_init__(self):
        self.depth = 3.0

    @cached_property
    def area(self):
        return self.side**2


def test_other_attributes_count_and_cached_ones_are_computed_again(wrap):
    plate = Plate(2.0)
    assert plate.area == 4
    found = wrap(tb.grad(lambda p: p.area * p.depth))(plate)
    assert (found.side, found.depth) == (12, 4)


def test_assignments_reach_the_callers_instance(wrap):
    def counted(p):
        p.calls += 1
        p.notes.append("seen")
        return p.side

    plate = Plate(2.0)
    wrap(tb.grad(counted))(plate)
    assert (plate.calls, plate.notes, plate.side) == (1, ["seen"], 2)


def test_a_tangent_of_another_class_is_named():
    with pytest.raises(TypeError, match=r"nested as \(Layer\(w=\*, b=\*, name=\*\),\), not as \(\[\*, \*\],\)"):
        tb.jvp(lambda layer: layer.b, (Layer(X),), ([X, 1.0],))


@dataclass
class Tally:
    calls: int = 0


@dataclass
class Logged:
    w: np.ndarray
    log: list
    tally: Tally


def logging(x):
    x.log.append("called")
    x.tally.calls += 1
    return x.w.sum() * x.tally.calls


WAYS = pytest.mark.parametrize("way", [lambda f: f, tb.jit], ids=["plain", "jit"])


@WAYS
def test_the_examples_share_the_containers_that_hold_no_mapped_array(way):
    x = Logged(np.ones((3, 1)), [], Tally())
    assert list(way(tb.vmap(logging))(x)) == [1, 2, 3]
    assert (x.log, x.tally.calls) == (["called"] * 3, 3)


@WAYS
def test_parameters_may_share_the_containers_that_hold_no_floats(way):
    log, tally = [], Tally()
    found = way(tb.grad(lambda xs: sum(map(logging, xs))))([Logged(X.copy(), log, tally) for _ in range(2)])
    assert [x.w[0] for x in found] == [1, 2]
    assert (log, tally.calls) == (["called"] * 2, 2)


def test_a_deleted_attribute_is_gone_for_the_caller():
    def f(x):
        del x.log
        return x.w.sum()

    tb.grad(f)(x := Logged(X, [], Tally()))
    assert not hasattr(x, "log")


def test_a_change_to_a_list_that_is_passed_twice_is_refused():
    def f(ours, theirs):
        ours[0] = 2 * ours[0]
        return theirs[0]

    with pytest.raises(tb.UnsupportedError, match="passed more than once"):
        tb.grad(f)(*[[1.0]] * 2)


@WAYS
def test_results_that_cannot_be_stacked_must_not_differ(way):
    with pytest.raises(TypeError, match=r"the result\.name differs"):
        way(tb.vmap(lambda x: Layer(x, name="up" if x > 0 else "down")))(X)
    with pytest.raises(tb.ShapeError, match="differs along the batch"):
        way(tb.vmap(lambda x: x, out_axes=None))(np.array([1.0, np.nan]))


def test_a_change_to_a_differentiated_list_through_another_name_is_refused():
    def total(first, second):
        second.append(2 * first[0])
        return sum(first)

    with pytest.raises(tb.UnsupportedError, match="list through another name"):
        tb.grad(total)(both := [1.0], both)
