import os
import random
import threading
import time

import numpy as np
import psutil
import pytest

import jax_dataloader as jdl
from tests.support import (
    Items,
    Rows,
    assert_same_tree,
    eventually,
    noisy,
    notes,
    pid,
    python,
    rows_of,
)
from tests.workers.rows import ones

pytestmark = pytest.mark.slow

POOLS = [("jax", "thread"), ("pytorch", "thread"), ("tensorflow", "thread")]
PROCESS_POOLS = [("jax", "process"), ("pytorch", "process"), ("tensorflow", "process")]
each_pool = pytest.mark.parametrize(("backend", "kind"), POOLS + PROCESS_POOLS)
each_mechanism = pytest.mark.parametrize(("backend", "kind"), [POOLS[0], PROCESS_POOLS[0]])


@pytest.mark.start_method("loky")
@each_pool
def test_batches_are_those_of_serial_loading(backend, kind):
    collate = jdl.on_batch(lambda batch: (*batch, jdl.get_rng().random((len(batch[0]), 4096))))
    options = {"batch_size": 16, "shuffle": True, "collate_fn": collate}
    serial = jdl.DataLoader(Rows(34, noisy), **options)
    with jdl.DataLoader(
        Rows(34, noisy), backend, num_workers=2, worker_type=kind, **options
    ) as loader:
        epochs = [list(loader) for _ in range(4)]
    assert [len(batch[0]) for batch in epochs[0]] == [16, 16, 2] and epochs[0][0][2].flags.writeable
    assert_same_tree(epochs, [list(serial) for _ in range(4)])


@each_pool
def test_a_stream_gives_each_row_once(backend, kind):
    with jdl.DataLoader(
        (i for i in range(34)), backend, 16, num_workers=2, worker_type=kind
    ) as loader:
        assert rows_of(loader) == [list(range(16)), list(range(16, 32)), [32, 33]]


@each_mechanism
def test_break_keeps_the_pool_and_iterators_have_their_own(backend, kind):
    dataset = Rows(40, lambda i: (i, f"{os.getpid()} {threading.get_ident()}"))
    with jdl.DataLoader(dataset, backend, 2, num_workers=1, worker_type=kind) as loader:
        worker = next(iter(loader))[1][0]
        first, second = iter(loader), iter(loader)
        for step, (a, b) in enumerate(zip(first, second, strict=True)):
            assert a[0].tolist() == b[0].tolist() == [2 * step, 2 * step + 1]
            assert a[1][0] == worker != b[1][0]


@each_mechanism
def test_break_cancels_pending_work(backend, kind, tmp_path):
    def slow(i):
        (tmp_path / str(i)).touch()
        time.sleep(0.3 * bool(i))
        return i

    with jdl.DataLoader(
        Rows(40, slow), backend, num_workers=1, worker_type=kind, prefetch_factor=8
    ) as loader:
        next(iter(loader))
        time.sleep(1)
        assert len(list(tmp_path.iterdir())) <= 2


def test_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text("""
import dataclasses, jax.numpy as jnp, jax_dataloader as jdl
print("start", jnp.ones(2).sum())
scale = 1

@dataclasses.dataclass
class Out:
    total: int
    def scaled(self):
        return self.total * scale

class Squares:
    def __len__(self):
        return 4
    def __getitem__(self, i):
        return i * i

workers = dict(num_workers=2, worker_type="process")
loader = jdl.DataLoader(Squares(), "jax", 2, collate_fn=lambda s: Out(sum(s)), **workers)
batches = list(loader)
scale = 10
print([type(b) is Out and b.scaled() for b in batches])
""")
    assert python(tmp_path / "script.py") == "start 2.0\n[10, 130]\n"


def test_global_generators_in_processes():
    def draws(workers):
        dataset = Rows(4, lambda i: [np.random.rand(), random.random()])
        with jdl.DataLoader(dataset, "jax", num_workers=workers, worker_type="process") as loader:
            return np.concatenate([*loader, *loader])

    first = draws(2)
    assert len(np.unique(first)) == 16
    assert_same_tree(draws(1), first)


def test_worker_init_fn_may_seed():
    dataset = Rows(2, lambda i: np.random.rand())
    with jdl.DataLoader(
        dataset,
        "jax",
        num_workers=2,
        worker_type="process",
        worker_init_fn=lambda n: np.random.seed(n),
    ) as loader:
        assert rows_of(loader) == [[np.random.RandomState(n).rand()] for n in (0, 1)]


def test_torchs_own_workers_and_options():
    def worker(_):
        import torch

        info = torch.utils.data.get_worker_info()
        return info.id, len(info.dataset), os.getpid()

    loader = jdl.DataLoader(
        Rows(2, worker),
        "pytorch",
        num_workers=1,
        persistent_workers=False,
        multiprocessing_context="spawn",
    )
    (number, size, process), _ = loader
    assert (number, size) == (0, 2) and not psutil.pid_exists(int(process[0]))
    assert next(loader)[2] != process
    loader.close()


