"""The examples in the notebooks are tests, and tests.ipynb is the conformance suite."""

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
