"""Two real processes under jax.distributed. This file is also the program that each one runs."""

import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_dataloader as jdl
from tests.support import Rows, first, free_address, python


@pytest.mark.slow
def test_global_arrays():
    address = free_address()
    with ThreadPoolExecutor() as pool:
        outputs = list(
            pool.map(
                lambda i: python("-m", "tests.loader.test_hosts", address, i, timeout=120), range(2)
            )
        )
    assert "read [0, 1, 2, 3, 8, 9, 10]" in outputs[0] and "read [4, 5, 6, 7]" in outputs[1]


def host(address, number):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = Mesh(np.array(jax.devices()), "data")
    rows, replicated = (
        NamedSharding(mesh, PartitionSpec("data")),
        NamedSharding(mesh, PartitionSpec()),
    )
    gather = jax.jit(lambda batch: batch, out_shardings=replicated)

    def real_rows(dataset, **options):
        batches = map(gather, jdl.DataLoader(dataset, device=rows, **options))
        return [np.asarray(batch.data)[np.asarray(batch.mask)].tolist() for batch in batches]

    read = []
    dataset = Rows(11, lambda i: read.append(i) or i)
    assert real_rows(dataset, batch_size=4, pad_batches=True) == [list(range(8)), [8, 9, 10]]
    print("read", sorted(set(read) - {0} if number else set(read)))  # an empty slice probes row 0

    poisson = {"batch_sampler": jdl.PoissonBatchSampler(11, 0.3, 10), "generator": 1}
    assert real_rows(dataset, pad_batches=2, **poisson) == [
        b.tolist() for b in jdl.DataLoader(dataset, **poisson)
    ]

    documents = [[1] * n for n in (1, 1, 5, 2, 6)]
    sampler = jdl.BucketBatchSampler(map(len, documents), 2, num_buckets=2)
    buckets = {"batch_sampler": sampler, "pad_batches": True}
    batches = real_rows(documents, collate_fn=jdl.PadCollate(buckets=sampler.boundaries), **buckets)
    assert sorted(map(np.shape, batches)) == [(2, 6), (3, 2)]

    # Hosts that hold the same rows, as in model parallelism, are one shard.
    assert np.asarray(
        next(jdl.DataLoader(dataset, batch_size=4, drop_last=True, device=replicated))
    ).tolist() == [0, 1, 2, 3]

    parts = next(
        jdl.DataLoader(dataset, batch_size=4, pad_batches=True, microbatches=2, device=rows)
    )
    assert parts.data.sharding.spec == PartitionSpec(None, "data")
    assert np.asarray(gather(parts).data).tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]

    with pytest.raises(ValueError, match="'total' would have to be equal on every host"):
        total = jdl.on_batch(lambda x: {"x": x, "total": x.sum()})
        next(jdl.DataLoader(dataset, batch_size=4, drop_last=True, collate_fn=total, device=rows))

    chain = jdl.MixedDataset([jdl.as_dataset(range(999)).filter(lambda n: n % 3), [-1]], [3, 1])
    both = jdl.DataLoader(chain, batch_size=4, shuffle=True, device=rows)
    first(both, 5)
    (alone := jdl.DataLoader(chain, batch_size=8, shuffle=True)).load_state_dict(
        both.state_dict(all_shards=True)
    )
    for batch in first(alone, 5):
        assert np.asarray(gather(next(both))).tolist() == batch.tolist()

    for options, message in [
        ({"batch_size": 4}, "pad_batches"),
        ({"collate_fn": jdl.PadCollate(), **buckets}, "same width"),
        ({"batch_sampler": poisson["batch_sampler"], "pad_batches": 2}, "generator="),
        (
            {"batch_size": 4, "drop_last": True, "num_shards": 3, "shard_index": 0},
            "Omit num_shards",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            jdl.DataLoader(
                documents if "collate_fn" in options else dataset, device=rows, **options
            )


if __name__ == "__main__":
    host(sys.argv[1], int(sys.argv[2]))