def test_a_memmap_travels_as_its_path(tmp_path):
    data = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.int32, (6, 2))
    with jdl.DataLoader(
        jdl.ArrayDataset(data[::-2, 1]), batch_size=3, num_workers=1, worker_type="process"
    ) as loader:
        assert next(iter(loader))[0].tolist() == [0, 0, 0]
        data[:] = np.arange(12).reshape(6, 2)
        assert next(iter(loader))[0].tolist() == [11, 7, 3]


def test_arrow_data_in_processes():
    from datasets import Dataset

    dataset = Dataset.from_dict({"input_ids": [[i] * (i + 1) for i in range(9)]}).shuffle(seed=0)
    for data in (jdl.PackedDataset(dataset, 10, 50256), dataset.to_iterable_dataset()):
        options = {"batch_size": 2, "collate_fn": jdl.PadCollate()}
        with jdl.DataLoader(data, num_workers=1, worker_type="process", **options) as loader:
            assert_same_tree(list(loader), list(jdl.DataLoader(data, **options)))


@each_mechanism
def test_an_exception_keeps_its_type_traceback_and_row(backend, kind):
    class Broken(Exception):
        def __init__(self, row, why):
            super().__init__(f"{why} at {row}")
            self.row, self.lock = row, threading.Lock()

    def read_a_row(i):
        if i == 5:
            raise Broken(i, "bad")
        return i

    seen = []
    with pytest.raises(Broken, match="bad at 5") as caught:
        seen.extend(
            jdl.DataLoader(Rows(9, read_a_row), backend, 2, num_workers=2, worker_type=kind)
        )
    assert rows_of(seen) == [[0, 1], [2, 3]] and caught.value.row == 5 and "row 5" in notes(caught)
    assert "read_a_row" in notes(caught) + str([entry.name for entry in caught.traceback])


@each_mechanism
def test_a_failing_worker_init_fn(backend, kind):
    with pytest.raises(ZeroDivisionError):
        list(
            jdl.DataLoader(
                Rows(4), backend, num_workers=1, worker_type=kind, worker_init_fn=lambda n: 1 / n
            )
        )


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "worker_type": "thread"}])
@pytest.mark.parametrize("batched", [False, True])
def test_skipping(backend, workers, batched):
    class Patchy(jdl.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, rows):
            if np.isin(rows, [0, 2, 3]).any():
                raise OSError("unreadable")
            return rows

    Patchy.batched = batched
    loader = jdl.DataLoader(Patchy(), backend, 2, on_error="skip", **workers)
    with pytest.warns(UserWarning, match="Skipped row.*unreadable") as seen:
        assert rows_of(loader) == rows_of(loader) == [[1], [4, 5]]
    assert loader.skipped == [0, 2, 3] and len(seen) == 3
    sharded = jdl.DataLoader(
        Patchy(), backend, 2, on_error="skip", num_shards=2, shard_index=1, pad_batches=True
    )
    with pytest.warns(UserWarning):
        assert [batch.index.tolist() for batch in sharded] == [[-1, -1], [-1, -1]]


def test_skips_in_processes_reach_the_loader():
    with jdl.DataLoader(
        Rows(3, lambda i: 2 // i),
        batch_size=3,
        on_error="skip",
        num_workers=1,
        worker_type="process",
    ) as loader:
        with pytest.warns(UserWarning, match="row 0"):
            assert rows_of(loader) == [[2, 1]]
        assert loader.skipped == [0]


@each_mechanism
def test_memory_is_flat_over_many_epochs(backend, kind):
    def used():
        processes = [psutil.Process(), *psutil.Process().children()]
        return np.sum([(p.memory_info().rss, p.num_fds(), p.num_threads()) for p in processes], 0)

    with jdl.DataLoader(Rows(4, ones), backend, 2, num_workers=2, worker_type=kind) as loader:
        for epoch in range(1100):
            if epoch == 100:
                before = used()
            assert len(list(loader) if epoch % 2 else next(iter(loader))) == 2
        assert (used() - before <= [20e6, 0, 0]).all()


@each_mechanism
def test_a_slow_consumer_holds_the_workers_back(backend, kind):
    read = []
    with jdl.DataLoader(
        Items(1000, lambda i: read.append(i) or i),
        backend,
        num_workers=2,
        worker_type=kind,
        collate_fn=pid,
    ) as loader:
        next(loader)
        time.sleep(0.3)
        assert len(read) == 5


def test_threads_end_with_their_loader():
    def workers():
        return {thread for thread in threading.enumerate() if thread.name.startswith("jdl-worker")}

    before, loader = workers(), jdl.DataLoader(list(range(9)), num_workers=3)
    next(loader)
    assert len(workers() - before) == 3
    del loader
    eventually(lambda: not workers() - before)
