"""Runs the command as a user would, with a backend that another distribution registers."""

import json
import os
import subprocess
import sys
from pathlib import Path


def conformance(folder, *options, backend=None, **environment):
    """The finished process, and its JSON report. `backend` is what an entry point named "strict" refers to."""
    if backend is not None:
        (info := folder / "site" / "third_party-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: third-party\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[tensorbackend.backends]\nstrict = {backend}\n")
        options = ("--backend", "strict", *options)
    path = os.pathsep.join(map(str, [folder / "site", Path(__file__).parents[1]]))
    finished = subprocess.run(
        [sys.executable, "-m", "tensorbackend", "conformance", "--json", "report.json", *options],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
    )
    report = folder / "report.json"
    return finished, json.loads(report.read_text() or "null") if report.exists() else None
