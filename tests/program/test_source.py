"""The generator of Python functions."""

from tensorbackend.program.sizes import Symbol, evaluate, minimum
from tensorbackend.program.source import Source


def test_sources_that_share_a_scope_keep_their_own_constants():
    first, second = Source(), Source()
    second.scope = first.scope
    functions = [source.function([], source.name(word)) for source, word in ((first, "one"), (second, "two"))]
    assert [function() for function in functions] == ["one", "two"]


def test_a_long_body_may_have_blocks_and_return_early():
    source = Source()
    source.lines += ["try:", *["    x += 1"] * 2000, "except TypeError:", "    return 'refused'"]
    assert [source.function(["x"])(x) for x in (0, "")] == [None, "refused"]


def test_sizes_have_the_values_that_evaluate_gives():
    n, m = Symbol("n"), Symbol("m")
    extents = [3, n.size, 2 * n.size * m.size - 1, minimum(n.size // m.size, 4) - n.size % 3]
    source = Source()
    function = source.function(["sizes"], source.sizes(extents))
    for sizes in {n: 17, m: 2}, {n: 5, m: 0}:
        assert function(sizes) == tuple(evaluate(extent, sizes) for extent in extents)
