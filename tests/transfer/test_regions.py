"""Loops and branches come back from a file as they were, and a doctored one never reaches a kernel."""

import json
import random
from functools import partial

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real
from tensorbackend.ops.checks import CheckSizes
from tensorbackend.ops.control import If, Savepoint
from tensorbackend.program.program import bodies_of
from tensorbackend_conformance.rows import operands_of, program_of
from tensorbackend_conformance.tables import TABLES
from transfer.forging import mutate, rewrite

N, M = tb.Spec("float64", ["n"]), tb.Spec("float64", ["m"])
ROWS = TABLES["control"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.tb"


def reloaded(path, program):
    tb.save(path, program)
    return tb.load(path)


def outcome(run, *args):
    try:
        return run(*args)
    except tb.TensorBackendError as error:
        return isinstance(error, IndexError), isinstance(error, tb.ShapeError)


def guards_in(program):
    yield from program.guards
    for node in program.nodes:
        for body in bodies_of(node.op):
            yield from guards_in(body)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.note)
def test_each_conformance_case_comes_back(path, row):
    program, args = program_of((row,), "int64"), operands_of([row], "int64").values()
    loaded = reloaded(path, program)
    assert loaded.fingerprint == program.fingerprint
    assert not any(guard.is_given for guard in guards_in(loaded))
    assert_same(outcome(tb.compile(loaded), *args), outcome(tb.interpret, program, *args))


def tails(x):
    total = 0.0
    for i in range(len(x)):
        if x[i] > 0:
            total += x[i:].sum()
        while total > 3:
            total *= 0.5
    return total


def eliminated(x):
    a = np.outer(x, x) + 50 * np.eye(len(x))
    for k in range(len(x) - 1):
        a[k + 1 :, k] /= a[k, k]
        for j in range(k + 1, len(x)):
            a[k + 1 :, j] -= a[k + 1 :, k] * a[k, j]
    return a


def searched(x):
    i = steps = 0
    while x[i] < 1:
        i, steps = (3 * i + 1) % len(x), steps + 1
        if steps > 20:
            break
    return x[:i].sum() + steps


@pytest.mark.parametrize("function", [tails, eliminated, searched])
def test_pythons_own_loops_come_back(path, function):
    program = tb.trace(function, N)
    loaded = reloaded(path, program)
    assert loaded.fingerprint == program.fingerprint
    for x in (real(1), real(7)):
        np.testing.assert_allclose(tb.compile(loaded)(x), function(x))


@pytest.mark.parametrize("is_known_before", [False, True])
def test_a_branch_keeps_its_lengths_whatever_becomes_known_later(path, is_known_before):
    def arm(f):
        return tb.trace(lambda c, x: tb.cond(c, f, f, x), tb.Spec("bool"), N).nodes[0].op.bodies[0]

    # The lengths are n and 2*n, which are equal once x is known to be empty.
    bodies = arm(np.sin), arm(lambda x: np.concatenate([x, x]))

    def chosen(choice, x):
        if is_known_before:
            x.reshape(0)
        return If(bodies, x.shape)(choice, x), x.reshape(0)

    program = tb.trace(chosen, tb.Spec("bool"), N)
    assert (program.outputs[0].shape == (None,)) != is_known_before
    assert reloaded(path, program).fingerprint == program.fingerprint


def test_each_body_has_its_own_names(path):
    def f(x, y):
        kept = x[x > 0]
        return tb.scan(lambda total, _: (total + y[y > total].sum(), None), 0.0, length=2)[0] + kept[1:].sum()

    def one_name(members):
        names = {symbol.name for each in (program, *loop.bodies) for node in each.nodes for symbol, _, _ in node.binds}
        assert len(names) == 2
        for name in names:
            members["manifest.json"] = members["manifest.json"].replace(f'"{name}"'.encode(), b'"k"')

    tb.save(path, program := tb.trace(f, N, M))
    (loop,) = [node.op for node in program.nodes if bodies_of(node.op)]
    rewrite(path, one_name)
    assert_same(tb.compile(tb.load(path))(real(9), real(4)), tb.interpret(program, real(9), real(4)))


def scanned(x):
    return tb.scan(lambda c, _: (c + c[9], np.sin(c[1:])), x, length=2)


def branched(x):
    return tb.cond(x[0] > 0, lambda: x[1:] * 2, lambda: x[:-1] + 1)


def doctored(path, function, change):
    """`change` takes the saved program, the node that has bodies, its fields, and the first body."""

    def edit(members):
        manifest = json.loads(members["manifest.json"])
        program = manifest["content"][1]
        (node,) = [node for node in program["nodes"] if "bodies" in node[0][2]]
        change(program, node, node[0][2], node[0][2]["bodies"][1][1])
        members["manifest.json"] = json.dumps(manifest)

    tb.save(path, tb.trace(function, N))
    rewrite(path, edit)
    return tb.load(path)


def size(name, offset=0):
    return ["size", [1, ["symbol", name, False]], [offset]]


