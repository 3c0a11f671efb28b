"""Our versions of NumPy's functions give NumPy's answers, at every size from one trace."""

import inspect
import re

import numpy as np
import pytest

import tensorbackend as tb
from numpy_api import judge, lines
from tensorbackend.tracing.array import FUNCTIONS

# These have tests of their own, and `resize` is there only to be refused.
ELSEWHERE = re.compile(
    r"linalg|fft|scipy\.(?!.*(softmax|logsumexp))|einsum|roots|ndenumerate"
    r"|ndarray\.(__|resize)"
)
NAMES = [
    name
    for name, function in FUNCTIONS.items()
    if not ELSEWHERE.match(name) and (not name.startswith("ndarray.") or "numpy_api" in function.__module__)
]


@pytest.mark.parametrize("strict", [True, False], ids=["kernels", "uncompiled"])
@pytest.mark.parametrize("line", lines.ALL)
def test_a_line_gives_what_numpy_gives(line, strict):
    judge.check(line, strict)


@pytest.mark.parametrize("line", lines.BY_RELEASE)
def test_the_installed_release_decides(line):
    judge.check_outcome(line)


def test_every_registered_name_has_a_line():
    text = "\n".join([*lines.ALL, *lines.BY_RELEASE])

    def pattern(name):
        if name.startswith("ndarray."):
            return rf"(?<!np)\.{name.removeprefix('ndarray.').replace('.set', ' =')}(?!\w)"
        if name.startswith("ufunc."):
            return r"np\.add\(.*out=" if name == "ufunc.__call__" else rf"np\.\w+\.{name.removeprefix('ufunc.')}\("
        return r"\b" + re.escape(name[:-1] if name.endswith("[]") else f"{name}(")

    assert [name for name in NAMES if not re.search(pattern(name), text)] == []


def parameters_of(name):
    """Those of the library's function. Older releases do not tell them for functions that are written in C."""
    try:
        return list(inspect.signature(judge.library_object(name)).parameters.values())
    except (TypeError, ValueError):
        return []


# SciPy calls its private functions by position, and the sparse ones hand a call that they do not know back to it.
UNSIGNED = re.compile(r"ufunc\.|ndarray\.(__|resize)|scipy\.(sparse|.*\._)")
SIGNED = [name for name in FUNCTIONS if parameters_of(name) and not UNSIGNED.match(name)]
FOR_NO_DEFAULT = {"keepdims": True, "where": True, "initial": 0.0, "mean": 0.0, "correction": 1}


def test_the_signatures_of_both_libraries_are_found():
    assert {"std", "linalg.svd", "scipy.linalg.eigh", "scipy.fft.fft", "scipy.special.logsumexp"} <= set(SIGNED)


@pytest.mark.parametrize("name", SIGNED)
def test_every_parameter_of_the_library_is_taken_by_name_and_in_its_place(name):
    ours = inspect.signature(FUNCTIONS[name]).parameters
    for place, theirs in enumerate(parameters_of(name)):
        if theirs.kind not in (theirs.POSITIONAL_OR_KEYWORD, theirs.KEYWORD_ONLY) or theirs.name == "self":
            continue
        if name == "scipy.linalg.pinv" and theirs.name in ("cond", "rcond"):
            continue  # SciPy 1.13 warns of these, and is left to do so.
        if theirs.name not in ours:
            # Only a call can tell whether `**options` takes it.
            value = FOR_NO_DEFAULT[theirs.name] if theirs.default is np._NoValue else theirs.default
            FUNCTIONS[name](np.eye(2), **{theirs.name: value})
        elif theirs.kind is theirs.KEYWORD_ONLY or theirs.name == "newshape":  # It has been renamed.
            assert ours[theirs.name].kind is not theirs.POSITIONAL_ONLY, theirs.name
        else:
            assert (list(ours).index(theirs.name), ours[theirs.name].kind) == (place, theirs.kind), theirs.name


def test_eager_arrays_take_numpys_functions():
    a = np.arange(12.0).reshape(3, 4)
    for line in ("np.pad(a, 1, 'wrap').cumsum(1)", "np.fill_diagonal(a, 7); a", "np.median(a, 0)", "a.diagonal(1)"):
        function, _ = judge.function_of(line)
        np.testing.assert_array_equal(function(tb.array_api.asarray(a, copy=True)), function(a.copy()), strict=True)


@pytest.mark.parametrize(
    "line",
    [
        "np.pad(a, 1).std(0, ddof=1)",
        "a[np.triu_indices(a.shape[0], 1, a.shape[1])]",
        "np.kron(a, np.diag(a[0])).trace()",
        "np.percentile(a, 30, axis=1)",
    ],
)
def test_a_spec_is_enough_to_trace(line):
    function, names = judge.function_of(line)
    program = tb.trace(tb.jit(function), tb.Spec("float64", ("n", "m")))
    for sizes in judge.SIZES:
        (a,) = judge.operands(names, sizes)
        np.testing.assert_allclose(tb.interpret(program, a), function(a))
