"""The examples in the notebooks are tests, and tests.ipynb is the conformance suite."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def test_notebooks():
    command = [Path(sys.executable).with_name("nbdev-test"), ".", "--n-workers", "0", "--do-print"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    for notebook in [ROOT / "tests.ipynb", *ROOT.glob("nbs/**/*.ipynb")]:
        assert notebook.name in output  # nbdev-test succeeds even if it finds nothing


def test_title_cells_hold_no_text_that_the_manual_would_drop():
    for notebook in ROOT.glob("nbs/**/*.ipynb"):
        _, *rest = json.loads(notebook.read_text("utf-8"))["cells"][0]["source"]
        assert all(line.startswith((">", "\n")) for line in rest), notebook
