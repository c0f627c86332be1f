"""What workers and devices inherit from the program, share with it, and leave behind."""

import copy
import dataclasses
import gc
import os
import random
import sqlite3
import threading
import time
import weakref

import jax
import numpy as np
import psutil
import pytest
import torch

import jax_dataloader as jdl
from tests.support import (
    Rows,
    assert_same_tree,
    count_calls,
    eventually,
    python,
    rows_of,
    whole,
)
from tests.workers.rows import Trainer, large_in_jax

PROCESS = {"num_workers": 1, "worker_type": "process"}


def our_threads():
    return {
        t for t in threading.enumerate() if t.name.startswith("jdl-") and "gather" not in t.name
    }


@pytest.mark.parametrize(
    "options", [{}, {"device": "cpu"}, {"num_workers": 1, "worker_type": "thread"}]
)
def test_x64_by_context(backend, options):
    with jax.enable_x64():
        collate = jdl.on_samples(lambda samples: large_in_jax(0)[0] + samples[0][0] * 0)
        assert (
            int(whole(Rows(1, large_in_jax), backend, collate_fn=collate, **options)) == 2**40 + 1
        )
        assert whole(np.array([2**40 + 1]), backend, device="cpu").tolist() == [2**40 + 1]


def test_jax_settings_reach_processes():
    with jdl.DataLoader(Rows(1, large_in_jax), "jax", **PROCESS) as loader:
        with jax.enable_x64():
            assert_same_tree(next(iter(loader)), (np.array([2**40 + 1]), ["cpu"]))
        assert next(iter(loader))[0].dtype == np.int32
        jax.config.update("jax_enable_x64", True)
        try:
            assert next(iter(loader))[0].tolist() == [2**40 + 1]
        finally:
            jax.config.update("jax_enable_x64", False)


def make_seed_worker():
    def seed_worker(_):
        seed = torch.initial_seed() % 2**32
        np.random.seed(seed)
        random.seed(seed)

    return seed_worker


@pytest.mark.start_method("forkserver")
def test_torchs_seed_worker_recipe_in_processes():
    def draws(epoch=0, **options):
        dataset, init = Rows(2, lambda _: np.random.rand()), make_seed_worker()
        with jdl.DataLoader(dataset, "jax", worker_init_fn=init, **PROCESS, **options) as loader:
            loader.set_epoch(epoch)
            return [float(next(iter(loader))[0]) for _ in range(2)]

    runs = [draws(), draws(generator=1), draws(epoch=1), draws(num_shards=2, shard_index=1)]
    assert len({draw for run in runs for draw in run}) == 8 and draws() == runs[0]


@pytest.mark.start_method("forkserver")
def test_seeded_processes_draw_the_same_however_soon_an_epoch_is_left():
    def draw_after_leaving(seconds):
        dataset, init = Rows(9, lambda _: time.sleep(0.1) or np.random.rand()), make_seed_worker()
        with jdl.DataLoader(dataset, "jax", worker_init_fn=init, **PROCESS) as loader:
            for _ in loader:
                time.sleep(seconds)
                break
            return float(next(iter(loader))[0])

    assert draw_after_leaving(0) == draw_after_leaving(0.6)


def test_reseeding_from_threads_is_warned_about():
    random.random(), np.random.random()  # an earlier test may have left them at that very seed
    with pytest.warns(UserWarning, match="seeded the global generator of random and NumPy"):
        list(jdl.DataLoader([0, 1], num_workers=1, worker_init_fn=make_seed_worker()))


class Changing(Rows):
    def __init__(self):
        self.size, self.epoch, self.scale = 1, 0, torch.ones(100_000).share_memory_()

    def __getitem__(self, _):
        return self.epoch, self.scale[777], os.getpid()


@pytest.mark.start_method("forkserver")
def test_persistent_processes_follow_the_dataset():
    dataset = Changing()
    with jdl.DataLoader(dataset, "jax", **PROCESS) as loader:
        worker = next(iter(loader))[2].item()
        assert rows_of(next(iter(loader))) == [[0], [1], [worker]]
        dataset.epoch = 3
        assert rows_of(next(iter(loader))) == [[3], [1], [worker]]
        dataset.scale[777] = 5
        assert rows_of(next(iter(loader))) == [[3], [5], [worker]]


