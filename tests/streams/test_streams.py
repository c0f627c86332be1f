import itertools

import datasets
import numpy as np
import pytest
import tensorflow as tf

import jax_dataloader as jdl
from tests.support import Items, assert_same_tree, python, rows_of, whole


def test_tf_data_lengths(backend):
    known = tf.data.Dataset.range(10).map(lambda i: {"i": i, "name": tf.strings.as_string(i)})
    assert len(jdl.DataLoader(known, backend, 4)) == 3
    unknown = jdl.DataLoader(known.filter(lambda row: True), backend, 4, shuffle=True)
    endless = jdl.DataLoader(known.repeat(), backend, 4, shuffle=True, shuffle_buffer=50)
    assert sorted(i for batch in unknown for i in batch["i"]) == list(range(10))
    for loader in (unknown, endless):
        batch = next(loader)
        assert batch["name"] == [b"%d" % i for i in batch["i"]]
        with pytest.raises(TypeError, match="len"):
            len(loader)


def test_the_shuffle_buffer_is_bounded(backend):
    counter = itertools.count()
    loader = jdl.DataLoader(counter, backend, 10, shuffle=True, shuffle_buffer=100)
    rows = np.concatenate(list(itertools.islice(loader, 100)))
    assert len(set(rows)) == 1000 and next(counter) <= 1100 and (np.diff(rows) < 0).mean() > 0.4


def test_one_order_for_every_kind_of_stream(backend):
    options = {"batch_size": 7, "shuffle": True, "shuffle_buffer": 22}
    expected = list(jdl.DataLoader(Items(100, lambda i: {"i": i}), **options))
    table = datasets.Dataset.from_dict({"i": range(100)})
    for stream in (
        tf.data.Dataset.range(100).map(lambda i: {"i": i}),
        table.to_iterable_dataset(1),
    ):
        assert_same_tree(list(jdl.DataLoader(stream, backend, **options)), expected)


def test_a_one_shot_stream_is_not_silently_empty(backend):
    class Wrapper:
        def __init__(self):
            self.items = iter(range(3))

        def __iter__(self):
            yield from self.items

    for stream in ((i for i in range(3)), Wrapper()):
        loader = jdl.DataLoader(stream, backend, 2)
        assert rows_of(loader) == [[0, 1], [2]]
        with pytest.raises(RuntimeError, match="only once"):
            list(loader)


def test_a_streams_error_comes_after_its_batches(backend):
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(
            jdl.DataLoader(
                Items(9, lambda i: i + 0 // (i - 5)),
                backend,
                2,
                num_workers=2,
                worker_type="thread",
            )
        )
    assert rows_of(seen) == [[0, 1], [2, 3]]


def test_collates_filler_and_devices(backend):
    rows = [[1, 2], [3, 4], [5]]
    table = datasets.Dataset.from_dict({"input_ids": rows})
    spec = tf.TensorSpec([None], tf.int64)
    for stream in (
        iter(rows),
        table.to_iterable_dataset(),
        tf.data.Dataset.from_generator(lambda: rows, output_signature=spec),
    ):
        _, last = jdl.DataLoader(
            stream,
            backend,
            2,
            collate_fn=jdl.CausalLMCollate(9, buckets=[2]),
            pad_batches=True,
            device="cpu",
        )
        assert (
            last.label.tolist() == [[9, -100], [-100, -100]]
            and last.mask.tolist() == [True, False]
            and last.index is None
        )


def test_hugging_face_streams(backend, tmp_path):
    table = datasets.Dataset.from_dict({"x": [[1, 2], [3, 4]], "w": np.float32([1, 2])})
    table.to_parquet(tmp_path / "a.parquet")
    stream = datasets.IterableDataset.from_parquet(str(tmp_path / "a.parquet"))
    lists = [np.array([1, 2]), np.array([3, 4])]
    assert_same_tree(whole(stream, backend), {"x": lists, "w": np.float32([1, 2])})
    mapped = stream.map(lambda row: {"w": row["w"] * 2})
    assert_same_tree(whole(mapped, backend), {"x": lists, "w": np.array([2.0, 4])})
    for each in (stream, mapped, stream.with_format("torch")):
        assert_same_tree(whole(each, backend, collate_fn=jdl.on_samples(list)), list(each))


def test_a_hugging_face_stream_is_told_the_epoch(backend):
    stream = (
        datasets.Dataset.from_dict({"i": range(40)})
        .to_iterable_dataset(4)
        .shuffle(seed=0, buffer_size=8)
    )
    loader = jdl.DataLoader(stream, backend, 40)
    orders = [batch["i"].tolist() for _ in range(2) for batch in loader]
    assert stream.epoch == 0
    stream.set_epoch(1)
    assert orders[0] != orders[1] == [row["i"] for row in stream]


@pytest.mark.slow
def test_ray():
    script = """
import os
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # the latter: loopback only
import numpy as np, ray, jax_dataloader as jdl
from tests.support import BACKENDS, assert_same_tree
ray.init(address="local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=2, object_store_memory=10**8)
try:
    data = ray.data.range(10, override_num_blocks=3).map(lambda row: {**row, "x": np.full((2, 2), row["id"], np.int8)})
    parts = np.split(np.arange(10), [4, 8])
    expected = [{"id": ids, "x": ids.astype(np.int8).repeat(4).reshape(-1, 2, 2)} for ids in parts]
    for backend in BACKENDS:
        assert_same_tree(list(jdl.DataLoader(data, backend, 4)), expected)
    shuffled = jdl.DataLoader(data, batch_size=4, shuffle=True, num_workers=2)
    assert sorted(i for batch in shuffled for i in batch["id"]) == list(range(10))
    assert not data.context.execution_options.preserve_order
finally:
    ray.shutdown()
print("done")
"""
    assert "done" in python("-c", script)


def test_lanes_repeat_a_filtered_stream_whose_first_pass_leaves_one_empty():
    dataset = jdl.as_dataset(Items(400, int)).filter(lambda row: row % 4 > 0).repeat()
    alone = jdl.DataLoader(dataset, batch_size=24, num_lanes=4)
    hosts = [jdl.DataLoader(dataset, batch_size=6, num_shards=4, shard_index=n) for n in range(4)]
    for _ in range(3):
        assert next(alone).tolist() == [row for host in hosts for row in next(host).tolist()]
