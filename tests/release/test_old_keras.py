"""The lowest Keras that the manual names, and the one before it."""

import pytest

from tests.support import python

pytestmark = pytest.mark.slow

REFUSED = """
import os
os.environ["KERAS_BACKEND"] = "jax"
import jax_dataloader as jdl
try:
    jdl.DataLoader([1, 2]).as_keras()
except RuntimeError as error:
    print(error)
"""


def use_keras(version, folder, monkeypatch):
    install = ["-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    python(*install, "--target", folder, f"keras=={version}")
    monkeypatch.setenv("PYTHONPATH", str(folder))


def test_the_lowest_works(tmp_path, monkeypatch):
    use_keras("3.10.0", tmp_path, monkeypatch)
    assert "Keras 3.10.0" in python("-m", "tests.loader.keras_job", 5, timeout=900)


def test_an_older_one_is_refused(tmp_path, monkeypatch):
    use_keras("3.9.2", tmp_path, monkeypatch)
    assert "needs Keras 3.10 or newer, but this is 3.9.2" in python("-c", REFUSED)
