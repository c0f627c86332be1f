"""Blocks, data on the device, large batches, microbatches, and torch's habits."""

import contextlib
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jax_dataloader as jdl
from jax_dataloader._loader.stages import place
from tests.loader.meshes import over_devices
from tests.support import Items, Rows, assert_same_tree, first, rows_of, saved, whole

X, Y = np.arange(2406, dtype=np.float32).reshape(-1, 2), np.arange(1203, dtype=np.int32)


@pytest.fixture
def transfers(monkeypatch):
    """The arrays that went through `jax.device_put`."""
    seen, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, *args: seen.append(x) or put(x, *args))
    return seen


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, *_, **__):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def on_host(batch):
    return jax.tree.map(
        lambda leaf: np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype)), batch
    )


@pytest.mark.parametrize("device", [jax.devices()[2], over_devices("data")], ids=["one", "eight"])
def test_small_batches_go_in_blocks(backend, device, transfers):
    options = {"batch_size": 8, "shuffle": True, "pad_batches": True}
    loader, plain = (
        jdl.DataLoader({"z": X, "a": Y}, backend, device=d, **options) for d in (device, None)
    )
    for batch, expected in zip(loader, plain, strict=True):
        assert saved(loader) == saved(plain) and list(batch.data) == ["z", "a"]
        assert_same_tree(on_host(batch), on_host(expected))
        assert (
            batch.mask.sharding == jax.device_put(Y[:8], device).sharding and batch.mask.committed
        )
    assert len(transfers) == len(loader)  # the test's own


def test_an_error_in_a_block_comes_at_its_batch(backend):
    data = np.arange(100)
    data[41] = 2**40
    batches = iter(jdl.DataLoader(data, backend, device="cpu"))
    assert rows_of(first(batches, 41)) == [[i] for i in range(41)]
    with pytest.raises(ValueError, match="jax_enable_x64"):
        next(batches)
    assert rows_of(batches) == [[i] for i in range(42, 100)]


@pytest.mark.slow
def test_a_ragged_epoch_compiles_a_bounded_number_of_times():
    import pyarrow as pa

    lengths = np.random.default_rng(0).integers(1, 40, 3000)
    table = pa.table({"x": [[n] * n for n in lengths.tolist()]})
    with compilations() as seen:
        batches = list(jdl.DataLoader(table, collate_fn=jdl.PadCollate(), device="cpu"))
    assert len(seen) <= 24 and [np.asarray(b["x"]).tolist() for b in batches] == [
        [[n] * n] for n in lengths
    ]


def test_the_users_code_runs_no_further_ahead(backend):
    seen = []
    first(
        batches := iter(
            jdl.DataLoader(Y, backend, collate_fn=lambda b: seen.append(0) or b, device="cpu")
        ),
        100,
    )
    batches.close()
    assert len(seen) <= 102


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad_batches": True, "microbatches": 2},
        {"pad_batches": True, "num_shards": 4, "shard_index": 3},
    ],
)
def test_data_on_the_device_is_gathered_there(backend, options, monkeypatch):
    monkeypatch.setattr(place, "_WINDOW", 16)  # compiling takes longer with each batch of a block
    device = jax.devices()[1]
    arrays = jax.device_put((X, Y), device)
    for there, here in [
        (jdl.ArrayDataset(*arrays, asnumpy=False), (X, Y)),
        (
            jdl.Subset({"y": arrays[1], "x": arrays[0]}, Y[:6:-1]),
            jdl.Subset({"y": Y, "x": X}, Y[:6:-1]),
        ),
    ]:
        expected = list(jdl.DataLoader(here, batch_size=8, shuffle=True, **options))
        with monkeypatch.context() as patched:
            # On the CPU no transfer guard fires, so the way to the host is closed by hand.
            patched.setattr(jdl._sources.arrays.ArraySource, "tree", None)
            batches = list(
                jdl.DataLoader(there, backend, 8, shuffle=True, device=device, **options)
            )
        assert_same_tree(on_host(batches), on_host(expected))
        assert {d for leaf in jax.tree.leaves(batches) for d in leaf.devices()} == {device}
    assert_same_tree(next(jdl.DataLoader(arrays, backend, 2)), (X[:2], Y[:2]))


