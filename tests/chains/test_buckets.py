"""Buckets on data whose lengths aren't known ahead."""

import json
import subprocess
import sys

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.chains.bucketed import PAD, rows, sampler
from tests.support import (
    BACKENDS,
    ROOT,
    Items,
    assert_same_tree,
    first,
    free_address,
    saved,
    trained,
)


def hosts(dataset, count, backend="jax", **options):
    options = {"collate_fn": PAD, "pad_batches": True, "num_shards": count, **options}
    return [
        jdl.DataLoader(dataset, backend, batch_sampler=sampler(count), shard_index=i, **options)
        for i in range(count)
    ]


def ids(step):
    return sorted(i for batch in step for i in batch.data["id"][batch.mask].tolist())


@pytest.mark.parametrize("kind", ["list", "filter", "stream"])
def test_finite_data_gives_each_row_once_in_full_batches(kind, backend):
    data = rows(5000)
    dataset = {
        "list": data,
        "filter": jdl.as_dataset(data).filter(len),
        "stream": Items(5000, data.__getitem__),
    }[kind]
    steps = list(zip(*hosts(dataset, 2, backend), strict=True))
    assert sorted(i for step in steps for i in ids(step)) == list(range(5000))
    for one, other in steps:
        assert (
            one.data["tokens"].shape
            == other.data["tokens"].shape
            == (256 // one.bucket_key, one.bucket_key)
        )
    assert sum(one.pad + other.pad > 0 for one, other in steps) <= 1
    assert sum(b.data["tokens"][b.mask].sum() for step in steps for b in step) > 0.65 * 512 * len(
        steps
    )


@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "backend"), [(1, 4, BACKENDS[0]), (4, 2, BACKENDS[-1])]
)
def test_resume_on_another_number_of_hosts(endless, before, after, backend):
    dataset = jdl.as_dataset(rows(3000)).filter(lambda _: jdl.get_rng().random() < 0.9)
    options = {"num_lanes": 4} if endless else {}
    dataset = jdl.MixedDataset([dataset, rows(99, 5000, 20)], [3, 1]) if endless else dataset

    def take(loaders, count):
        return [
            (step[0].bucket_key, ids(step))
            for step in zip(*(trained(each, count) for each in loaders))
        ]

    unbroken = take(hosts(dataset, 1, **options), 55)
    old, new = hosts(dataset, before, backend, num_workers=2, **options), hosts(dataset, after)
    assert take(old, 25) == unbroken[:25]
    for each in new:
        each.load_state_dict([saved(one) for one in old])
    assert take(new, 30) == unbroken[25:]


