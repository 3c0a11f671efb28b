"""Gives the cases to pytest. Without `--backend`, they run on the environment's."""

from __future__ import annotations

import pytest

import tensorbackend as tb
from tensorbackend.runtime.context import current_context
from tensorbackend_conformance.suite import cases


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--backend", help="the backend to check")
    parser.addoption("--area", action="append", default=[], help="run this area alone; may be repeated")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    areas = metafunc.config.getoption("area")
    metafunc.parametrize("case", [pytest.param(c, id=c.name) for c in cases() if not areas or c.area in areas])


@pytest.fixture(scope="session")
def context(pytestconfig: pytest.Config) -> tb.Context:
    name = pytestconfig.getoption("backend")
    return current_context() if name is None else tb.Context(name)