def test_data_in_pinned_memory():
    device = jax.devices()[0]
    pinned = jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host")
    for here, there in [(pinned, device), (device, pinned)]:
        batch = next(jdl.DataLoader(jax.device_put(X[:4], here), batch_size=4, device=there))
        assert np.asarray(batch).tolist() == X[:4].tolist()
        assert batch.sharding == jax.device_put(X, there).sharding


@pytest.mark.parametrize("array", [np.zeros, jnp.zeros])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "with_info": True},
        {"batch_sampler": jdl.PoissonBatchSampler(64, 0.03, 40), "pad_batches": 4},
    ],
)
def test_few_large_batches_wait_on_the_device(array, options):
    data = array((64, 1 << 18), "float32")  # so a batch has 4 MB
    before = jax.live_arrays()
    next(batches := iter(jdl.DataLoader(data, device=jax.devices()[0], **options)))
    grown = sum(a.nbytes for a in jax.live_arrays()) - sum(a.nbytes for a in before)
    batches.close()
    assert grown <= 33 << 20


@pytest.mark.parametrize("rows", [12, 160], ids=["singly", "in a block"])
def test_a_batch_taken_under_a_trace(rows):
    batches = iter(jdl.DataLoader(Y[:rows], batch_size=4, device="cpu"))
    assert jax.eval_shape(lambda: next(batches) * 2).shape == (4,)
    assert np.concatenate(list(batches)).tolist() == list(range(4, rows))


def test_sharded_data_on_the_device():
    rows = over_devices("data")
    batch = next(
        jdl.DataLoader(jax.device_put(X[:64], rows), batch_size=8, sampler=Y[63::-1], device=rows)
    )
    assert batch.sharding == rows and batch.tolist() == X[63:55:-1].tolist()


@pytest.mark.parametrize("device", ["cpu", over_devices("data")], ids=["one", "eight"])
def test_a_recycled_buffer_never_changes_a_batch(backend, device):
    images = np.arange(240, dtype=np.uint8).repeat(2**18).reshape(240, 512, 512)
    ends, kept = jax.jit(lambda x: jnp.stack([x.min((1, 2)), x.max((1, 2))])), []
    for x, y in jdl.DataLoader(
        (images, Y[:240]), backend, 8, shuffle=True, device=device, prefetch_factor=4
    ):
        kept.append((x if len(kept) % 3 else ends(x), y))  # the latter may still be running
    assert all((np.asarray(ends(x) if x.ndim == 3 else x) == np.asarray(y)).all() for x, y in kept)


def test_microbatches(backend):
    collate = jdl.on_batch(
        lambda b: {**b, "n": 7, "torch": torch.from_numpy(b["x"]), "pair": [b["x"], b["x"]]}
    )
    data = {"x": Y[:3], "name": list("abc")}
    batch = next(
        jdl.DataLoader(data, backend, 4, collate_fn=collate, pad_batches=True, microbatches=2)
    )
    x = np.int32([[0, 1], [2, 0]])
    fields = {
        "x": x,
        "name": [["a", "b"], ["c", "a"]],
        "n": 7,
        "torch": torch.from_numpy(x),
        "pair": [x, x],
    }
    assert_same_tree(
        batch,
        jdl.Batch(
            fields, None, np.array([[0, 1], [2, -1]]), np.array([[True, True], [True, False]])
        ),
    )
    for source in (Y, Items(99)):
        endless = jdl.DataLoader(
            jdl.MixedDataset([source], [1]), backend, 6, microbatches=3, with_info=True
        )
        assert (batch := next(endless)).data.shape == batch.source.shape == (3, 2)
    with pytest.raises(ValueError, match="each microbatch .* has 4 rows"):
        jdl.DataLoader(Y, backend, 8, drop_last=True, microbatches=2, device=over_devices("data"))


