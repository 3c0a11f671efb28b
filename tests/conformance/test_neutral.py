"""The interpreter needs nothing of NumPy: it passes on a library that has only the standard, uncorrected."""

from conformance.third_party import conformance


def test_array_api_strict_passes_on_its_other_device(tmp_path):
    finished, report = conformance(tmp_path, backend="array_api.strict_backend:StrictBackend")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for case in report["cases"]:
        is_lacking = case["dtype"] == "float16" or case["area"] in ("accuracy", "alone")
        assert case["outcome"] == ("lacking" if is_lacking else "passed"), case
    row = next(line.split() for line in finished.stdout.splitlines() if line.startswith("arithmetic"))
    assert row == ["arithmetic", *["ok"] * 9, "lacks", *["ok"] * 4, "."]
    assert "lacks: the backend has no float16" in finished.stdout
