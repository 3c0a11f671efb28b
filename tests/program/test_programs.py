"""Building programs, their bindings and guards, and extension ops."""

import dataclasses
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real

VECTOR = tb.Spec("float64", ("n",))


@pytest.fixture(params=["interpret", "compile"])
def run(request):
    return tb.interpret if request.param == "interpret" else lambda program, *args: tb.compile(program)(*args)


def test_a_program_returns_the_nesting_that_was_traced(run):
    program = tb.trace(lambda x, y: {"sum": x + y, "rest": [x[1:], (x,)]}, VECTOR, VECTOR)
    for n in (0, 1, 5):
        x = real(n)
        got = run(program, x, x)
        assert_same(dict(sorted(got.items())), {"rest": [x[1:], (x,)], "sum": x + x})
        assert not np.shares_memory(got["rest"][1][0], x)


def test_the_interpreter_gives_numpys_bits():
    def function(x, w):
        return np.tanh(x @ w).mean(axis=0) ** 3 / np.exp(x.T).sum()

    x, w = real(300, 20), real(20, 7)
    assert tb.interpret(tb.trace(function, x, w), x, w).tobytes() == function(x, w).tobytes()


def test_bindings_are_snapshots_outside_the_structure(run):
    def build(default, constant):
        builder = tb.ProgramBuilder()
        x, w = builder.input(VECTOR), builder.input(VECTOR)
        builder.bind(w, default)
        return builder.finish(x * w + constant)

    default, constant = np.full(3, 2.0), np.ones(3)
    program, other = build(default, constant), build(default * 5, constant * 5)
    default[:] = constant[:] = 0
    assert run(program, np.ones(3)).tolist() == [3] * 3
    assert run(program, np.ones(3), np.zeros(3)).tolist() == [1] * 3
    assert program.fingerprint == other.fingerprint
    for array in program.bindings.values():
        with pytest.raises(ValueError):
            array.flags.writeable = True
    with pytest.raises(dataclasses.FrozenInstanceError):
        program.nodes = ()


def test_a_value_belongs_to_its_builder():
    ours, theirs = tb.ProgramBuilder(), tb.ProgramBuilder()
    x, y = ours.input(VECTOR), theirs.input(VECTOR)
    for misuse in (
        lambda: x + y,
        lambda: ours.bind(y, real(2)),
        lambda: ours.finish(y),
        lambda: ours.bind(x + 1, real(2)),
    ):
        with pytest.raises(tb.TensorBackendError):
            misuse()
    for wrong in (real(2, 2), np.arange(2)):
        with pytest.raises(tb.TensorBackendError, match="cannot bind"):
            ours.bind(x, wrong)
    ours.finish(x)
    with pytest.raises(tb.TensorBackendError, match="outlived"):
        x + 1


FINGERPRINT = (
    "tb.trace(lambda x, y: (x[1:] * 0.5).sum() + y[y > 0], tb.Spec('float32', ('n', 3)), np.ones(4)).fingerprint"
)


def test_a_fingerprint_is_the_same_in_every_process():
    script = f"import numpy as np, tensorbackend as tb; print({FINGERPRINT})"
    other = subprocess.check_output(
        [sys.executable, "-c", script], text=True, env={**os.environ, "PYTHONHASHSEED": "7"}
    )
    assert other.strip() == eval(FINGERPRINT)


def test_a_fingerprint_tells_structures_apart_but_not_names():
    functions = [lambda x: x + 0.0, lambda x: x + -0.0, lambda x: x - 0.0, lambda x: 0.0 + x, lambda x: x[1:] + 0.0]
    prints = [tb.trace(function, VECTOR).fingerprint for function in functions]
    assert len(set(prints)) == len(functions)
    assert tb.trace(functions[4], tb.Spec("float64", ("other",))).fingerprint == prints[4]


def test_pruning_keeps_the_ancestors_alone(run):
    table = real(3)
    program = tb.trace(lambda x: (np.sin(x) * table, np.cos(x)), VECTOR)
    pruned = program.prune([1])
    assert (len(pruned.nodes), len(pruned.bindings), len(pruned.inputs)) == (1, 0, 1)
    assert "cos" in str(pruned) and "sin" not in str(pruned)
    assert_same(run(pruned, table), (np.cos(table),))
    with pytest.raises(IndexError):
        program.prune([2])


@pytest.mark.parametrize(
    ("shapes", "good", "bad"),
    [((("n",), ("n",)), (3, 3), (3, 4)), ((("n",), ("2*n + 1",)), (3, 7), (3, 6)), ((("2*n",), (2,)), (4, 2), (5, 2))],
)
def test_declared_sizes_are_checked(run, shapes, good, bad):
    program = tb.trace(lambda x, y: x.sum() + y.sum(), *(tb.Spec("float64", shape) for shape in shapes))
    assert run(program, *map(np.ones, good)) == sum(good)
    with pytest.raises(tb.ShapeError) as caught:
        run(program, *map(np.ones, bad))
    assert caught.value.phase == "run"


@pytest.mark.parametrize(
    ("args", "error"), [((), TypeError), ((np.arange(3),), TypeError), ((real(2, 2),), ValueError)]
)
def test_wrong_inputs_are_refused(run, args, error):
    with pytest.raises(error, match="input"):
        run(tb.trace(np.sin, VECTOR), *args)


