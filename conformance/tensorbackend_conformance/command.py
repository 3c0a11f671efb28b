"""`tensorbackend conformance`. This module loads without the suite's own dependencies, to say which are missing."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import tensorbackend as tb
from tensorbackend_conformance.report import Report

_HERE = Path(__file__).parent
_UNUSABLE = 2
"""The exit status when nothing could be checked, as for a bad option."""


def main(argv: Sequence[str]) -> int:
    """0 if every case passes, 1 if one fails, and 2 if they cannot be run."""
    argv = list(argv)
    end = argv.index("--") if "--" in argv else len(argv)
    parser = _parser()
    options, for_pytest = parser.parse_args(argv[:end]), argv[end + 1 :]
    if options.official and (options.area or options.json):
        parser.error("--area and --json are for our own suite. After --, the official one takes its own options.")
    try:
        for path in filter(None, (options.json, options.junit)):
            # Fail now rather than minutes later, and leave no earlier run's verdict behind.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("")
        tb.Context(options.backend)
        if options.junit:
            for_pytest.append(f"--junitxml={options.junit.resolve()}")
        return (_official if options.official else _ours)(options, for_pytest)
    except (tb.TensorBackendError, OSError) as error:
        print(f"tensorbackend conformance: {error}", file=sys.stderr)
        return _UNUSABLE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorbackend conformance",
        description="Check that a backend agrees with NumPy.",
        epilog="Options after -- go to pytest, as in: -- -x -k float32",
    )
    default = os.environ.get("TENSORBACKEND_BACKEND") or "numpy"
    parser.add_argument("--backend", metavar="NAME", default=default, help=f"the backend to check (default: {default})")
    parser.add_argument("--area", metavar="NAME", nargs="+", action="extend", default=[], help="run these areas alone")
    parser.add_argument("--json", metavar="FILE", type=Path, help="write every case's outcome as JSON")
    parser.add_argument("--junit", metavar="FILE", type=Path, help="write JUnit XML")
    parser.add_argument("--official", metavar="PATH", type=Path, help="run this checkout of array-api-tests instead")
    return parser


def _ours(options: argparse.Namespace, for_pytest: list[str]) -> int:
    _require(["pytest", "mpmath"], 'pip install ".[conformance]" in your clone of tensorbackend')
    import pytest

    from tensorbackend_conformance.suite import cases

    areas = dict.fromkeys(case.area for case in cases())
    if unknown := [area for area in options.area if area not in areas]:
        raise tb.TensorBackendError(f"there is no area {unknown[0]!r}. Use any of: {', '.join(areas)}.")
    report = Report(options.backend)
    arguments = [str(_HERE / "test_backend.py"), *_isolated(_HERE), f"--backend={options.backend}"]
    with mock.patch.dict(os.environ, {**_environment(), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, clear=True):
        status = pytest.main([*arguments, *[f"--area={area}" for area in options.area], *for_pytest], plugins=[report])
    print(f"\n{report}")
    if options.json:
        options.json.write_text(json.dumps(report.as_json(), indent=1) + "\n")
    return 0 if status == 0 and report.conforms else 1


def _official(options: argparse.Namespace, for_pytest: list[str]) -> int:
    """Runs in the checkout, in a process of its own: the suite reads its settings while it is imported."""
    checkout = options.official.resolve()
    if not (checkout / "array_api_tests").is_dir():
        raise tb.TensorBackendError(f"{checkout} is not a checkout of data-apis/array-api-tests")
    if not any((checkout / "array-api").glob("*")):
        raise tb.TensorBackendError(f"the checkout lacks the standard. Run: git -C {checkout} submodule update --init")
    _require(["pytest"], f"pip install -r {checkout / 'requirements.txt'}")
    settings = {
        "ARRAY_API_TESTS_MODULE": "tensorbackend.array_api",
        "ARRAY_API_TESTS_VERSION": tb.array_api.__array_api_version__,
        "TENSORBACKEND_BACKEND": options.backend,
    }
    # A first call may build a kernel, which Hypothesis would take for a hang.
    arguments = [*_isolated(checkout), "-o", "testpaths=array_api_tests", "--disable-deadline", *for_pytest]
    command = [sys.executable, "-m", "pytest", *arguments]
    status = subprocess.run(command, cwd=checkout, env=_environment() | settings, check=False).returncode
    if status not in (0, 1):
        print(f"pytest stopped early. The suite needs: pip install -r {checkout / 'requirements.txt'}", file=sys.stderr)
    return status if status in (0, 1) else _UNUSABLE


def _require(modules: list[str], remedy: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise tb.TensorBackendError(f"the suite needs {' and '.join(missing)}. Run: {remedy}")


def _isolated(root: Path) -> list[str]:
    """Options that keep pytest from any configuration or conftest.py outside `root`."""
    return ["-c", str(root / "pytest.ini"), f"--rootdir={root}", f"--confcutdir={root}"]


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS")}
