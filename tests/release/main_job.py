"""Run by test_installs.py, in an environment that has the package and only the files extra."""

import importlib.util
import os

import fsspec
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jax_dataloader as jdl

jax.config.update("jax_num_cpu_devices", 2)
assert "site-packages" in jdl.__file__ and not importlib.util.find_spec("torch")

x = np.random.default_rng(0).normal(size=(203, 3))
rows = jax.sharding.NamedSharding(
    jax.sharding.Mesh(jax.devices(), "data"), jax.sharding.PartitionSpec("data")
)
options = {"batch_size": 16, "shuffle": True, "pad_batches": True, "device": rows}
collate = jdl.on_batch(lambda batch: (batch, batch @ [1, 2, 3]))


@jax.jit
def step(weights, batch):
    return weights - 0.2 * jax.grad(
        lambda w: ((batch.data @ w - batch.label) ** 2).mean(where=batch.mask)
    )(weights)


weights = np.zeros(3, np.float32)
with jdl.DataLoader(
    x, collate_fn=collate, num_workers=1, worker_type="process", **options
) as loader:
    for batch in (*loader, *loader):
        weights = step(weights, batch).block_until_ready()
    loader.load_state_dict(loader.state_dict())
np.testing.assert_allclose(weights, [1, 2, 3], atol=0.01)

os.mkdir("tables")
for part in range(3):
    pq.write_table(pa.table({"n": np.arange(100) + 100 * part}), f"tables/{part}.parquet", 10)
tables = jdl.DataLoader(jdl.FileDataset("tables"), batch_size=4, shuffle=True, device="cpu")
assert sorted(n for batch in tables for n in batch["n"].tolist()) == list(range(300))
with fsspec.open("lines.jsonl.zst", "wt", compression="infer") as file:
    file.write("1\n2\n")
assert list(jdl.FileDataset("lines.jsonl.zst")) == [1, 2]
for data in (np.arange(200), jax.device_put(np.arange(200))):
    assert [int(batch[0]) for batch in jdl.DataLoader(data, device="cpu")] == list(range(200))

jdl.as_dataset([{"input_ids": [1, 2, 3], "x": x[:2]}, {"input_ids": [4, 5], "x": x[:3]}]).save(
    "saved"
)
assert jdl.FileDataset("saved")[1]["x"].tolist() == x[:3].tolist()
assert jdl.TokenDataset("saved", 4)[0]["targets"].tolist() == [2, 3, 4, 5]
fsspec.filesystem("memory").put("saved", "/saved", recursive=True)
assert jdl.TokenDataset("memory://saved", 2, cache="cache")[1]["inputs"].tolist() == [3, 4]

packed = jdl.PackedDataset([[1, 2], [3]], 4, pad_token_id=9)
assert next(jdl.DataLoader(packed))["targets"].tolist() == [[2, 9, 9, -100]]
for dataset in (np.arange(20), range(10**12)):
    print(next(jdl.DataLoader(dataset, batch_size=8, shuffle=True, generator=7)).tolist())
print(
    next(
        jdl.DataLoader(range(20), batch_sampler=jdl.PoissonBatchSampler(20, 0.3), generator=7)
    ).tolist()
)
for backend in ("pytorch", "tensorflow"):
    try:
        jdl.DataLoader(x, backend)
    except ModuleNotFoundError as error:
        print(error)