@pytest.mark.start_method("forkserver")
@pytest.mark.parametrize("kind", ["mapped windows", "windows", "tensor"])
def test_processes_share_large_data(kind, tmp_path):
    if kind == "tensor":
        data = torch.ones(30_000, 1000)
    else:
        flat = (
            np.ones(30_000, np.float32)
            if kind == "windows"
            else np.memmap(tmp_path / "x", np.float32, "w+", shape=30_000)
        )
        data = np.lib.stride_tricks.sliding_window_view(flat, 1000)

    def private_memory(dataset):
        collate = jdl.on_batch(lambda batch: (batch, os.getpid()))
        with jdl.DataLoader(dataset, collate_fn=collate, **PROCESS) as loader:
            batch, worker = next(loader)
            assert batch.tolist() == dataset[:1].tolist()
            memory = psutil.Process(worker).memory_info()
            files = [f"/proc/{worker}/fd/{fd}" for fd in os.listdir(f"/proc/{worker}/fd")]
            sent = sum(os.stat(f).st_blocks * 512 for f in files if "memfd" in os.readlink(f))
            return np.array([memory.rss - memory.shared, sent])

    private, sent = private_memory(data) - private_memory(data[:2] + 0)
    assert private < 30e6 and (kind == "tensor" or sent < 1e6)


@pytest.mark.slow
def test_never_two_readers_of_one_handle(backend):
    reading, overlaps = threading.Lock(), []

    def read(i):
        overlaps.append(reading.locked())
        with reading:
            time.sleep(1.2 * (len(overlaps) == 2))
        return i

    loader = jdl.DataLoader(Rows(3, read), backend, device="cpu")
    next(kept := iter(loader))
    next(iter(loader))
    assert not reading.locked()
    assert len(list(loader)) == 3 and len(list(kept)) == 2 and not any(overlaps)


def test_sqlite_is_read_on_the_calling_thread(backend):
    connection = sqlite3.connect(":memory:")
    dataset = Rows(3, lambda i: connection.execute("select ? * 2", (i,)).fetchone()[0])
    assert whole(dataset, backend, collate_fn=sum) == 6


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("kind", ["thread", "process"])
def test_an_object_whose_method_collates(kind, device):
    before, trainer = our_threads(), Trainer("jax", num_workers=2, worker_type=kind, device=device)
    assert next(trainer.loader).tolist() == [0, 2]
    alive = weakref.ref(trainer)
    del trainer
    eventually(lambda: gc.collect() >= 0 and alive() is None and our_threads() <= before)


@pytest.mark.parametrize(
    "options", [{}, {"device": jax.devices()[0]}, {"num_workers": 1, "worker_type": "thread"}]
)
def test_a_started_loader_can_be_copied(backend, options):
    loader = jdl.DataLoader(np.arange(8), backend, 2, sampler=range(8), **options)
    next(loader)
    assert next(copy.deepcopy(loader)).tolist() == next(loader).tolist() == [2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["'jax', worker_type='thread'", "'jax', worker_type='process'"])
def test_a_forked_child(workers):
    script = f"""
import os, sys, jax_dataloader as jdl
loader = jdl.DataLoader(range(40), {workers}, num_workers=1)
list(loader), next(batches := iter(loader)), list(loader)
if not os.fork():
    try:
        list(batches)
    except RuntimeError as error:
        print("fork" in str(error), flush=True)
    del batches
    if "thread" in {workers!r}:
        assert len(list(loader)) == 40
    loader.close()
    os._exit(0)
print(os.wait()[1], len(list(batches)), len(list(loader)))
"""
    assert python("-c", script, timeout=60) == "True\n0 39 40\n"


def test_close_ends_every_thread(backend):
    before = our_threads()
    loader = jdl.DataLoader(Rows(99), backend, device="cpu", num_workers=2, worker_type="thread")
    next(batches := iter(loader))
    loader.close()
    assert our_threads() <= before
    with pytest.raises(RuntimeError, match="closed"):
        list(batches)


@pytest.mark.slow
def test_training_in_a_thread_that_outlives_the_main_one():
    script = """
import threading, jax, numpy as np, jax_dataloader as jdl
def train():
    threading.main_thread().join()
    for options in ({}, {"num_workers": 2}, {"device": "cpu"}):
        print(sum(int(b.sum()) for b in jdl.DataLoader(np.ones((4, 2**21), np.uint8), batch_size=2, **options)))
jax.numpy.ones(1).sum()
threading.Thread(target=train).start()
"""
    assert python("-c", script).split() == [str(2**23)] * 3