def put(holder, key, value):
    holder[key] = value


REFUSED = {
    "more carries than operands": (scanned, lambda p, n, op, b: op.update(carries=3)),
    "fewer than no carries": (scanned, lambda p, n, op, b: op.update(carries=-1)),
    "rows with no end": (scanned, lambda p, n, op, b: op.update(length=None)),
    "rows of a loop that stops": (scanned, lambda p, n, op, b: op.update(stops=True)),
    "a length that nothing gives": (scanned, lambda p, n, op, b: op.update(length=size("q"))),
    "a size of another length": (scanned, lambda p, n, op, b: op.update(sizes=["tuple", size("n", 1)])),
    "no counter": (scanned, lambda p, n, op, b: (b["sizes"].pop(), b["inputs"].pop())),
    "a counter with a size's name": (scanned, lambda p, n, op, b: put(b["sizes"][1], 1, b["sizes"][0][1])),
    "a counter as a length": (scanned, lambda p, n, op, b: put(b["inputs"][0][1], 2, b["sizes"][1][1])),
    "a counter that is an array": (scanned, lambda p, n, op, b: put(b["inputs"][-1], 1, b["inputs"][0][1])),
    "a counter as a result": (scanned, lambda p, n, op, b: put(b["outputs"], 1, b["inputs"][-1][0])),
    "a carry that shrinks": (scanned, lambda p, n, op, b: b["outputs"].reverse()),
    "one arm": (branched, lambda p, n, op, b: op["bodies"].pop()),
    "arms that differ unannounced": (branched, lambda p, n, op, b: put(b["outputs"], 0, b["inputs"][1][0])),
    "arms of two dtypes": (branched, lambda p, n, op, b: put(b["outputs"], 0, b["inputs"][0][0])),
    "no condition": (branched, lambda p, n, op, b: n[1].reverse()),
    "a savepoint": (
        branched,
        lambda p, n, op, b: put(n, 0, ["op", Savepoint.family, {"point": 0, "sizes": ["tuple"]}]),
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_doctored_region_is_refused(path, case):
    with pytest.raises(tb.FormatError):
        doctored(path, *REFUSED[case])


def without_guards(program, node, fields, body):
    program["guards"].clear()
    body["guards"].clear()


def checked_by_a_node(program, node, fields, body):
    without_guards(program, node, fields, body)
    check = {"left": body["sizes"][0][1], "operator": ">=", "right": 10, "reason": "it"}
    body["nodes"].insert(0, [["op", CheckSizes.family, check], [], [], []])


LIES = {
    "only the body claims it": lambda program, *_: program["guards"].clear(),
    "nothing claims it": without_guards,
    "a node checks it": checked_by_a_node,
}


@pytest.mark.parametrize("case", LIES)
@pytest.mark.parametrize("length", [9, 2])
def test_what_a_body_relies_on_is_checked(path, case, length):
    loaded = doctored(path, scanned, LIES[case])
    for run in (partial(tb.interpret, loaded), tb.compile(loaded)):
        assert_same(run(real(10)), scanned(real(10)))
        with pytest.raises(tb.ShapeError):
            run(real(length))


def test_no_kernel_runs_before_the_check_that_it_relies_on(path):
    def far(x):
        CheckSizes(x.shape[0], ">=", 2**40, "it")()
        return np.sum(x[2**39 : 2**39 + 1000] * 2)

    with pytest.raises(tb.ShapeError):
        tb.compile(reloaded(path, tb.trace(far, N)))(real(3))


def test_a_body_is_not_given_a_negative_length(path):
    def counted(x):
        count = x[x > 0].shape[0]
        return tb.scan(lambda c, _: (c + np.arange(count).sum(), None), 0, length=2)[0]

    def negated(program, node, fields, body):
        fields["sizes"][1].append([-100])

    with pytest.raises(tb.ShapeError, match="negative"):
        tb.compile(doctored(path, counted, negated))(real(5))


def test_what_belongs_to_one_call_cannot_be_saved(path):
    with pytest.raises(tb.UnsupportedError, match="savepoint"):
        tb.save(path, tb.trace(lambda x: Savepoint(0, ())(x), N))


def test_a_fuzzed_region_is_refused_or_runs_as_it_interprets(path):
    rng, ran = random.Random(2), 0
    rows = [row for row in ROWS if row.note in ("that shrinks", "around a branch", "of the shorter arm", "downwards")]
    for row in rows:
        tb.save(path, program_of((row,), "int64"))
        whole, args = path.read_bytes(), operands_of([row], "int64").values()
        for _ in range(150):
            path.write_bytes(whole)
            rewrite(path, partial(mutate, rng))
            try:
                program = tb.load(path)
            except tb.FormatError:
                continue
            # A loop with no length would run for ever.
            if all(getattr(node.op, "length", 0) is not None for node in program.nodes):
                want, got = outcome(tb.interpret, program, *args), outcome(tb.compile(program), *args)
                assert_same(got, want)
                ran += 1
    assert ran > 40