def test_accumulating_gives_the_whole_batchs_gradient(backend):
    def summed(weights, batch):
        return jnp.where(batch.mask, (batch.data @ weights - batch.label) ** 2, 0).sum()

    data, weights = (X[:21] / 40, Y[:21]), jnp.ones(2)
    options = {"batch_size": 32, "pad_batches": True}
    parts = next(
        jdl.DataLoader(data, backend, microbatches=4, device=over_devices("data"), **options)
    )
    assert parts.data.sharding == over_devices(None, "data") and parts.data.shape == (4, 8, 2)
    total, _ = jax.lax.scan(
        lambda total, part: (total + jax.grad(summed)(weights, part), None), 0 * weights, parts
    )
    np.testing.assert_allclose(
        total, jax.grad(summed)(weights, next(jdl.DataLoader(data, **options))), 1e-5
    )


def usual_script(make_loader, workers):
    def seed_worker(_):
        random.seed(torch.initial_seed() % 2**32)

    dataset = torch.utils.data.TensorDataset(
        torch.from_numpy(X[:50]) / 99, torch.from_numpy(Y[:50]) / 99
    )
    sampler = torch.utils.data.DistributedSampler(dataset, num_replicas=2, rank=1, seed=3)
    loader = make_loader(
        dataset,
        batch_size=8,
        shuffle=None,
        sampler=sampler,
        num_workers=workers,
        worker_init_fn=seed_worker,
        pin_memory=True,
        persistent_workers=workers > 0,
        prefetch_factor=None,
        in_order=True,
    )
    weights = torch.zeros(2, requires_grad=True)
    assert loader.batch_sampler is None or loader.batch_sampler.sampler is sampler
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            ((torch.as_tensor(x) @ weights - torch.as_tensor(y).float()) ** 2).mean().backward()
            weights.data -= 0.1 * weights.grad
    return weights.tolist(), len(loader), len(loader.dataset), len(loader.sampler)


@pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:worker_init_fn")
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_usual_torch_script(backend, workers):
    ours = usual_script(lambda data, **options: jdl.DataLoader(data, backend, **options), workers)
    assert ours == usual_script(torch.utils.data.DataLoader, 0)


@pytest.mark.parametrize(
    "option",
    [
        {"in_order": False},
        {"pin_memory": True},
        {"persistent_workers": True},
        {"worker_init_fn": print},
    ],
)
def test_what_can_have_no_effect_is_warned_about(backend, option, recwarn):
    assert rows_of(jdl.DataLoader(Y[:2], backend, **option)) == [[0], [1]]
    assert [*option][0] in str(recwarn.pop(UserWarning).message)
    jdl.DataLoader(Y, backend, in_order=True, pin_memory=False, persistent_workers=False)
    assert not recwarn


def test_items_that_are_batches_already(backend):
    seen = Rows(9, lambda item: repr(item))
    items = [[1, 2], slice(3), "key", (0, 1)]
    assert list(jdl.DataLoader(seen, backend, None, sampler=items)) == list(map(repr, items))
    sampler = torch.utils.data.BatchSampler(range(3), 2, False)
    tensors = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    for dataset in (tensors, (X, Y)):
        loader = jdl.DataLoader(dataset, backend, None, sampler=sampler)
        assert len(loader) == 2 and loader.batch_size is loader.batch_sampler is None
        assert_same_tree(list(loader), [(X[:2], Y[:2]), (X[2:3], Y[2:3])])
    assert whole(Y[:2], backend).tolist() == [0, 1] and list(
        jdl.DataLoader([Y[:2], Y[:3]], backend, None, collate_fn=len)
    ) == [2, 3]
    stream = Items(5, lambda i: Y[:i])
    shard = jdl.DataLoader(
        stream, backend, None, drop_last=True, num_shards=2, shard_index=1, device="cpu"
    )
    assert rows_of(shard) == [[0], [0, 1, 2]]
