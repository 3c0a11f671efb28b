"""Our versions of NumPy's functions give NumPy's answers, at every size from one trace."""

import inspect
import re
from functools import reduce

import numpy as np
import pytest

import tensorbackend as tb
from numpy_api import judge, lines
from tensorbackend.tracing.array import FUNCTIONS

# These have tests of their own, and `resize` is there only to be refused.
ELSEWHERE = re.compile(
    r"linalg|fft|scipy\.(?!.*(softmax|logsumexp))|einsum|roots|ndenumerate"
    r"|size\.|operator|ufunc\.foreign|(real|imag)$|ndarray\.(__|resize)"
)
GONE_FROM_NUMPY = re.compile(r"row_stack|cross\(a\[:, :2\]|where\(mask, small, 300\)")
NAMES = [
    name
    for name, function in FUNCTIONS.items()
    if not ELSEWHERE.match(name) and (not name.startswith("ndarray.") or "numpy_api" in function.__module__)
]


@pytest.mark.parametrize("strict", [True, False], ids=["kernels", "uncompiled"])
@pytest.mark.parametrize("line", lines.ALL)
def test_a_line_gives_what_numpy_gives(line, strict):
    if np.lib.NumpyVersion(np.__version__) >= "2.5.0" and GONE_FROM_NUMPY.search(line):
        pytest.skip("this NumPy no longer takes it")
    judge.check(line, strict)


def test_every_registered_name_has_a_line():
    text = "\n".join(lines.ALL)

    def pattern(name):
        if name.startswith("ndarray."):
            return rf"(?<!np)\.{name.removeprefix('ndarray.').replace('.set', ' =')}(?!\w)"
        if name.startswith("ufunc."):
            return r"np\.add\(.*out=" if name == "ufunc.__call__" else rf"np\.\w+\.{name.removeprefix('ufunc.')}\("
        return r"\b" + re.escape(name[:-1] if name.endswith("[]") else f"{name}(")

    assert [name for name in NAMES if not re.search(pattern(name), text)] == []


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("ufunc.") and not name.endswith("]")])
def test_every_keyword_of_numpy_is_accepted(name):
    theirs = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), np)
    if callable(theirs):
        keywords = [p for p in inspect.signature(theirs).parameters.values() if p.kind.name.count("KEYWORD")]
        ours = inspect.signature(FUNCTIONS[name])
        for keyword in keywords:
            if keyword.kind is not keyword.VAR_KEYWORD:
                ours.bind_partial(**{keyword.name: None})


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
