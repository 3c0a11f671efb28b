"""What is one object in plain Python is one after a loop, and a write through any name for it is seen through all."""

import copy
import warnings
from functools import partial

import numpy as np
import pytest
import scipy.stats

import tensorbackend as tb
from agreement import assert_same, check, real

CASES = []


def case(*, compiles):
    return lambda function: CASES.append(pytest.param(function, compiles, id=function.__name__)) or function


def sharing(tree):
    """For each pair of the arrays, lists and dicts in it, whether they are one, and whether they share memory."""
    found, waiting = [], [tree]
    while waiting:
        if isinstance(obj := waiting.pop(), list | tuple | dict):
            items = list(obj.values() if isinstance(obj, dict) else obj)
            waiting += items if len(items) < 12 else items[:6] + items[-6:]
        found += [obj] * isinstance(obj, list | dict | np.ndarray)
    return [(a is b, type(a) is type(b) is np.ndarray and np.shares_memory(a, b)) for a in found for b in found]


@case(compiles=False)
def fills_a_table(a):
    table = [[0.0, 0.0] for _ in a]
    for i, row in enumerate(a):
        table[i][0] = row[0]
    return table


@case(compiles=False)
def changes_its_dicts(a):
    particles = [{"x": row[0]} for row in a]
    for particle in particles:
        particle["x"] += 1
    return particles


@case(compiles=True)
def changes_the_last_list(a):
    pairs = [[row[0], 0.0] for row in a]
    pairs[-1][1] = 9.0
    return pairs


@case(compiles=False)
def fills_a_list_after_appending_it(a):
    rows = []
    for row in a:
        rows.append(new := [])
        new.append(row[0])
    return rows


@case(compiles=False)
def appends_one_list_again_and_again(a):
    total, totals = [0.0], []
    for row in a:
        total[0] += row[0]
        totals.append(total)
    return totals


@case(compiles=False)
def keeps_the_dict_that_it_appended(a):
    state, states = {"x": 0.0}, []
    for row in a:
        state = {"x": state["x"] + row[0]}
        states.append(state)
    state["x"] = -1.0
    return states, state


@case(compiles=True)
def appends_new_dicts(a):
    log = []
    for i, row in enumerate(a):
        entry = {"turn": i, "row": row * 2}
        if row[0] > 0:
            log.append(entry)
    return log


@case(compiles=False)
def writes_to_listed_rows(a):
    rows = [row for row in a if row[0] > 0]
    for row in rows:
        row *= 2
    return rows


@case(compiles=True)
def lists_each_state(a):
    u, states = a[0] + 0, []
    for row in a:
        u = u + row
        states.append(u)
    return states, u


@case(compiles=True)
def lists_a_state_that_may_stay(a):
    u, states = a, []
    for row in a:
        states.append((row[0], u))
        if row[0] > 1:
            u = u + row
    return states, u


@case(compiles=False)
def writes_to_the_last_state(a):
    u, states = a[0] + 0, []
    for row in a:
        u = u + row
        states.append(u)
    u *= 0
    return states, u


@case(compiles=False)
def writes_to_a_state_that_it_has_read_back(a):
    states = [a[0] + 0]
    for row in a:
        last = states[-1]
        states.append(last + row)
    last[0] = 7
    return states


@case(compiles=False)
def writes_to_a_state_after_showing_the_list(a):
    u, states = a[0] + 0, []
    for row in a:
        u = u + row
        states.append(u)
    states.reverse()
    u *= 0
    return states, u


@case(compiles=True)
def writes_to_one_of_two_lists(a):
    up, down = [0.0], [0.0]
    for row in a:
        which = up if row[0] > 0 else down
        which[0] += row[1]
    return up, down, which


@case(compiles=True)
def writes_to_a_dict_that_may_be_new(a):
    state = {"x": 0.0}
    for row in a:
        if row[0] > 1:
            state = {"x": state["x"] + row[1]}
        state["x"] += 1
    return state


@case(compiles=True)
def writes_to_a_list_that_may_have_another_name(a):
    now, total = [0.0], 0
    for row in a:
        before = now
        if row[0] > 0:
            now = [row[1]]
        now[0] += 1
        total += before[0]
    return total


@case(compiles=True)
def writes_to_one_of_two_arrays(a):
    up, down, same = np.zeros(2), np.zeros(2), 0
    for row in a:
        which = up if row[0] > 0 else down
        which += row
        same += which is up
    return up, down, which, same