@jax.tree_util.register_pytree_node_class
class Graph:
    def __init__(self, nodes, size):
        self.nodes, self.size = nodes, size

    def tree_flatten(self):
        return (self.nodes,), self.size

    @classmethod
    def tree_unflatten(cls, size, leaves):
        return cls(*leaves, size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Sized:
    x: object
    size: int = dataclasses.field(metadata={"static": True})


def test_placed_batches_go_into_jit(backend, tokenizer):
    @jdl.on_batch
    def collate(x):
        encoded = tokenizer(["a b", "c d"], return_tensors="np")
        return Graph(x, 2), Sized(x, 2), encoded, x.astype(">f8")

    batch = whole(np.array([1, 2], ">i4"), backend, collate_fn=collate, device="cpu")
    graph, sized, encoded, floats = jax.jit(lambda same: same)(batch)
    assert isinstance(batch[0].nodes, jax.Array) and graph.nodes.tolist() == floats.tolist() == [
        1,
        2,
    ]
    assert type(sized.size) is int and encoded.input_ids.tolist() == [[64, 275], [66, 288]]
    assert isinstance(batch[2], type(tokenizer("a")))


def test_an_index_past_32_bits(backend):
    options = {"sampler": [2**31], "with_info": True, "device": "cpu"}
    with pytest.raises(ValueError, match="'index'.*jax_enable_x64"):
        whole(Rows(2**32, lambda _: 0), backend, **options)
    with jax.enable_x64():
        assert whole(Rows(2**32, lambda _: 0), backend, **options).index.tolist() == [2**31]


def test_if_on_a_tensor():
    import tensorflow as tf

    @jdl.on_tensors
    def collate(x):
        if tf.reduce_sum(x) > 1:
            x = -x
        return x

    assert rows_of(jdl.DataLoader(np.arange(4), "tf", 2, collate_fn=collate)) == [[0, 1], [-2, -3]]


@pytest.mark.parametrize(
    "name", ["threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg"]
)
def test_every_kind_of_jax_key(name):
    keys = jax.random.split(jax.random.key(0, impl=name))
    assert len({tuple(whole(np.arange(20), shuffle=True, generator=key)) for key in keys}) == 2


@pytest.mark.parametrize(
    "options", [{}, {"device": "cpu"}, PROCESS], ids=["alone", "device", "process"]
)
def test_a_frozen_exception(backend, options):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        row: int

    def read(i):
        raise Frozen(i)

    try:  # pytest.raises would itself write to it
        whole(Rows(1, read), backend, **options)
    except Frozen as error:
        assert error.row == 0 and "row 0" in error.__notes__[0]
    else:
        pytest.fail("nothing was raised")


def test_ordinary_inputs_have_no_cliffs():
    def cost(samples, collate=jdl.default_collate):
        return count_calls(lambda: collate(samples))

    rows = [np.zeros(2000) for _ in range(8)]
    assert cost([*rows[1:], np.full(2000, -np.inf)]) < 3 * cost(rows)
    clips, pad = [np.zeros(2000 + i, np.float32) for i in range(8)], jdl.PadCollate()
    assert pad([*clips[1:], np.full(9, 0.1)])[-1, 0] == 0.1
    assert cost([*clips[1:], np.zeros(9)], pad) < 3 * cost(clips, pad)

    def with_rules(count):
        fields = dict.fromkeys(map(str, range(count)), 1)
        return cost([fields] * 8, jdl.FieldCollate(dict.fromkeys(fields, sum)))

    assert with_rules(500) < 12 * with_rules(50)


def test_shards_pad_to_their_common_bucket(backend):
    pairs = [{"a": [1] * a, "b": [1] * b} for a, b in [(7, 1), (1, 7), (1, 1), (2, 2)]]

    def widths(rows, **shard):
        sampler = jdl.BucketBatchSampler([7, 7, 1, 2], rows, boundaries=[2, 8], shuffle=False)
        collate = jdl.PadCollate(buckets=sampler.boundaries)
        loader = jdl.DataLoader(pairs, backend, batch_sampler=sampler, collate_fn=collate, **shard)
        return [(batch["a"].shape[1], batch["b"].shape[1]) for batch in loader]

    assert [widths(1, num_shards=2, shard_index=i) for i in (0, 1)] == [[(2, 2), (8, 8)]] * 2
    assert widths(1)[2:] == [(8, 2), (2, 8)]


def test_padding_twice_marks_no_padding_as_real(backend):
    last = jdl.PadCollate(pad_to_multiple_of=4, return_mask=True)
    for collate in (
        jdl.Compose(jdl.PadCollate(), last),
        jdl.Compose(jdl.Compose(jdl.PadCollate(), jdl.Cast({})), last),
    ):
        batch, masks = whole([[1, 2, 3], [4]], backend, collate_fn=collate)
        assert batch.tolist() == [[1, 2, 3, 0], [4, 0, 0, 0]] and (masks == (batch > 0)).all()
    with pytest.raises(ValueError, match="earlier step's padding"):
        jdl.Compose(jdl.CausalLMCollate(50256), last)
    with pytest.raises(ValueError, match="earlier step's padding"):
        jdl.Compose(jdl.PadCollate(), abs, last)
