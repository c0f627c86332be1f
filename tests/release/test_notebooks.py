"""The examples in the manual's notebooks are tests."""

import json

import pytest

from tests.notebooks import run_notebooks
from tests.support import ROOT


@pytest.mark.slow
def test_notebooks():
    assert run_notebooks("nbs") == set(ROOT.glob("nbs/**/*.ipynb"))


def test_title_cells_hold_no_text_that_the_manual_would_drop():
    for notebook in ROOT.glob("nbs/**/*.ipynb"):
        _, *rest = json.loads(notebook.read_text("utf-8"))["cells"][0]["source"]
        assert all(line.startswith((">", "\n")) for line in rest), notebook
