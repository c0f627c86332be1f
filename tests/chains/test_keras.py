"""Keras 3 on JAX. It runs in a process of its own, as importing TensorFlow may fix its backend."""

import pytest

from tests.support import python

SCRIPT = """
import os
os.environ["KERAS_BACKEND"] = "jax"
import keras, numpy as np, jax_dataloader as jdl

x = np.random.default_rng(0).normal(size=(400, 2)).astype("float32")
y = x @ np.float32([[1], [-2]])
varying = jdl.as_dataset((x, y)).filter(lambda _: jdl.get_rng().random() < 0.5)

class Steps(keras.callbacks.Callback):
    def on_train_begin(self, logs): self.counts = []
    def on_epoch_begin(self, epoch, logs): self.counts.append(0)
    def on_train_batch_end(self, batch, logs): self.counts[-1] += 1

filled, cut = {"batch_size": 32, "pad_batches": True}, {"batch_size": 4, "drop_last": True}
for data, options in [((x, y), filled), (varying, cut)]:
    loader, twin = (jdl.DataLoader(data, shuffle=True, **options) for _ in "ab")
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(loader.as_keras(), epochs=8, callbacks=[steps := Steps()], verbose=0)
    assert steps.counts == [len(list(twin)) for _ in range(8)] and loader.epoch == 8
    assert model.evaluate(loader.as_keras(), verbose=0) < 1e-3
assert max(steps.counts) > steps.counts[0] + 1
for inputs in (x, jdl.as_dataset(x).filter(len)):
    predicted = model.predict(jdl.DataLoader(inputs, batch_size=64).as_keras())
    np.testing.assert_allclose(predicted, y, atol=0.01)
"""


@pytest.mark.slow
def test_fit_evaluate_and_predict():
    python("-c", SCRIPT)
