"""Keras 3 on JAX. It runs in a process of its own, as importing TensorFlow may fix its backend."""

import pytest

from tests.support import BACKENDS, python


@pytest.mark.slow
def test_fit_evaluate_and_predict():
    assert "Keras 3" in python("-m", "tests.keras_job", 10, *BACKENDS, timeout=900)
