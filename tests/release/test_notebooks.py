"""The examples in the notebooks are tests, and tests.ipynb is the conformance suite."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_notebooks():
    command = [Path(sys.executable).with_name("nbdev-test"), ".", "--n-workers", "0", "--do-print"]
    # The pages share a process, and one that imports TensorFlow fixes the backend of Keras.
    environment = {**os.environ, "KERAS_BACKEND": "jax"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    # nbdev-test succeeds even if it finds nothing.
    ran = {(ROOT / path).resolve() for path in re.findall(r"Completed (\S+\.ipynb)", output)}
    assert ran == {ROOT / "tests.ipynb", *ROOT.glob("nbs/**/*.ipynb")}


def test_title_cells_hold_no_text_that_the_manual_would_drop():
    for notebook in ROOT.glob("nbs/**/*.ipynb"):
        _, *rest = json.loads(notebook.read_text("utf-8"))["cells"][0]["source"]
        assert all(line.startswith((">", "\n")) for line in rest), notebook
