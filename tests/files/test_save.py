"""Saving a dataset, and reading it back."""

import collections
import datetime
import json
import os
import re
import resource
import shutil
import threading
import warnings

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jax_dataloader as jdl
from tests.files.saving import Failing, contents
from tests.support import (
    ROOT,
    Items,
    Rows,
    assert_same_tree,
    eventually,
    first,
    noisy,
    python,
    saved,
    whole,
)


def reread(data, path, **options):
    jdl.as_dataset(data).save(path, **options)
    return jdl.FileDataset(path)


def everything(i):
    return {
        "nested": {"pair": (i, np.float32(i / 2)), 3: np.full((2, 3), i, np.uint16)},
        "half": np.full(2, i, np.float16),
        "brain": np.full(2, i / 4, ml_dtypes.bfloat16),
        "flag": i % 2 == 0,
        "flags": np.arange(3) < i,
        "bytes": b"a\0" * i,
        "text": "é" * i,
        "maybe": None if i % 3 else i,
        "maybe array": None if i % 2 else np.full((2, 2), i, ml_dtypes.bfloat16),
        "never": None,
        "big": np.uint64(2**64 - 1 - i),
        "time": np.datetime64(i, "s"),
        "input_ids": [i, i + 1],
        "grid": [[i, 1], [2, 3]],
        "empty": np.zeros((0, 4), np.float32),
    }


KINDS = {
    "everything": lambda: Rows(7, everything),
    "a stream": lambda: Items(7, everything),
    "bare array": lambda: np.arange(24, dtype=np.int8).reshape(4, 2, 3),
    "tuple": lambda: jdl.ArrayDataset(np.arange(4.0), list("abcd")),
    "list of fields": lambda: [[np.arange(3), "x"], [np.arange(3), "y"]],
    "texts": lambda: ["a", "", "é"],
    "Arrow": lambda: pa.table(
        {
            "words": [["a"], [], ["b", "c"]],
            "chat": [[{"role": "user", "text": "hi"}], [], []],
            "tokens": pa.array([[1], [], [2, 3]], pa.list_(pa.uint16())),
            "deep": [[[1.5], []], [], [[2.5, 3.5]]],
            "holes": [[1, None], [2], None],
            "when": [datetime.time(1), None, datetime.time(2)],
        }
    ),
    "split": lambda: jdl.random_split(np.arange(9), [0.5, 0.5])[0],
    "joined": lambda: jdl.ConcatDataset([np.arange(2), np.arange(3)]),
    "packed": lambda: jdl.PackedDataset([[1, 2], [3], [4, 5, 6]], 4, 50256),
    "filtered and packed": lambda: jdl.as_dataset([[1, 2], [3], [4, 5]]).filter(len).pack(4, 50256),
}


