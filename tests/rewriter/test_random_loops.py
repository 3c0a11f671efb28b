"""Random programs do the same once rewritten, even if every variable that is not live is emptied."""

import pytest

from rewriter.flows import Forgetful, rewrite_all
from rewriter.random_loops import FEATURES, SIZES, function, outcome, program


def forgetful(source):
    return rewrite_all(function(source).__globals__, Forgetful())["f"]


def check(seed, features):
    source = program(seed, features)
    plain, rewritten = function(source), forgetful(source)
    assert rewritten.__code__ != plain.__code__
    for size in SIZES:
        assert outcome(rewritten, seed, size) == outcome(plain, seed, size), source


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_does_the_same_once_rewritten(seed):
    check(seed, FEATURES)


@pytest.mark.parametrize("feature", sorted(FEATURES))
def test_each_feature_stands_alone_and_can_be_left_out(feature):
    check(len(feature), {feature})
    check(len(feature), FEATURES - {feature})


def test_most_programs_return_and_none_fails_unless_it_may():
    errors = [outcome(function(program(seed)), seed, 5)["raised"] for seed in range(100)]
    assert 2 < sum(map(bool, errors)) < 30
    for seed in range(100):
        assert outcome(function(program(seed, FEATURES - {"errors", "raises"})), seed, 3)["raised"] is None