@pytest.mark.parametrize("shape", [(-1,), (1.5,), ("n +",), ("__import__('os')",), 3, (2**40, 2**40), (1,) * 65])
def test_a_bad_spec_is_refused(shape):
    with pytest.raises(tb.ShapeError):
        tb.Spec("float64", shape)


def malformed(program):
    first, second = program.nodes
    return {
        "input twice": dataclasses.replace(program, _inputs=program._inputs * 2),
        "two producers": dataclasses.replace(program, nodes=(first, first, second)),
        "operand": dataclasses.replace(program, nodes=(second,)),
        "output": dataclasses.replace(program, nodes=(first,)),
        "bound": tb.trace(np.sin, tb.Spec("float64", (tb.AtMost(4),))),
    }


@pytest.mark.parametrize("fault", ["input twice", "two producers", "operand", "output", "bound"])
def test_staging_refuses_a_malformed_program(fault):
    with pytest.raises(tb.TensorBackendError, match=fault) as caught:
        tb.compile(malformed(tb.trace(lambda x: np.sin(np.cos(x)), VECTOR))[fault])
    assert caught.value.phase == "compile"


EVALUATED = []


@pytest.fixture(autouse=True)
def forget():
    EVALUATED.clear()


@dataclass(frozen=True)
class Split(tb.Op):
    family = "tests.split.v1"
    cut: float

    def infer(self, guards, x):
        guards.require(x.shape[0] >= 2)
        return tb.Spec(x.dtype, (tb.AtMost(x.shape[0]),)), tb.Spec(x.dtype, (None,))

    def evaluate(self, xp, x):
        EVALUATED.append(self.cut)
        return x[x < self.cut], x[x >= self.cut]


@dataclass(frozen=True)
class Note(tb.Op):
    family = "tests.note.v1"
    effects = ("log",)
    aliases = {0: 0}  # noqa: RUF012
    text: str

    def infer(self, guards, x):
        return x

    def evaluate(self, xp, x):
        EVALUATED.append(self.text)
        return x


@dataclass(frozen=True)
class Liar(tb.Op):
    family = "tests.liar.v1"
    about: str

    def infer(self, guards, x):
        return tb.Spec(x.dtype, (tb.AtMost(1),)) if self.about == "bound" else x

    def evaluate(self, xp, x):
        return {"shape": x[1:], "dtype": x > 0, "count": (x, x), "type": [1.0], "bound": x}[self.about]


def test_equal_payloads_merge_and_unused_ops_go(run):
    def function(x):
        Split(9.0)(x)
        return Split(0.0)(x)[0] * 2, Split(0.0)(x)[1], Split(-0.0)(x)[0].sum()

    program, x = tb.trace(function, VECTOR), real(9)
    assert program.outputs[:2] == (tb.Spec("float64", (tb.AtMost("n"),)), tb.Spec("float64", (None,)))
    assert_same(run(program, x)[:2], (x[x < 0] * 2, x[x >= 0]))
    assert list(map(str, EVALUATED)) == ["0.0", "-0.0"]


def test_an_ops_guard_is_checked_before_anything_runs(run):
    program = tb.trace(lambda x: Split(0.0)(Note("ran")(x)), VECTOR)
    with pytest.raises(tb.ShapeError, match="n >= 2, but got n = 1"):
        run(program, real(1))
    assert not EVALUATED


def test_effects_are_never_pruned_merged_or_reordered(run):
    def function(x):
        late = np.exp(x)
        Note("a")(late), Note("b")(x), Note("b")(x)
        return Note("c")(x), late

    x = real(3)
    result = run(tb.trace(function, VECTOR).prune([0]), x)[0]
    assert EVALUATED == ["a", "b", "b", "c"]
    assert not np.shares_memory(result, x)


def test_effects_happen_once_for_each_jitted_call():
    compiled = tb.jit(lambda x: Note("call")(x) + 1, strict=True)
    for n in (2, 3, 3):
        compiled(real(n))
    assert EVALUATED == ["call"] * 3


@pytest.mark.parametrize("about", ["shape", "dtype", "count", "type", "bound"])
def test_an_op_that_breaks_its_spec_is_caught(run, about):
    with pytest.raises(tb.ShapeError, match=r"tests\.liar\.v1 gave"):
        run(tb.trace(lambda x: Liar(about)(x) * 2, VECTOR), real(3))


def test_an_op_applies_to_plain_arrays():
    assert_same(Split(1.0)(np.arange(3.0)), (np.array([0.0]), np.array([1.0, 2.0])))


def test_a_family_needs_a_version():
    with pytest.raises(ValueError, match="version"):
        type("Bad", (tb.Op,), {"family": "tests.bad"})


def test_programs_pickle(run):
    program = tb.trace(lambda x: {"y": x[1:] * np.arange(2.0)}, VECTOR)
    copy = pickle.loads(pickle.dumps(program))
    assert copy.fingerprint == program.fingerprint
    assert_same(run(copy, np.ones(3)), {"y": np.arange(2.0)})


def test_a_notebook_shows_a_table_and_a_graph_with_names_escaped():
    html = tb.trace(lambda x: Note("<script>alert(1)</script>")(x) + 1, VECTOR)._repr_html_()
    tags = {element.tag.rpartition("}")[2] for element in ElementTree.fromstring(html).iter()}
    assert {"table", "svg"} <= tags and "script" not in tags
    assert "&lt;script&gt;" in html