@pytest.mark.parametrize("rows_per_file", [None, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_batches_as_before(kind, rows_per_file, tmp_path, backend):
    dataset, before = (
        reread(KINDS[kind](), tmp_path, rows_per_file=rows_per_file),
        whole(KINDS[kind]()),
    )
    assert_same_tree(whole(dataset, backend), before)
    with warnings.catch_warnings(action="ignore"):
        in_chunks = whole(dataset, backend, shuffle=True, shuffle_buffer=9, with_info=True)
    assert sorted(in_chunks.index) == list(range(len(dataset)))


@settings(max_examples=60)
@given(st.data())
def test_any_arrays_come_back(tmp_path_factory, data):
    dtype = data.draw(arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.boolean_dtypes())
    shapes = st.tuples(*[st.integers(0, 2)] * data.draw(st.integers(1, 3)))
    rows = data.draw(st.lists(st.none() | arrays.arrays(dtype, shapes), min_size=1, max_size=5))
    limit = data.draw(st.sampled_from([None, 1, 2]))
    dataset = reread([{"x": x} for x in rows], tmp_path_factory.mktemp("s"), rows_per_file=limit)
    native = [x if x is None else x.astype(dtype.newbyteorder("=")) for x in rows]
    assert_same_tree([dataset[i]["x"] for i in range(len(dataset))], native)


def test_images_of_several_sizes_are_a_list_in_every_batch_and_can_be_padded(tmp_path):
    images = [np.full((2, width, 3), width, np.uint8) for width in (1, 1, 2, 3)]
    dataset = reread(images, tmp_path)
    assert_same_tree(list(jdl.DataLoader(dataset, batch_size=2)), [images[:2], images[2:]])
    assert_same_tree(*(whole(each, collate_fn=jdl.PadCollate()) for each in (dataset, images)))
    assert whole(dataset.map(jdl.vision.CenterCrop(1))).ravel().tolist()[::3] == [1, 1, 2, 3]


@pytest.mark.parametrize("rows_per_file", [None, 50_000])
def test_lengths_that_differ_only_late(tmp_path, rows_per_file):
    dataset = reread([[1, 2]] * 100_000 + [[3]], tmp_path, rows_per_file=rows_per_file)
    assert_same_tree(next(jdl.DataLoader(dataset, batch_size=2)), [np.array([1, 2])] * 2)
    assert dataset[100_000].tolist() == [3]


@pytest.mark.parametrize("rows_per_file", [None, 64])
def test_types_that_show_only_late(tmp_path, rows_per_file):
    early, late = (
        {"a": None, "b": [], "c": 1, "d": []},
        {"a": "x", "b": [1.5], "c": 0.5, "d": ["y"]},
    )
    dataset = reread(iter([early] * 128 + [late]), tmp_path, rows_per_file=rows_per_file)
    expected = {"a": [None, "x"], "b": [np.zeros(0), np.array([1.5])], "c": np.array([1, 0.5])}
    assert_same_tree(whole(jdl.Subset(dataset, [0, 128])), {**expected, "d": [[], ["y"]]})


@pytest.mark.parametrize(
    "values",
    [
        [1j],
        [object()],
        [2**70],
        ["a", b"b"],
        [1, "a"],
        ["\ud800"],
        [[{"a": b"1"}, {"b": 2}]],
        [collections.namedtuple("Pair", "a b")(1, 2)],
        [np.zeros(2), np.zeros((2, 2))],
        [1] * 64 + ["a"],
        ["a"] * 64 + [b"b"],
        [np.zeros(2)] * 64 + [np.zeros((2, 2))],
    ],
)
def test_what_arrow_cant_hold_is_named(tmp_path, values):
    with pytest.raises((TypeError, ValueError), match="Cannot save.*field 'outer.odd'"):
        reread(({"outer": {"odd": value}} for value in values), tmp_path)


def test_no_rows(tmp_path):
    dataset = reread(jdl.as_dataset(np.arange(3)).filter(lambda _: False), tmp_path)
    assert len(dataset) == 0 and list(jdl.DataLoader(dataset, shuffle=True)) == []
    assert len(jdl.TokenDataset(tmp_path, 4)) == 0


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_the_same_files_at_any_worker_count(tmp_path, worker_type):
    dataset = jdl.as_dataset(np.arange(3000)).map(noisy).filter(all)
    dataset.save(tmp_path / "a", rows_per_file=700)
    dataset.save(tmp_path / "b", rows_per_file=700, num_workers=2, worker_type=worker_type)
    assert (
        contents(tmp_path / "a") == contents(tmp_path / "b") and len(contents(tmp_path / "a")) == 5
    )


def test_skipping(tmp_path):
    with pytest.warns(UserWarning, match="Skipped row") as caught:
        dataset = reread(Rows(12, lambda i: 99 // max(i - 8, 0)), tmp_path, on_error="skip")
    assert whole(dataset).tolist() == [99, 49, 33] and len(caught) == 9


def test_pyarrow_and_polars_open_a_save(tmp_path):
    import polars

    reread(
        {"x": np.ones((3, 2, 2), np.uint8), "meta": {"name": list("abc")}},
        tmp_path,
        rows_per_file=2,
    )
    expected = {"x": [[1] * 4] * 3, "x.shape": [[2, 2]] * 3, "meta.name": list("abc")}
    assert polars.read_ipc(tmp_path / "*.arrow").to_dict(as_series=False) == expected
    tables = [pa.ipc.open_file(path).read_all() for path in sorted(tmp_path.iterdir())]
    assert pa.concat_tables(tables).to_pydict() == expected


def test_the_released_format_opens():
    folder = ROOT / "tests/fixtures/save-1"
    assert_same_tree(whole(jdl.FileDataset(folder)), whole(Rows(7, everything)))
    assert whole(jdl.TokenDataset(folder, 3))["inputs"].tolist() == [
        [0, 1, 1],
        [2, 2, 3],
        [4, 5, 5],
    ]


def test_a_full_shuffle_that_resumes_and_keeps_its_order(tmp_path):
    dataset = reread({"n": np.arange(50), "m": np.arange(50)}, tmp_path, rows_per_file=7)
    assert_same_tree(whole(dataset, shuffle=True)["n"], whole(np.arange(50), shuffle=True))
    next(batches := iter(loader := jdl.DataLoader(dataset, "jax", 8, True)))
    (again := jdl.DataLoader(jdl.FileDataset(tmp_path), "jax", 8, True)).load_state_dict(
        saved(loader)
    )
    assert_same_tree(list(again), list(batches))
    assert list(jdl.FileDataset(tmp_path, columns=["m"])[0]) == ["m"]


def stopped(folder, data=None, then=lambda dataset: dataset):
    dataset = jdl.as_dataset(np.arange(9000) if data is None else data)
    with pytest.raises(KeyboardInterrupt):
        then(dataset.map(Failing(8000))).save(folder, rows_per_file=1000)
    return dataset


CHAINS = {
    "indexed": lambda dataset: dataset,
    "filtered": lambda dataset: dataset.filter(len),
    "packed": lambda dataset: dataset.pack(4, 50256, split=True),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_resuming_makes_the_rest_with_no_replay(tmp_path, chain):
    then = CHAINS[chain]
    dataset = stopped(tmp_path / "a", then=then)
    for path in (
        tmp_path,
        tmp_path / "a",
        tmp_path / "a/*.arrow",
        tmp_path / "a/part-00000.jdl.arrow",
    ):
        for read in (jdl.FileDataset, lambda path: jdl.TokenDataset(path, 4)):
            with pytest.raises(ValueError, match="unfinished.*resume=True"):
                read(path)
    then(dataset.map(fn := Failing())).save(tmp_path / "a", rows_per_file=1000, resume=True)
    assert not {3000, 3200} & set(fn.seen)
    then(dataset.map(Failing())).save(tmp_path / "b", rows_per_file=1000, resume=True)
    assert (done := contents(tmp_path / "a")) == contents(tmp_path / "b")
    then(dataset.map(Failing())).save(tmp_path / "a", resume=True)
    assert contents(tmp_path / "a") == done


def test_a_stream_is_resumed_too(tmp_path):
    stopped(tmp_path, Items(9000)).map(Failing()).save(tmp_path, rows_per_file=1000, resume=True)
    assert [
        len(row) for row in whole(jdl.Subset(jdl.FileDataset(tmp_path), range(8990, 9000)))
    ] == [0, 1, 2, 3, 4] * 2


@pytest.mark.parametrize("finished", [False, True])
def test_refusals_touch_nothing(tmp_path, finished):
    dataset = stopped(tmp_path)
    if finished:
        dataset.map(Failing()).save(tmp_path, resume=True)
    before, changed = contents(tmp_path), np.arange(9000)
    changed[1] = 6
    for other in [
        dataset.map(Failing(offset=1)),
        jdl.as_dataset(np.arange(9001)).map(Failing()),
        jdl.as_dataset(changed).map(Failing()),
    ]:
        with pytest.raises(ValueError, match="Cannot resume the save"):
            other.save(tmp_path, resume=True)
    with pytest.raises(FileExistsError, match="resume=True"):
        dataset.save(tmp_path)
    with pytest.raises(ValueError, match="endless"):
        dataset.repeat().save(tmp_path / "new")
    (tmp_path / "notes.txt").write_bytes(b"mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match="notes.txt"):
            dataset.map(Failing()).save(path, resume=True)
    assert contents(tmp_path) == {**before, "notes.txt": b"mine"}


@pytest.mark.parametrize("resume", [False, True])
def test_a_second_save_into_one_folder_is_refused(tmp_path, resume):
    go = threading.Event()
    slow = jdl.as_dataset(Rows(3000, lambda i: i if i < 2999 or go.wait(20) else 0))
    (thread := threading.Thread(target=slow.save, args=(tmp_path,))).start()
    eventually((tmp_path / "UNFINISHED.save").exists)
    with pytest.raises(FileExistsError):
        jdl.as_dataset(Rows(3000)).save(tmp_path, resume=resume)
    go.set()
    thread.join()
    assert jdl.FileDataset(tmp_path)[2999] == 2999


def test_a_full_disk(tmp_path):
    dataset, limits = jdl.as_dataset(np.arange(50_000)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            dataset.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(ValueError, match="unfinished"):
        jdl.FileDataset(tmp_path)
    dataset.save(tmp_path, resume=True)
    assert (
        os.listdir(tmp_path) == ["part-00000.jdl.arrow"]
        and len(jdl.FileDataset(tmp_path)) == 50_000
    )


SAVER = """
import glob, multiprocessing, random, sys, time, numpy as np, jax_dataloader as jdl
import pyarrow, fsspec, tqdm, jax_dataloader._loader.save
pyarrow.array([1])  # imports pandas, which the forks then needn't
rows = jdl.as_dataset(np.arange(4000)).map(lambda i: jdl.get_rng().integers(9, size=i % 7)).filter(len)

def start(name):
    options = {"rows_per_file": 100, "resume": True, "num_workers": 1}
    saver = multiprocessing.get_context("fork").Process(None, rows.save, args=[f"{sys.argv[1]}/{name}"], kwargs=options)
    saver.start()
    return saver

def count():
    return len(glob.glob(f"{sys.argv[1]}/killed/*.arrow"))

start("unbroken").join()
moments = random.Random(0)
while True:
    saver, files = start("killed"), count() + moments.randint(0, 3)
    while saver.is_alive() and count() < files:
        time.sleep(0.002)
    time.sleep(moments.uniform(0, 0.04))
    saver.kill()
    saver.join()
    if saver.exitcode != -9:
        sys.exit(saver.exitcode)
    print(count())
    if count() == len(glob.glob(f"{sys.argv[1]}/unbroken/*.arrow")):
        (saver := start("killed")).join()
        sys.exit(saver.exitcode)
"""


@pytest.mark.slow
def test_killed_at_random_moments(tmp_path):
    counts = set(python("-c", SAVER, tmp_path).split())
    assert contents(tmp_path / "killed") == contents(tmp_path / "unbroken") and len(counts) > 1


def test_an_incomplete_or_damaged_copy_is_refused(tmp_path):
    reread(
        [np.arange(i % 9) for i in range(3000)], whole_save := tmp_path / "save", rows_per_file=1000
    )

    def broken(number, change):
        shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
        path = shutil.copytree(whole_save, copy) / f"part-0000{number}.jdl.arrow"
        path.write_bytes(change(path.read_bytes())) if change else path.unlink()
        with pytest.raises(ValueError, match=path.name):
            list(jdl.DataLoader(jdl.FileDataset(copy), batch_size=64, shuffle=True))

    for number in range(3):
        broken(number, None)
    broken(1, lambda data: data[:-2000])
    broken(1, lambda data: data[:4000] + b"\x7f" * 8 + data[4008:])  # an offset
    broken(1, lambda data: data.replace(b'"format": 1', b'"format": 9'))


def test_a_file_cut_during_an_epoch_is_named(tmp_path):
    batches = iter(jdl.DataLoader(reread(np.arange(99_999), tmp_path), batch_size=64, shuffle=True))
    first(batches, 1)
    os.truncate(tmp_path / "part-00000.jdl.arrow", 100)
    with pytest.raises(ValueError, match="part-00000.*has changed"):
        next(batches)


def test_a_subclass_keeps_its_own_attributes():
    class Mine(jdl.ArrayDataset):
        filter = "low-pass"

        def save(self):
            return "mine"

    dataset = Mine(np.arange(3))
    assert (dataset.filter, dataset.save(), whole(dataset)[0].tolist()) == (
        "low-pass",
        "mine",
        [0, 1, 2],
    )


MEMORY = """
import sys, numpy as np, jax_dataloader as jdl
from jax_dataloader._loader import save
from tests.support import Rows, peak_memory, reset_peak_memory
jdl.as_dataset([1]).save(sys.argv[1] + "/warm")
save._FILE_BYTES, before = 48 << 20, reset_peak_memory()
jdl.as_dataset(Rows(4800, lambda i: np.full(100_000, i, np.int64).astype("u1"))).save(sys.argv[1] + "/big")
print(peak_memory() - before)
"""


@pytest.mark.slow
def test_saving_ten_files_holds_under_two(tmp_path):
    assert int(python("-c", MEMORY, tmp_path)) < 2 * (48 << 20)
    assert len(os.listdir(tmp_path / "big")) == 10
    shutil.rmtree(tmp_path / "big")


@pytest.mark.slow
def test_the_manuals_recipe_on_ray(tmp_path):
    page = "".join(
        line
        for cell in json.loads((ROOT / "nbs/tokens.ipynb").read_text())["cells"]
        for line in cell["source"]
    )
    (recipe,) = re.findall(r"```python\n(import ray.*?)```", page, re.S)
    (tmp_path / "texts").mkdir()
    for i in range(6):
        (tmp_path / f"texts/{i}.jsonl").write_text(json.dumps({"text": "ab" * i}))
    script = f"""
import ray, jax_dataloader as jdl
ray.init(address="local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=2,
         object_store_memory=10**8, log_to_driver=False)
source, target, tokenize = "{tmp_path}/texts", "{tmp_path}/tokens", lambda text: list(text.encode())
{recipe}
print(sorted(len(row["input_ids"]) for row in dataset), len(dataset.files))
ray.shutdown()
"""
    assert python("-c", script).endswith("[0, 2, 4, 6, 8, 10] 4\n")


@pytest.mark.parametrize("rows_per_file", [None, 1])
@pytest.mark.parametrize("last", [[], None])
def test_vectors_in_a_list_keep_their_dtype(tmp_path, rows_per_file, last):
    rows = [{"o": [np.uint16([1]), np.uint16([2, 3])]}] + [{"o": last}] * 64
    dataset = reread(iter(rows), tmp_path, rows_per_file=rows_per_file and 40)
    assert_same_tree([np.array(vector) for vector in dataset[0]["o"]], rows[0]["o"])
    assert dataset[64]["o"] is None if last is None else len(dataset[64]["o"]) == 0


@pytest.mark.parametrize(
    "value",
    [
        [{"box": np.float32([0.1, 2])}],
        [{"class": np.uint8(3)}],
        [np.ones((1, 2), np.uint8), np.ones((2, 2), np.uint8)],
        [np.uint8([1]), np.float32([1])],
    ],
)
def test_arrays_that_would_lose_their_dtype_are_refused(tmp_path, value):
    with pytest.raises(TypeError, match=r"Cannot save field 'o'.*dtypes.*np\.stack.*tolist"):
        reread([{"o": value}], tmp_path)


def test_an_empty_dict_comes_back(tmp_path):
    dataset = reread([{"t": "a", "meta": {}}, {"t": "b", "meta": {}}], tmp_path)
    assert dataset[1] == {"t": "b", "meta": {}}
    assert whole(dataset) == whole(dataset.filter(len)) == {"t": ["a", "b"], "meta": {}}


@pytest.mark.parametrize("alike", [1, 64])
def test_dicts_whose_keys_vary_are_saved_as_advised(tmp_path, alike):
    rows = [{"t": "a", "meta": meta} for meta in [{"x": 1}] * alike + [{"y": 2}, {}]]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = jdl.FileDataset(tmp_path / "a.jsonl")
    with pytest.raises(ValueError, match=r"Cannot save.*map\(json.dumps, field=name\)"):
        data.save(tmp_path / "refused")
    dataset = reread(data.map(json.dumps, field="meta"), tmp_path / "saved")
    assert list(dataset.map(json.loads, field="meta")) == rows


def test_the_advice_for_gaps_and_units_of_time(tmp_path):
    dates = pd.DataFrame({"x": pd.to_datetime(["2020-01-01", None])})
    texts = pd.DataFrame({"x": pd.Series(["a", np.nan], dtype=object)})
    for name, frame in {"dates": dates, "texts": texts}.items():
        with pytest.raises(TypeError, match="from_pandas"):
            jdl.as_dataset(frame).save(tmp_path / f"refused {name}")
        jdl.as_dataset(pa.Table.from_pandas(frame, preserve_index=False)).save(tmp_path / name)
        assert whole(jdl.FileDataset(tmp_path / name))["x"] == [frame["x"][0], None]
    hours = jdl.as_dataset(np.array([1, 2], "m8[h]"))
    with pytest.raises(TypeError, match=r"astype\('m8\[s\]'\)"):
        hours.save(tmp_path / "refused")
    hours.map(lambda time: time.astype("m8[s]")).save(tmp_path / "hours")
    assert whole(jdl.FileDataset(tmp_path / "hours")).astype(int).tolist() == [3600, 7200]
