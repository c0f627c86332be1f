"""Many workers make one batch, and it is the batch that none would make."""

import io
import itertools
import re
import tarfile
import threading
import time
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jax_dataloader as jdl
from tests.support import Items, Rows, assert_same_tree, eventually, examples, notes, saved
from tests.workers import rows


@pytest.fixture(scope="module")
def shared_processes():
    """Lends a loader the processes of an earlier one. They get its dataset as if it had changed."""
    idle = {}

    def lend(loader, count):
        loader.dataloader._resources.idle = idle.setdefault(count, [])
        return loader

    yield lend
    for runner in itertools.chain(*idle.values()):
        runner.close()


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """The same images in class folders, a tar file and a Parquet file. Row 20 is damaged."""
    folder = tmp_path_factory.mktemp("pictures")
    (folder / "classes/a").mkdir(parents=True)
    files = []
    for i, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (70, 48, 40, 3), np.uint8)
    ):
        Image.fromarray(pixels).save(path := folder / f"classes/a/{i:02}.png")
        if i == 20:
            path.write_bytes(b"no image" * 999)
        files.append(path.read_bytes())
    with tarfile.open(folder / "all.tar", "w") as archive:
        for i, data in enumerate(files):
            member = tarfile.TarInfo(f"{i}.image")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    labels = [None if i == 3 else i for i in range(70)]
    pq.write_table(pa.table({"image": files, "label": labels}), folder / "all.parquet", 8)
    return {
        "folder": jdl.vision.ImageFolder(folder / "classes"),
        "tar": jdl.FileDataset(folder / "all.tar"),
        "parquet": jdl.FileDataset(folder / "all.parquet"),
        "stream": jdl.as_dataset(Items(70, lambda i: {"image": files[i]})),
    }


STEPS = {
    "map": lambda data: data.map(rows.noisier),
    "field": lambda data: data.map(rows.halved, field="large"),
    "batched": lambda data: data.map(rows.centred, batched=True),
    "filter": lambda data: data.filter(rows.sometimes),
    "repeat": lambda data: data.repeat(),
    "mix": lambda data: jdl.MixedDataset([data, rows.Samples(9, dtype=np.int64)], [3, 1]),
}


@st.composite
def cases(draw, pictures):
    options = {
        "batch_size": draw(st.sampled_from([16, 3, 5, 33, 64])),
        "shuffle": draw(st.booleans()),
        "on_error": draw(st.sampled_from(["skip", "raise"])),
        **draw(st.sampled_from([{}, {"pad_batches": True}, {"drop_last": True}])),
        **draw(st.sampled_from([{}, {"with_info": True}, {"num_shards": 2, "shard_index": 1}])),
    }
    if draw(st.integers(0, 2)) == 0:
        data = pictures[draw(st.sampled_from(list(pictures)))]
        if draw(st.booleans()):
            data = data.filter(bool)
        return data.map(jdl.vision.RandomResizedCrop(96, flip=True), field="image"), options
    size = draw(st.sampled_from([70, 40, 7]))
    ragged = draw(st.booleans())
    bad = draw(st.sampled_from([(), (5,), (0, 1, 2, 3, 17, 39)]))
    data = jdl.as_dataset(rows.Samples(size, bad, ragged))
    steps = draw(st.lists(st.sampled_from(list(STEPS)), max_size=3, unique=True))
    for step in sorted(steps, key=["repeat", "mix"].__contains__):
        data = STEPS[step](data)
    collates = [jdl.PadCollate(fields=["ids"]), jdl.on_samples(rows.of_samples), None]
    options["collate_fn"] = draw(st.sampled_from(collates))
    if ragged and draw(st.booleans()):
        lengths = "ids" if steps else 1 + np.arange(size) // 5 % 4
        size, shuffle = options.pop("batch_size"), options.pop("shuffle")
        options.pop("drop_last", None)
        if steps and "num_shards" in options:  # buckets on lanes need it
            options["pad_batches"] = True
        options["batch_sampler"] = jdl.BucketBatchSampler(
            lengths, size, boundaries=[2, 4], shuffle=shuffle
        )
    return data, options


def outcomes(loader, count):
    """Each batch, or what its error says: its type, and the row if it names one that is broken."""
    found = []
    batches = iter(loader)
    for _ in range(count):
        try:
            found.append(next(batches))
        except StopIteration:
            break
        except (ValueError, RuntimeError) as error:
            text = " ".join([str(error), *getattr(error, "__notes__", [])]).split("In worker")[0]
            found.append(f"{type(error)} {re.findall(r'rows? [0-9]+', text)[:1]}")
    return found


