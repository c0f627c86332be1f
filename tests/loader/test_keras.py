"""Keras 3 on JAX. It runs in a process of its own, as importing TensorFlow may fix its backend."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import BACKENDS, free_address, python

pytestmark = pytest.mark.slow

HOST = """
import os, sys
os.environ["KERAS_BACKEND"] = "jax"
import jax
address, number = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address
)
import keras, numpy as np, pytest, jax_dataloader as jdl

def mean_target(auto_shard_dataset, **options):
    keras.distribution.set_distribution(
        keras.distribution.DataParallel(auto_shard_dataset=auto_shard_dataset)
    )
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, True, "zeros")])
    model.compile(loss="mae")
    y = np.arange(8, dtype="float32")[:, None]
    return model.evaluate(jdl.DataLoader((y, y), batch_size=2, **options).as_keras(), verbose=0)

with pytest.raises(ValueError, match="auto_shard_dataset=False"):
    mean_target(True)
assert mean_target(False, num_shards=2, shard_index=number, drop_last=True) == 3.5
"""


def test_fit_evaluate_and_predict():
    assert "Keras 3" in python("-m", "tests.loader.keras_job", 7, *BACKENDS, timeout=900)


def test_two_hosts_share_the_rows():
    address = free_address()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda number: python("-c", HOST, address, number), range(2)))