@case(compiles=True)
def narrows_a_view(a):
    w = a[:, 0]
    while len(w) > 1:
        middle = len(w) // 2
        w = w[:middle] if w[middle] > 0 else w[middle:]
    w[0] = 5
    return w


@case(compiles=True)
def drops_rows(a):
    while len(a) > 1 and a[0, 0] < 1.5:
        a = a[1:]
    return a


@case(compiles=True)
def keeps_the_best_row(a):
    best = a[0]
    for row in a:
        if row[0] > best[0]:
            best = row
    best[1] = 0
    return best


@case(compiles=True)
def keeps_a_row_that_there_may_not_be(a):
    last = None
    for row in a[:0] if a[0, 0] > 0 else a:
        last = row
    return last


@case(compiles=True)
def reshapes_an_array_whose_layout_changes(a):
    x = np.zeros((3, 2)).T
    for row in a:
        x.reshape(-1)[1] += 1
        x = np.asfortranarray(x) + 0 if row[0] > 0 else x.copy()
    return x, x.flags.f_contiguous


@case(compiles=True)
def swaps_an_item_with_a_buffer(a):
    state = {"u": a}
    u, spare = state["u"], np.zeros_like(a)
    for _ in a:
        spare[...] = u + 1
        u, spare = spare, u
    u *= 2
    return u, spare, state


@case(compiles=True)
def lists_arrays_in_another_order(a):
    y, states = np.ones((2, 3), order="F"), []
    for row in a:
        y = y * 2 if row[0] > 0 else y
        states.append(y)
    return states


@case(compiles=True)
def hands_a_listed_array_to_a_library(a):
    states = [row * 2 for row in a]
    np.add(states[-1], 1, out=states[-1])
    np.random.default_rng(0).shuffle(states[0])
    return states


@case(compiles=True)
def asks_whether_items_are_one(a):
    y, states, same = a[0] + 0, [a[0] + 0], 0
    for row in a:
        same += states[-1] is y
        y = y + row if row[0] > 0 else y
        states.append(y)
    return same, states[-1] is y, states[1] is states[-1]


@case(compiles=True)
def doubles_a_list_and_finds_the_least_pair(a):
    pairs = [(row[0], i) for i, row in enumerate(a)]
    pairs += pairs
    return len(pairs), min(pairs)


@case(compiles=False)
def repeats_an_item(a):
    zeros, one = [0] * len(a), [0.5]
    other = one
    one *= len(a)
    return tuple(zeros), zeros[1:], zeros.count(0), [*zeros, 1], np.zeros([2] * a.shape[1]), other


@case(compiles=False)
def narrows_listed_ints(a):
    ints = [2**60 + 1 if row[0] > 0 else 0.0 for row in a]
    return np.array(ints, np.int64), list(map(type, ints[:3]))


@case(compiles=True)
def picks_its_buffer_by_the_counter(a):
    buffers = [a, np.zeros_like(a)]
    for i in range(len(a)):
        buffers[(i + 1) % 2][1:] = buffers[i % 2][:-1] * 0.9
    return buffers


@case(compiles=True)
def steps_from_its_last_item(a):
    states = [a[0] + 0]
    for row in a:
        states.append(states[-1] * 0.5 + row)
    return np.array(states), states[-1]


@case(compiles=False)
def moves_a_key_to_the_end(a):
    counts = {"a": 1.0, "b": 2.0}
    for row in a:
        if row[0] > 0:
            counts["a"] = counts.pop("a") + 1
    return counts


@case(compiles=True)
def asks_what_shares_memory_after_a_branch(a):
    total = new = a + 1
    for row in a:
        if row[0] > 100:
            total = total * 2
    chosen = a if a.sum() < 1e6 else a + 2
    return np.shares_memory(total, new), np.may_share_memory(chosen, a)


@case(compiles=False)
def sets_the_shape_of_what_may_be_its_argument(a):
    chosen = a if a.sum() < 1e6 else a + 2
    chosen.shape = (-1,)


@case(compiles=False)
def sets_a_shape_in_an_arm_that_is_not_taken(a):
    new = a + 1
    if a.sum() > 1e6:
        new.shape = (-1,)
    return new


@case(compiles=False)
def advances_a_flat_iterator(a):
    elements, total = a.flat, 0.0
    for _ in range(len(a)):
        total += next(elements)
    return total