def test_lanes_lose_no_row_when_the_lengths_drift():
    data = rows(6000, scale=3) + [{"id": 6000 + i, "tokens": [1] * 30} for i in range(600)]
    options = {"num_lanes": 2, "pad_batches": True, "collate_fn": PAD}
    loader = jdl.DataLoader(
        jdl.as_dataset(data).repeat(), batch_sampler=sampler(shuffle=False), **options
    )
    seen = set()
    with pytest.warns(UserWarning, match="filler"):
        while len(seen) < len(data):
            batch = next(loader)
            assert batch.data["tokens"].shape == (512 // batch.bucket_key, batch.bucket_key)
            seen.update(ids([batch]))
    assert loader.step < 3000


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("filtered", [False, True])
def test_a_schedule_stays_efficient(filtered):
    short = jdl.as_dataset(rows(999, 0, 3))
    sources = [short.filter(len) if filtered else short, rows(999, 1000, 20)]
    mixture = jdl.MixedDataset(sources, [(0, [1, 0]), (4000, [0, 1])])
    (loader,) = hosts(mixture, 1, num_lanes=2)
    late = first(loader, 400)[200:]
    assert sum(batch.pad for batch in late) < 0.1 * sum(len(batch.mask) for batch in late)
    assert 0 < jdl.diagnose(loader, 30).filler < 0.2


@pytest.mark.parametrize("workers", [None, "thread", "process"])
def test_other_fields_are_mapped_only_when_their_batch_is_read(workers, tmp_path):
    def decode(seconds):
        (tmp_path / str(seconds)).touch()
        return np.ones(int(seconds * 10))

    seconds = np.random.default_rng(0).uniform(0.1, 2.5, 3000)
    speech = jdl.as_dataset({"seconds": seconds, "audio": seconds}).map(decode, field="audio")
    buckets = jdl.BucketBatchSampler("seconds", 8, boundaries=[0.5, 1.5, 2.5])
    collate = jdl.PadCollate(shapes={"audio": ([5, 15, 25],)})
    options = {"num_workers": 1, "worker_type": workers} if workers else {}
    with jdl.DataLoader(
        speech, batch_sampler=buckets, collate_fn=collate, with_info=True, **options
    ) as loader:
        batch = next(loader)
    assert batch.data["audio"].shape == (8, 10 * batch.bucket_key)
    assert len(list(tmp_path.iterdir())) <= 32


def test_a_function_of_the_row_and_a_map_that_runs_once():
    calls = []
    dataset = jdl.as_dataset(range(1, 31)).map(lambda n: calls.append(n) or [0] * n)
    loader = jdl.DataLoader(dataset, batch_sampler=sampler(by=len), collate_fn=PAD)
    assert sum(map(len, loader)) == len(calls) == 30


def test_refusals():
    long = [{"tokens": [1] * n} for n in (3, 40)]
    with pytest.raises(ValueError, match="row 1 is 40, but boundaries end at 32"):
        list(jdl.DataLoader(long, batch_sampler=sampler()))
    with pytest.warns(UserWarning, match="Skipped row 1"):
        (batch,) = jdl.DataLoader(long, batch_sampler=sampler(), on_error="skip")
    assert_same_tree(batch, {"tokens": np.ones((1, 3), int)})
    with pytest.raises(ValueError, match="no field 'text'.*tokens"):
        list(jdl.DataLoader(long, batch_sampler=sampler(by="text")))
    with pytest.raises(ValueError, match="pad_batches=True"):
        jdl.DataLoader(jdl.as_dataset(long).repeat(), batch_sampler=sampler(), num_lanes=2)
    with pytest.raises(ValueError, match="boundaries="):
        jdl.BucketBatchSampler("tokens", 8)
    with pytest.raises(TypeError, match="no len"):
        len(jdl.DataLoader(long, batch_sampler=sampler()))


HOST = """
import sys, jax, numpy as np, jax_dataloader as jdl
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tests.chains.bucketed import BOUNDARIES, PAD, rows, sampler
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
device = NamedSharding(Mesh(np.array(jax.devices()), "rows"), PartitionSpec("rows"))
mixture = jdl.MixedDataset([jdl.as_dataset(rows(999)).filter(len), rows(99, 5000, 20)], [3, 1])
traces = []
step = jax.jit(lambda batch: traces.append(1) or (batch.data["tokens"].sum(1) * batch.mask).sum())
loader = jdl.DataLoader(mixture, batch_sampler=sampler(2), collate_fn=PAD, pad_batches=True, device=device)
total = sum(int(step(next(loader))) for _ in range(100))
ragged = [{"audio": [1] * n, "text": [1] * n} for n in (1, 2, 3, 4)]
collate = jdl.PadCollate(buckets=[4], fields="audio")
try:
    next(jdl.DataLoader(ragged, batch_size=2, drop_last=True, collate_fn=collate, device=device))
except ValueError as error:
    print(len(traces), total, "'text'" in str(error))
"""


@pytest.mark.slow
def test_on_real_hosts_each_boundary_compiles_once():
    command = [sys.executable, "-c", HOST, free_address()]
    started = [
        subprocess.Popen([*command, n], cwd=ROOT, stdout=subprocess.PIPE, text=True) for n in "01"
    ]
    try:
        (line,) = {host.communicate(timeout=120)[0].splitlines()[-1] for host in started}
    finally:
        for host in started:
            host.kill()
    traces, total, refused = line.split()
    assert (traces, refused) == ("4", "True") and int(total) > 0.6 * 512 * 100


def unshuffled(length, backend="jax"):
    buckets = jdl.BucketBatchSampler(length, 4, boundaries=[4], shuffle=False)
    return jdl.DataLoader(np.arange(10), backend, batch_sampler=buckets, generator=1)


@pytest.mark.parametrize("length", [lambda row: 3, [3] * 10])
def test_an_unshuffled_bucket_comes_in_order(length, backend):
    loader, resumed = unshuffled(length, backend), unshuffled(length, backend)
    assert next(loader).tolist() == [0, 1, 2, 3]
    resumed.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in resumed] == [[4, 5, 6, 7], [8, 9]]


def test_an_epoch_that_began_backwards_ends_so():
    state = json.loads((ROOT / "tests/fixtures/unshuffled_buckets_state.json").read_text())
    loader = unshuffled(lambda row: 3)
    loader.load_state_dict(state)  # of 0.4.0, after the batch [8, 9]
    assert [batch.tolist() for batch in loader] == [[4, 5, 6, 7], [0, 1, 2, 3]]
    assert np.concatenate(list(loader)).tolist() == list(range(10))
