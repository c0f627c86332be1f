"""Run notebooks as tests."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def run_notebooks(path):
    """Those that have run. nbdev-test succeeds even if it finds none."""
    command = [Path(sys.executable).with_name("nbdev-test"), path, "--n-workers", "0", "--do-print"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    return {(ROOT / each).resolve() for each in re.findall(r"Completed (\S+\.ipynb)", output)}