@case(compiles=True)
def finds_a_nan_by_its_identity(a):
    count = 0
    for row in a:
        number = float(row[0] * np.nan)
        count += number in (1.0, number)
    return count


@case(compiles=False)
def counts_in_a_class_of_its_own(a):
    class Tally:
        count = 0

    for _ in a:
        Tally.count += 1
    return Tally.count


@case(compiles=True)
def assigns_to_a_variable_through_a_method(a):
    class Adder:
        def add(self, row):
            nonlocal total
            total += row[0]

    total, adder = 0.0, Adder()
    for row in a:
        adder.add(row)
    return total


@case(compiles=False)
def counts_in_an_array_of_objects(a):
    box = np.empty(1, object)
    box[0] = 0
    for _ in a:
        box[0] += 1
    return box[0]


def changing(make, change, read):
    def in_an_arm_that_is_not_taken(a):
        obj = make()
        if a.sum() > 1e6:
            change(obj)
        return read(obj)

    case(compiles=False)(in_an_arm_that_is_not_taken)


changing(lambda: np.array(["a"]), lambda names: names.fill("b"), lambda names: str(names[0]))
changing(lambda: lambda n=0: n, lambda f: setattr(f, "__defaults__", (1,)), lambda f: f())
changing(lambda: lambda *, n=0: n, lambda f: f.__kwdefaults__.update(n=1), lambda f: f())
changing(lambda: partial(lambda n=0: n), lambda f: f.keywords.update(n=1), lambda f: f())
changing(lambda: ValueError(0), lambda error: setattr(error, "args", (1,)), lambda error: error.args)


@pytest.mark.parametrize(("function", "compiles"), CASES)
def test_names_and_writes(function, compiles):
    jitted = tb.jit(function)
    for a in real(110, 2), real(110, 2, seed=4), real(130, 2, seed=5):
        ours, theirs = copy.deepcopy(a), copy.deepcopy(a)
        with warnings.catch_warnings(action="error" if compiles else "ignore"):
            got, want = (jitted(ours), ours), (function(theirs), theirs)
        assert_same(got, want)
        assert sharing(got) == sharing(want)
    why = jitted.explain()
    assert not compiles or ("compiled loop" in why and "unrolled" not in why and "Python runs" not in why), why


def test_a_method_of_a_list_that_has_grown_outlives_the_call():
    def f(x):
        doubles = [2 * each for each in x]
        return doubles, doubles.append

    doubles, append = tb.jit(f, strict=True)(real(200))
    append(None)
    assert len(doubles) == 201


def test_a_list_that_has_grown_goes_to_a_library():
    def f(x):
        return round(number=float(scipy.stats.skew([2 * each for each in x])), ndigits=3)

    with warnings.catch_warnings(action="error", category=tb.FallbackWarning):
        assert tb.jit(f)(x := real(200)) == f(x)


def test_arguments_that_overlap():
    def shift(out, x):
        for i in range(len(out)):
            out[i] += 0.5 * x[i]

    jitted, ours, theirs = tb.jit(shift), real(300), real(300)
    jitted(ours[1:], ours[:-1])
    shift(theirs[1:], theirs[:-1])
    assert_same(ours, theirs)
    assert "compiled loop" in jitted.explain()


def test_a_buffer_that_is_an_attribute_is_written_after_the_loop():
    class Solver:
        def run(self, n):
            u, spare = self.u, np.zeros(3)
            for _ in range(n):
                u, spare = spare, u
            u *= 2
            return u is self.u

    run = tb.jit(Solver.run)
    for n in 8, 8, 9, 200:
        (solver := Solver()).u = np.ones(3)
        assert run(solver, n) == (n % 2 == 0) and list(solver.u) == [2 - n % 2] * 3


def test_a_view_that_one_variable_may_hold_and_another_does():
    def f(x, h):
        x = y = x[::-1]
        if h[0] > 0:
            x = x * 2
        return x, y

    check(f, (real(4), np.ones(1)), (real(4), -np.ones(1)), traces=1)


def test_an_error_in_a_branch_that_writes_after_an_earlier_write():
    def f(h, y):
        h *= 0.5
        if y.sum() > 0:
            h[int(y[0])] = 1

    jitted = tb.jit(f)
    jitted(np.ones(3), np.ones(2))
    with pytest.raises(IndexError):
        jitted(h := np.ones(3), np.full(2, 7.0))
    assert_same(h, np.full(3, 0.5))
