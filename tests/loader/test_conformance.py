"""tests.ipynb holds the backends against each other."""

import pytest

from tests.notebooks import run_notebooks
from tests.support import ROOT


@pytest.mark.slow
def test_the_conformance_suite():
    assert run_notebooks("tests.ipynb") == {ROOT / "tests.ipynb"}
