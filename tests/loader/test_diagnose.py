import time

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jax_dataloader as jdl
from tests.support import Items, Rows, rows_of


def test_slow_reads(backend):
    report = jdl.diagnose(jdl.DataLoader(Rows(42, lambda i: time.sleep(0.002) or i), backend, 4))
    assert (
        list(report.seconds) == ["plan", "read", "collate", "place"]
        and report.seconds["read"] >= 42 * 0.002
    )
    assert 0 < report.samples_per_second <= 500 and report.padding is None
    assert report.shapes == {(("", (4,)),): 10, (("", (2,)),): 1}
    assert "num_workers" in str(report) and "pad_batches" in str(report)


def test_padding():
    documents = [[1], [1, 2, 3], [1, 2]]
    for collate in (jdl.PadCollate(buckets=[4]), jdl.CausalLMCollate(50256, buckets=[4])):
        assert (
            jdl.diagnose(jdl.DataLoader(documents, batch_size=3, collate_fn=collate)).padding == 0.5
        )
        assert (
            jdl.diagnose(
                jdl.DataLoader(documents, batch_size=6, collate_fn=collate, pad_batches=True)
            ).padding
            == 0.75
        )
    assert jdl.diagnose(jdl.DataLoader(jdl.PackedDataset(documents, 8, 50256))).padding == 0.25


def test_a_good_loader_gets_no_advice():
    assert (
        jdl.diagnose(jdl.DataLoader(np.ones((64, 2)), batch_size=8, device="cpu"), steps=3).advice
        == []
    )


def test_the_loader_does_not_move():
    def make():
        sampler = torch.utils.data.RandomSampler(
            range(9), generator=torch.Generator().manual_seed(0)
        )
        return jdl.DataLoader(np.arange(9), batch_size=2, sampler=sampler)

    loader = make()
    jdl.diagnose(loader)
    assert loader.state_dict() == make().state_dict() and rows_of(loader) == rows_of(make())


def test_streams():
    assert jdl.diagnose(jdl.DataLoader(Items(10**9), batch_size=2), steps=7).steps == 7
    loader = jdl.DataLoader(iter([1, 2]))
    with pytest.raises(ValueError, match="only once"):
        jdl.diagnose(loader)
    assert rows_of(loader) == [[1], [2]]


def test_a_samplers_own_length_decides_whether_rows_vary(backend):
    sampler = jdl.WeightedSampler(np.ones(41), 20)
    assert jdl.diagnose(jdl.DataLoader(np.arange(41), backend, 5, sampler=sampler)).advice == []
    last = jdl.DataLoader(np.arange(1010), backend, 10, num_shards=2, shard_index=1)
    assert "number of rows varies" in str(jdl.diagnose(last, steps=3))  # its last batch is empty


def test_advice_on_feeding_the_device():
    small = np.ones((4000, 2), np.float32)
    assert "device=" in str(jdl.diagnose(jdl.DataLoader(small, batch_size=2)))
    (advice,) = jdl.diagnose(jdl.DataLoader(small, batch_size=2, device="cpu")).advice
    assert "microbatches=64" in advice
    assert "gather them there" in str(jdl.diagnose(jdl.DataLoader(jnp.ones(8), batch_size=2)))


def test_a_chain_in_processes():
    chain = jdl.as_dataset(Rows(50, lambda i: [1, 2, 3])).filter(len).pack(4, 50256).repeat()
    with jdl.DataLoader(chain, batch_size=2, num_workers=1, worker_type="process") as loader:
        report = jdl.diagnose(loader, steps=5)
        assert (report.steps, report.padding, loader.step) == (5, 0.25, 0)


def test_cores():
    slow = jdl.diagnose(jdl.DataLoader(Rows(40, lambda _: sum(range(10**6))), batch_size=10))
    assert slow.cores > 10 and slow.cores_needed(0.01) >= 3 and slow.cores_needed(60) == 1
    assert f"can use: about {slow.cores}" in str(slow)
    assert jdl.diagnose(jdl.DataLoader(np.arange(400), batch_size=10)).cores == 1
    sleeping = Rows(64, lambda i: time.sleep(0.02) or i)
    report = jdl.diagnose(jdl.DataLoader(sleeping, "jax", 8, num_workers=8, worker_type="thread"))
    assert report.cores_needed(0.02) == 1 and report.samples_per_second <= 400
    filtered = jdl.as_dataset(range(128)).filter(lambda _: sum(range(100_000)))
    assert jdl.diagnose(jdl.DataLoader(filtered, batch_size=64)).cores > 5