@settings(max_examples=examples(60))
@given(st.data())
def test_batches_of_threads_and_processes_are_those_of_no_workers(shared_processes, pictures, data):
    dataset, options = data.draw(cases(pictures))
    workers = [("process", 3), ("process", 1), ("thread", 2), ("thread", 7), ("thread", 32)]
    kind, count = data.draw(st.sampled_from(workers))

    def load():
        loader = jdl.DataLoader(dataset, num_workers=count, worker_type=kind, **options)
        return shared_processes(loader, count) if kind == "process" else loader

    with warnings.catch_warnings(action="ignore"):
        serial = jdl.DataLoader(dataset, num_workers=0, **options)
        loader = load()
        expected = outcomes(serial, 3)
        assert_same_tree(outcomes(loader, 3), expected)
        assert set(serial.skipped) <= set(loader.skipped) or min(serial.skipped) < 0
        if not any(isinstance(each, str) for each in expected):
            state = saved(loader)
            del loader
            resumed = load()
            resumed.load_state_dict(state)
            serial.load_state_dict(saved(serial))
            assert_same_tree(outcomes(resumed, 4), outcomes(serial, 4))


def test_every_backend_cuts_alike(backend, pictures):
    crops = pictures["tar"].map(jdl.vision.RandomResizedCrop(64), field="image")
    options = {"batch_size": 33, "shuffle": True, "on_error": "skip"}
    with pytest.warns(UserWarning, match="Skipped row 20"):
        expected = list(jdl.DataLoader(crops, num_workers=0, **options))
        for workers in ({"num_workers": 5, "worker_type": "thread"}, {"num_workers": "auto"}, {}):
            assert_same_tree(list(jdl.DataLoader(crops, backend, **workers, **options)), expected)


def load(dataset, lend, count=3, **options):
    return lend(jdl.DataLoader(dataset, num_workers=count, worker_type="process", **options), count)


def test_processes_share_a_batch_and_their_draws_dont_depend_on_that(shared_processes):
    loader = load(Rows(64, rows.slow_pid), shared_processes, batch_size=64)
    eventually(lambda: len(set(list(loader)[0])) == 3, 60)
    draws = [
        np.concatenate(list(load(Rows(200, rows.global_draws), shared_processes, n, batch_size=64)))
        for n in (1, 3)
    ]
    assert_same_tree(*draws)
    assert len(np.unique(draws[0])) == 400


def test_an_error_in_a_process_names_its_row_and_has_one_traceback(shared_processes):
    with pytest.raises(ValueError, match="broken 41") as caught:
        list(load(rows.Samples(64, {41, 60}), shared_processes, batch_size=64))
    assert "row 41" in notes(caught) and notes(caught).count("In worker process") == 1
    uneven = jdl.Subset(Rows(99, lambda i: np.zeros(9000 + (i >= 90))), range(58, 99))
    with pytest.raises(ValueError, match=r"row 32 has shape \(9001,\) but row 0"):
        list(load(uneven, shared_processes, batch_size=64))


def test_samples_that_processes_cant_pickle_or_that_a_collate_keeps(shared_processes):
    locks = Rows(16, lambda i: (threading.Lock(), i))
    collate = jdl.on_samples(lambda samples: [i for _, i in samples])
    assert list(load(locks, shared_processes, batch_size=16, collate_fn=collate)) == [[*range(16)]]

    kept = []

    def keep(samples):
        kept.extend(samples)
        return all((image == i).all() for image, i in kept)

    large = Rows(160, lambda i: (np.full(10_000, i), i))
    assert all(load(large, shared_processes, batch_size=16, collate_fn=jdl.on_samples(keep)))


def test_what_takes_many_rows_at_once_is_not_cut():
    class Many(Rows):
        def __getitems__(self, numbers):
            return [len(numbers)] * len(numbers)

    counted = jdl.as_dataset(Rows(64)).map(lambda batch: batch * 0 + len(batch), batched=True)
    for dataset in (Many(64), counted):
        (batch,) = jdl.DataLoader(dataset, batch_size=64, num_workers=8, worker_type="thread")
        assert batch.tolist() == [64] * 64


def test_all_threads_make_the_first_batch_and_few_batches_are_held():
    together = threading.Barrier(32, timeout=30)
    read = []

    def row(i):
        if i < 1024 and i % 32 == 0:
            together.wait()
        read.append(i)
        return i

    options = {"batch_size": 1024, "num_workers": 32, "worker_type": "thread"}
    with jdl.DataLoader(Rows(2**16, row), **options) as loader:
        assert next(loader).tolist() == list(range(1024))
        eventually(lambda: len(read) >= 5 * 1024)
        time.sleep(0.1)
        assert len(read) == 5 * 1024


def test_big_endian_rows_from_processes(shared_processes):
    expected = np.arange(32, dtype="f4").repeat(64 * 64).reshape(32, 64, 64)
    dataset = Rows(32, rows.big_endian)
    loader = jdl.DataLoader(dataset, batch_size=16, num_workers=2, worker_type="process")
    with shared_processes(loader, 2):
        assert_same_tree(list(loader), [expected[:16], expected[16:]])
