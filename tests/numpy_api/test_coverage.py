"""The manual's list of what traces is the code's."""

import runpy
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not hasattr(np, "matvec"), reason="the page lists names that this NumPy does not have yet")
def test_the_page_is_current():
    page = runpy.run_path(str(ROOT / "tools" / "coverage_table.py"))["page"]()
    assert (ROOT / "docs" / "coverage.md").read_text() == page, "run: python tools/coverage_table.py > docs/coverage.md"
