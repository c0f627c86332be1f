"""`device=` with a sharding for each field. The reference is `jax.device_put` with the same tree."""

import copy

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_dataloader as jdl

TOKENS = np.arange(400 * 6, dtype=np.int32).reshape(400, 6)
IMAGES = np.arange(400 * 9, dtype=np.float32).reshape(400, 3, 3)
DATA = {"inputs": TOKENS, "extra": {"images": IMAGES, "sizes": TOKENS[:, 0]}}


def sharding(*axes):
    mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("data", "context"))
    return NamedSharding(mesh, PartitionSpec(*axes))


def by_field():
    return {"inputs": sharding("data", "context"), "extra": sharding("data")}


def assert_placed_alike(batch, expected):
    for found, wanted in zip(jax.tree.leaves(batch), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
        assert found.sharding.is_equivalent_to(wanted.sharding, found.ndim)


@pytest.mark.parametrize("mapped", [False, True])
def test_each_field_gets_its_sharding(backend, mapped):
    data = jdl.as_dataset(DATA).map(dict) if mapped else DATA
    batches = list(jdl.DataLoader(data, backend, 4, device=by_field()))
    assert len(batches) == 100
    for step in 0, 40, 99:
        rows = jax.tree.map(lambda array, first=4 * step: array[first : first + 4], DATA)
        assert_placed_alike(batches[step], jax.device_put(rows, by_field()))


def test_a_pair_with_filler_and_microbatches(backend):
    device = sharding("data", "context"), sharding("data")
    options = {"pad_batches": True, "microbatches": 2, "device": device}
    batch = next(jdl.DataLoader((TOKENS[:8], IMAGES[:8]), backend, 8, **options))
    expected = TOKENS[:8].reshape(2, 4, 6), IMAGES[:8].reshape(2, 4, 3, 3), np.ones((2, 4), bool)
    wanted = sharding(None, "data", "context"), sharding(None, "data"), sharding(None, "data")
    assert_placed_alike((batch.data, batch.label, batch.mask), jax.device_put(expected, wanted))


def test_a_copy_of_a_loader_with_info():
    loader = copy.deepcopy(jdl.DataLoader(DATA, batch_size=4, with_info=True, device=by_field()))
    batch = next(loader)
    assert batch.data["inputs"].sharding == sharding("data", "context")
    assert batch.index.sharding == sharding("data")


def test_shardings_that_do_not_fit():
    rows = sharding("data")
    with pytest.raises(ValueError, match="rows of 'inputs' and of 'extra' in different ways"):
        jdl.DataLoader(DATA, batch_size=4, device={"inputs": rows, "extra": sharding("context")})
    with pytest.raises(ValueError, match="no sharding for field 'extra.images'.*select_columns"):
        next(jdl.DataLoader(DATA, batch_size=4, device={"inputs": rows}))
    selected = jdl.as_dataset(DATA).select_columns("inputs")
    assert next(jdl.DataLoader(selected, batch_size=4, device={"inputs": rows}))[
        "inputs"
    ].shape == (4, 6)
    with pytest.raises(ValueError, match=r"sharding for \['label'\], but the batch has no such"):
        next(jdl.DataLoader(DATA, batch_size=4, device=by_field() | {"label": rows}))
