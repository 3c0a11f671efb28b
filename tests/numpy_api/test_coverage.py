"""The manual's list of what traces is the code's."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_page_is_current():
    page = runpy.run_path(str(ROOT / "tools" / "coverage_table.py"))["page"]()
    assert (ROOT / "docs" / "coverage.md").read_text() == page, "run: python tools/coverage_table.py > docs/coverage.md"
