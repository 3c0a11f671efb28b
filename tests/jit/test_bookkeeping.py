"""Printing, logging and keeping records happen on every call, and cost no trace."""

import collections
import io
import logging
import os
import runpy
import sys
import types
import warnings

import numpy as np
import pytest

import tensorbackend as tb
from agreement import assert_same, real

XS = [real(4 + k % 3, seed=k) for k in range(8)]

TEXTS = {
    "an array": lambda x, k: print(x, x[:2], sep="|"),
    "a number": lambda x, k: print(k, x.sum(), float(x[0]), x.shape, len(x) / 2),
    "an f-string": lambda x, k: print(f"{k:>4}: {x.mean():{k + 6}.3f} {x[0]=} {x!r}"),
    "percent": lambda x, k: print("%5d %.2e %s" % (k, x.max(), x)),  # noqa: UP031
    "format": lambda x, k: print("{} {low:.2f}".format(k, low=x.min())),  # noqa: UP032
    "join": lambda x, k: print(", ".join(f"{v:.1f}" for v in (x[0], x[1]))),
    "builtins": lambda x, k: print("k=" + str(k) + " " + repr(x[0]) + format(x[1], ".2f")),
    "edited": lambda x, k: print(f"{x[0]:.3f}".rjust(9).replace(".", ",")),
    "containers": lambda x, k: print([x[0], (k, x)], {"top": x.max()}),
    "rounded": lambda x, k: print(round(float(x[0]), 3), np.round(x, 1)),
    "to a stream": lambda x, k: sys.stdout.write(f"{x[0]}\n"),
    "returned": lambda x, k: (f"step {k}", str(x)),
    "before a write": lambda x, k: (print(x), x.fill(k), print(x)),
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("case", TEXTS)
def test_text_is_made_from_each_calls_values(tell, case, strict):
    def story(jit):
        function = jit(TEXTS[case])
        return [function(x.copy(), k) for k, x in enumerate(XS)]

    tell(story, strict=strict)


def test_text_follows_the_print_options(tell):
    def story(jit):
        show = jit(lambda x: print(x, f"{x}"))
        for digits, x in enumerate(XS):
            with np.printoptions(precision=digits):
                show(x)

    tell(story)


NEEDED = {
    "a key": lambda x, k: {"1": x}.get(str(k % 2)),
    "compared": lambda x, k: x if f"{k % 2}" == "0" else -x,
    "searched for": lambda x, k: f"{k % 2}" in "12",
    "an attribute": lambda x, k: getattr(x, f"{'min' if k % 2 else 'max'}")(),
    "split": lambda x, k: f"{k % 2} {x.ndim}".split(),
    "an equation": lambda x, k: np.einsum(f"{'ij'[k % 2]}->", x),
}


@pytest.mark.parametrize("case", NEEDED)
def test_text_that_python_needs_is_the_real_one(tell, case):
    tell(lambda jit: list(map(jit(NEEDED[case]), XS, range(8))), traces=2, strict=True)


def test_a_source_is_found_after_a_change_of_folder(tell, tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text("def show(x):\n    print(f'{x[0]:.2f}')\n")
    show = runpy.run_path(os.path.relpath(script))["show"]
    (elsewhere := tmp_path / "a" / "b" / "c" / "d" / "e" / "f" / "g" / "h").mkdir(parents=True)
    monkeypatch.chdir(elsewhere)
    tell(lambda jit: list(map(jit(show), XS)))


def test_text_is_right_without_a_source(tell):
    exec("def show(x): print(f'{x[0]:.2f}', '%.1f' % x[1]); return f'{x}'", scope := {})
    tell(lambda jit: list(map(jit(scope["show"]), XS)), may_fall_back=True)


def test_a_bad_format_raises_before_later_writes(tell):
    def story(jit):
        @jit
        def report(x):
            print("%d" % x[0])  # noqa: UP031
            x[1] = 5

        report(np.ones(2))
        with pytest.raises(ValueError, match="NaN"):
            report(x := np.full(2, np.nan))
        return x

    tell(story, may_fall_back=True)


def records(jit):
    losses, table, counts = [], {"loss": []}, collections.defaultdict(list)
    fit = types.SimpleNamespace(path=[], w=np.ones(3), steps=0)

    @jit
    def step(x, history, k):
        fit.w *= 0.5
        fit.steps += 1
        losses.append(float(x @ x))
        table["loss"] += [x.sum()]
        fit.path.extend([fit.w.copy(), fit.w])
        history.append({"k": k, "x": x})
        counts["all"].append(k)
        return losses[-1]

    history = []
    seen = [step(x, history, k) for k, x in enumerate(XS)]
    return seen, losses, table, vars(fit), history, dict(counts), fit.path[1] is fit.w, history[0]["x"] is XS[0]


def records_that_are_read(jit):
    history, by_step, slots = [], {}, [None] * 30

    @jit
    def step(x, k):
        history.append(x.max())
        by_step[k], slots[k] = x.min(), x.sum()
        return len(history), np.mean(history), max(history), history[0]

    return [step(XS[k % 8], k) for k in range(30)], by_step, slots


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("story", [records, records_that_are_read])
def test_any_list_may_grow(tell, story, strict):
    tell(story, traces=3, strict=strict)


def test_a_log_names_the_functions_own_line(tell):
    def story(jit):
        log, seen = logging.Logger("flow"), []
        log.addFilter(
            lambda record: seen.append((record.getMessage(), record.filename, record.funcName, record.lineno))
        )

        def helper(x):
            log.info("top %.3f", x.max(), stacklevel=2)

        @jit
        def step(x):
            log.warning("sum %s", x.sum())
            helper(x)
            return x / 2

        return list(map(step, XS)), seen

    tell(story, strict=True)


def test_a_log_is_put_off_unless_the_users_own_code_hears_of_it(tell):
    def story(jit):
        log, text, state, seen = logging.Logger("flow"), io.StringIO(), np.zeros(1), []
        log.addHandler(logging.StreamHandler(text))

        @jit
        def step(x):
            log.warning("top %.3f", x.max())
            log.error("at %s", state)
            state[0] += 1

        list(map(step, XS))
        assert "outside call" not in getattr(step, "explain", str)()
        log.addFilter(lambda record: seen.append(state[0]) or True)
        return list(map(step, XS)), seen, text.getvalue()

    tell(story, strict=True, traces=2)


def test_a_closed_stream_raises_before_later_writes(tell):
    def story(jit):
        stream, x = io.StringIO(), np.zeros(2)

        @jit
        def step(x):
            x[0] += 1
            print(x, file=stream)
            x[1] += 1

        step(x), stream.close()
        with pytest.raises(ValueError, match="closed"):
            step(x)
        return x

    tell(story, traces=2)


def test_a_warning_is_given_and_filtered_as_from_the_function(tell):
    def story(jit):
        @jit
        def step(x):
            x[0] = 1
            warnings.warn(f"at {x[1]:.1f}", UserWarning, stacklevel=1)
            x[1] = 2

        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for x in XS:
                step(x.copy())
        with warnings.catch_warnings(), pytest.raises(UserWarning):
            warnings.filterwarnings("error", category=UserWarning, module=__name__)
            step(x := np.zeros(3))
        return [(str(w.message), w.filename, w.lineno) for w in seen], x

    tell(story)


def test_an_error_of_print_reaches_the_functions_handler(tell):
    def story(jit):
        stream = io.StringIO()

        @jit
        def step(x):
            try:
                print(x, file=stream)
            except ValueError:
                return -x
            return x

        return step(XS[0]), stream.close(), step(XS[1])

    tell(story, may_fall_back=True)


def test_a_progress_bar_is_told_on_every_call(tell):
    tqdm = pytest.importorskip("tqdm").tqdm

    def story(jit):
        bar = tqdm(total=99, file=io.StringIO())

        @jit
        def step(x):
            bar.update(len(x))
            bar.set_postfix(loss=x.sum(), top=f"{x.max():.1f}")
            return x * 2

        told = jit(lambda x: (bar.update(1), x * bar.n)[1])
        return [(step(x), bar.n, bar.postfix) for x in XS], list(map(told, XS))

    step, _ = tell(story, may_fall_back=True)
    assert step.stats()["traces"] == 1 and "outside call" not in step.explain()


@pytest.mark.parametrize("wrap", [lambda f: f, tb.jit, lambda f: tb.jit(f, strict=True)])
def test_no_traced_value_is_left_by_a_derivative(wrap, capsys):
    history, recent, state = [], collections.deque(), types.SimpleNamespace()

    def loss(x):
        total = np.sum(x * x)
        history.append((total, float(total), 2 * x))
        recent.append(total)
        state.last = x + 1
        print(f"{total:.3f}", x * 2)
        return total

    slope = wrap(tb.grad(loss))
    for x in XS:
        assert_same(slope(x), 2 * x)
        assert_same((history[-1], recent[-1], state.last), ((x @ x, float(x @ x), 2 * x), x @ x, x + 1))
        assert capsys.readouterr().out == f"{x @ x:.3f} {x * 2}\n"
    assert len(history) == len(recent) == len(XS)


def test_a_program_leaves_no_traced_value(capsys):
    history = []
    program = tb.trace(lambda x: (history.append(x), history.append(1), print(x), x + 1)[-1], real(3))
    assert history == [] and capsys.readouterr().out == "<traced float64[n0]>\n"
    assert_same(tb.interpret(program, real(4)), real(4) + 1)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: tb.jit(f, strict=True)])
def test_a_loops_body_cannot_keep_its_values(wrap):
    history = []
    with pytest.raises(tb.UnsupportedError, match="Return the value from the body"):
        wrap(lambda x: tb.scan(lambda c, _: (history.append(c) or c + 1, None), x, length=3))(real(2))
    assert history == []
