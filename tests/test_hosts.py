"""Two real processes under jax.distributed. This file is also the program that each one runs."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_dataloader as jdl
from tests.support import Rows, python


def test_global_arrays():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        outputs = list(
            pool.map(lambda i: python("-m", "tests.test_hosts", address, i, timeout=120), range(2))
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
