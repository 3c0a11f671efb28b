import json
import sys
from xml.etree import ElementTree

import pytest

from conformance.third_party import conformance
from tensorbackend.cli import main


def test_it_runs_anywhere_whatever_pytest_is_configured_to_do(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (tmp_path / "conftest.py").write_text("raise SystemExit(9)\n")
    options = "--area", "guards", "fft", "--junit", "out/report.xml"
    finished, report = conformance(tmp_path, *options, PYTEST_ADDOPTS="--collect-only", PYTEST_PLUGINS="no_such_plugin")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "[100%]" in finished.stdout
    assert report["conforms"] and {case["area"] for case in report["cases"]} == {"guards", "fft"}
    assert finished.stdout.splitlines()[-1] == f"numpy passes: {len(report['cases'])} passed"
    assert len(ElementTree.parse(tmp_path / "out/report.xml").findall(".//testcase")) == len(report["cases"])


def test_what_a_backend_lacks_is_neither_a_pass_nor_a_failure(tmp_path):
    options = "--area", "arithmetic", "alone"
    finished, report = conformance(tmp_path, *options, backend="array_api.strict_backend:StrictBackend")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for case in report["cases"]:
        is_lacking = case["dtype"] == "float16" or case["area"] == "alone"
        assert case["outcome"] == ("lacking" if is_lacking else "passed"), case
    row = next(line.split() for line in finished.stdout.splitlines() if line.startswith("arithmetic"))
    assert row == ["arithmetic", *["ok"] * 9, "lacks", *["ok"] * 4, "."]
    assert "lacks: the backend has no float16" in finished.stdout


def test_a_broken_backend_fails(tmp_path):
    """test_faults.py has the other ways to be broken."""
    options = "--area", "round_trips", "--junit", "report.xml", "--", "-k", "float64"
    finished, report = conformance(tmp_path, *options, backend="conformance.broken:Narrowing")
    assert finished.returncode == 1
    row = next(line.split() for line in finished.stdout.splitlines() if line.startswith("round_trips"))
    assert row == ["round_trips", *"." * 11, "FAIL", *"..."]
    failed = [case for case in report["cases"] if case["outcome"] == "failed"]
    assert not report["conforms"] and failed and all("differ" in case["message"] for case in failed)
    assert len(ElementTree.parse(tmp_path / "report.xml").findall(".//failure")) == len(failed)


def test_a_run_that_checks_nothing_is_no_pass(tmp_path):
    finished, report = conformance(tmp_path, "--area", "accuracy", backend="array_api.strict_backend:StrictBackend")
    assert (finished.returncode, report["conforms"]) == (1, False)


def test_a_backend_that_cannot_run_here_is_an_error(tmp_path):
    (tmp_path / "report.json").write_text('{"conforms": true}')
    finished, report = conformance(tmp_path, backend="conformance.broken:Absent")
    assert (finished.returncode, report) == (2, None)
    assert "plug in the device" in finished.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backend", "abacus"], "there is no backend 'abacus'"),
        (["--backend", "abacus", "--official", "."], "there is no backend 'abacus'"),
        (["--area", "poetry"], "there is no area 'poetry'. Use any of: round_trips"),
        (["--official", "no/such/folder"], "is not a checkout"),
    ],
)
def test_what_is_absent_is_an_error(options, message, capsys):
    assert main(["conformance", *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("module", ["pytest", "mpmath"])
def test_a_missing_dependency_names_the_extra(module, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["conformance"]) == 2
    assert f'needs {module}. Run: pip install ".[conformance]"' in capsys.readouterr().err


MOCK_CONFTEST = """
def pytest_addoption(parser):
    parser.addoption("--disable-deadline", action="store_true")
    parser.addoption("--max-examples", type=int, default=100)
"""
MOCK_TESTS = """
import importlib, json, os, pathlib

def test_sum(pytestconfig):
    xp = importlib.import_module(os.environ["ARRAY_API_TESTS_MODULE"])
    names = "ARRAY_API_TESTS_VERSION", "TENSORBACKEND_BACKEND", "TENSORBACKEND_EAGER"
    seen = [xp.__name__, *map(os.environ.get, names), pytestconfig.option.max_examples]
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(seen))
    assert int(xp.sum(xp.arange(4))) == 6

def test_wrong():
    assert False
"""


@pytest.fixture
def checkout(tmp_path):
    files = {
        "pytest.ini": "[pytest]\n",
        "conftest.py": MOCK_CONFTEST,
        "array_api_tests/test_mock.py": MOCK_TESTS,
        "meta_tests/test_of_the_suite_itself.py": "raise SystemExit(9)\n",
        "array-api/README": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_the_official_suite_gets_our_namespace_and_its_options(checkout, monkeypatch):
    monkeypatch.setenv("TENSORBACKEND_EAGER", "compile")
    assert main(["conformance", "--official", str(checkout), "--", "--max-examples", "3", "-k", "not wrong"]) == 0
    seen = json.loads((checkout / "array_api_tests/seen.json").read_text())
    assert seen == ["tensorbackend.array_api", "2025.12", "numpy", "compile", 3]


def test_a_failure_of_the_official_suite_is_ours(checkout):
    assert main(["conformance", "--official", str(checkout), "--junit", str(checkout / "report.xml")]) == 1
    assert len(ElementTree.parse(checkout / "report.xml").findall(".//failure")) == 1


def test_a_checkout_without_its_submodule_says_so(checkout, capsys):
    (checkout / "array-api/README").unlink()
    assert main(["conformance", "--official", str(checkout)]) == 2
    assert "submodule update --init" in capsys.readouterr().err
