"""Ordinary input that must give its values, and odd input that must be refused."""

import json
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_dataloader as jdl
from jax_dataloader._formats import random
from tests.files.written import add
from tests.support import assert_same_tree, python, whole


@pytest.mark.parametrize("batched", [False, True])
def test_a_window_of_a_list_column_is_an_array(tmp_path, backend, batched):
    actions = np.arange(12, dtype=np.float32).reshape(6, 2)
    pq.write_table(pa.table({"a": pa.array(list(actions))}), tmp_path / "a.parquet")
    windows = jdl.WindowDataset(jdl.FileDataset(tmp_path), 3, stride=3, by=False)
    doubled = windows.map(lambda row: {"a": row["a"] * 2}, batched=batched)
    assert_same_tree(whole(doubled, backend), {"a": 2 * actions.reshape(2, 3, 2)})


@pytest.mark.parametrize("turns", [(2, 2), (1, 3)])
@pytest.mark.parametrize("collate", [None, jdl.PadCollate()])
def test_chats_stay_one_for_each_row(backend, turns, collate):
    chats = [[{"role": "user", "content": f"{i}"} for i in range(n)] for n in turns]
    dataset = jdl.as_dataset(np.arange(2)).map(lambda i: {"chat": chats[i]})
    assert whole(dataset, backend, collate_fn=collate) == {"chat": chats}


def test_a_list_of_views_is_stacked_like_a_tuple(backend):
    images = np.arange(12).reshape(3, 2, 2)
    views = jdl.as_dataset({"image": images}).map(lambda x: [x, -x], field="image")
    assert_same_tree(whole(views, backend), {"image": [images, -images]})


@pytest.mark.parametrize("kind", ["file", "table", "stream"])
def test_a_batch_with_no_boxes_has_the_rank_and_dtype_of_the_others(kind, tmp_path):
    import datasets

    table = pa.table(
        {"boxes": pa.array([[], [], [[1, 2, 3, 4]]], pa.list_(pa.list_(pa.float64())))}
    )
    pq.write_table(table, tmp_path / "a.parquet")
    dataset = {
        "file": lambda: jdl.FileDataset(tmp_path),
        "table": lambda: table,
        "stream": lambda: (
            datasets.Dataset(table)
            .to_iterable_dataset()
            .map(dict, features=datasets.Dataset(table).features)
        ),
    }[kind]()
    empty, full = jdl.DataLoader(dataset, batch_size=2, collate_fn=jdl.PadCollate())
    assert (empty["boxes"].ndim, empty["boxes"].dtype) == (3, np.float64)
    assert full["boxes"].tolist() == [[[1, 2, 3, 4]]]


@pytest.mark.parametrize(("written", "read"), [("u2", "u4"), ("u2", "i8"), ("u4", "u2")])
def test_tokens_read_at_another_width_are_refused(tmp_path, written, read):
    np.random.default_rng(0).integers(32_000, size=4000).astype(written).tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="a.bin.*dtype"):
        jdl.TokenDataset(tmp_path, 8, dtype=read)
    assert len(jdl.TokenDataset(tmp_path, 8, dtype=written)) == 499


def test_a_save_beside_other_token_files_is_refused(tmp_path):
    jdl.as_dataset([np.arange(9)]).save(tmp_path)
    np.arange(9).tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="a save.*a.bin"):
        jdl.TokenDataset(tmp_path, 4, dtype="i8")


@pytest.mark.parametrize("pattern", ["", "*.ds"])
def test_datatroves_files(tmp_path, pattern):
    np.arange(9, dtype="u2").tofile(tmp_path / "000.ds")
    for suffix in ("index", "metadata"):
        (tmp_path / f"000.ds.{suffix}").write_bytes(bytes(8))
    tokens = jdl.TokenDataset(tmp_path / pattern, 4, dtype="uint16")
    assert whole(tokens)["targets"].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    (tmp_path / "000.ds.loss").write_bytes(bytes(9))
    with pytest.raises(ValueError, match="loss_mask=False"):
        jdl.TokenDataset(tmp_path / pattern, 3, dtype="uint16")


def test_more_token_files_than_a_process_may_map(tmp_path, monkeypatch):
    def mappings(count):
        np.uint32([5, 6]).tofile(path := tmp_path / f"{count}.bin")
        dataset = jdl.TokenDataset([path] * count, 1, dtype="u4")
        assert whole(jdl.Subset(dataset, [0, count - 1]))["targets"].tolist() == [[6], [6]]
        return Path("/proc/self/maps").read_text().count(str(path))

    # Linux's limit is 65,530. Ours and the number of files are a hundredth of their size here.
    monkeypatch.setattr(random, "_MOST_MAPPED", random._MOST_MAPPED // 100)
    assert mappings(100) == 100 and mappings(660) == 0


def test_read_passes_over_a_readme(tmp_path):
    for name in ("README.md", "LICENSE", "story.md"):
        (tmp_path / name).write_text(name)
    assert list(jdl.FileDataset(tmp_path, read=open)) == ["story.md"]


def test_a_zarr_folder_is_refused(tmp_path):
    import zarr

    zarr.save(tmp_path / "a.zarr", np.arange(9))
    with pytest.raises(ValueError, match="zarr.open"):
        jdl.FileDataset(tmp_path / "a.zarr")


@pytest.mark.parametrize("joined", [False, True])
def test_files_of_one_name_are_split_apart(tmp_path, joined):
    paths = [tmp_path / f"ep{i:02}/data.npy" for i in range(20)]
    for i, path in enumerate(paths):
        path.parent.mkdir()
        np.save(path, [i, i])
    dataset = jdl.ConcatDataset(map(jdl.FileDataset, paths)) if joined else jdl.FileDataset(paths)
    train, test = (set(whole(p)) for p in jdl.random_split(dataset, [0.5, 0.5], by="__file__"))
    assert len(train) + len(test) == 20 and min(len(train), len(test)) > 3


def test_columns_picks_a_tars_members(tmp_path, backend):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ("0.jpg", "0.txt", "1.jpg", "1.json", "1.txt", "2.jpg"):
            add(archive, name, name.encode())
    dataset = jdl.FileDataset(tmp_path, columns=["txt", "jpg"])
    with pytest.raises(ValueError, match="'2' has no member 'txt'"):
        whole(dataset, backend)
    with pytest.warns(UserWarning, match="Skipped row 2"):
        batch = whole(dataset, backend, on_error="skip")
    assert batch == {
        "__key__": ["0", "1"],
        "txt": [b"0.txt", b"1.txt"],
        "jpg": [b"0.jpg", b"1.jpg"],
    }


def test_arrays_on_a_mesh_go_to_the_same_devices_in_another_order():
    def sharding(devices):
        return NamedSharding(Mesh(np.array(devices), "rows"), PartitionSpec("rows"))

    data, target = (
        jax.device_put(np.arange(32), sharding(jax.devices())),
        sharding(jax.devices()[::-1]),
    )
    batches = list(jdl.DataLoader(data, batch_size=8, device=target))
    assert [b.sharding for b in batches] == [target] * 4
    assert np.concatenate(batches).tolist() == list(range(32))


def test_a_budget_of_the_largest_integer():
    sampler = jdl.BudgetBatchSampler(
        {"a": [3, 4], "b": [1, 1]}, {"a": sys.maxsize, "b": 2}, shuffle=False
    )
    assert list(sampler) == [[0, 1]]
    buckets = jdl.BucketBatchSampler([1, 1], max_tokens=sys.maxsize, shuffle=False)
    loader = jdl.DataLoader(np.arange(2), batch_sampler=buckets, num_shards=2, shard_index=0)
    assert [batch.tolist() for batch in loader] == [[0, 1]]


def test_an_absurd_count_of_rows_is_refused(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**15, 0)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="a.npy"):
        jdl.FileDataset(tmp_path)
    shards = {"name": "train", "shardLengths": [str(10**15)]}
    info = {"name": "d", "fileFormat": "array_record", "splits": [shards]}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    text = {"pythonClassName": "tensorflow_datasets.core.features.text_feature.Text", "text": {}}
    (tmp_path / "features.json").write_text(json.dumps(text))
    (tmp_path / "d-train.array_record-00000-of-00001").write_bytes(b"x")
    with pytest.raises(ValueError, match="00000-of-00001.*1,000,000,000,000,000 rows"):
        jdl.TFDSDataset(tmp_path, "train")


def test_a_save_that_couldnt_be_read_is_refused_while_saving(tmp_path):
    values = jdl.as_dataset(np.arange(128)).map(lambda i: 2**60 + 1 if i < 64 else 0.5)
    with pytest.raises((ValueError, TypeError), match="exactly"):
        values.save(tmp_path, rows_per_file=64)


def growth(script):
    """The megabytes by which the second part of a script raises the peak."""
    setup, work = script.split("# measured")
    start = "import numpy as np, pyarrow as pa, pyarrow.parquet as pq, jax_dataloader as jdl\n"
    start += "from tests.support import *\n"
    end = "print((peak_memory() - before) >> 20)"
    return int(python("-c", f"{start}{setup}before = reset_peak_memory(){work}{end}"))


@pytest.mark.slow
def test_shuffled_windows_share_their_images(tmp_path):
    script = f"""
images = [np.random.bytes(8000) for _ in range(2000)]
pq.write_table(pa.table({{"image": images}}), "{tmp_path}/a.parquet", 100)
windows = jdl.WindowDataset(jdl.FileDataset("{tmp_path}"), 50, by=False)
# measured
assert sum(len(b["image"]) for b in jdl.DataLoader(windows, batch_size=8, shuffle=True)) == 1951
"""
    assert growth(script) < 150


@pytest.mark.slow
@pytest.mark.parametrize(
    "chain", ["", ".filter(len)", ".filter(lambda b: np.ones(len(b), bool), batched=True)"]
)
def test_saving_large_rows_takes_about_one_file(tmp_path, chain):
    script = f"""
import jax_dataloader._loader.save as saving
saving._FILE_BYTES = 32 << 20
rows = jdl.as_dataset(np.arange(600)).map(lambda i: bytes(8 if i < 8 else 2**19)){chain}
# measured
rows.save("{tmp_path}")
"""
    assert growth(script) < 300


def test_volumes_of_different_sizes(tmp_path):
    for size in (2, 3):
        np.save(tmp_path / f"{size}.npy", np.ones((4, size, 5)))
    with pytest.raises(ValueError, match=r"read=lambda path: \[np.load\(path\)\]"):
        jdl.FileDataset(tmp_path)
    volumes = jdl.FileDataset(tmp_path, read=lambda path: [np.load(path)])
    assert [volume.shape for volume in volumes] == [(4, 2, 5), (4, 3, 5)]


@pytest.mark.parametrize(("name", "format"), [("a.txt", None), ("a.txt", "lines"), ("a.lst", None)])
def test_a_table_with_another_suffix(tmp_path, name, format):
    (tmp_path / name).write_text("1 a.wav\n0 b.wav\n")
    csv = {"delimiter": " ", "names": ["same", "file"]}
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(ValueError, match="format='csv'"):
            jdl.FileDataset(path, csv=csv, format=format)
        assert jdl.FileDataset(path, csv=csv, format="csv")[1] == {"same": 0, "file": "b.wav"}


@pytest.mark.filterwarnings("error:The files will be read at random")
def test_a_sampler_over_a_save_of_the_files(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,4\n2,5\n3,6\n")
    dataset = jdl.FileDataset(tmp_path / "a.csv")
    options = {"batch_size": 3, "sampler": jdl.WeightedSampler([0, 1, 0])}
    with pytest.warns(UserWarning, match=r"dataset.save\(folder\)"):
        jdl.DataLoader(dataset, **options)
    dataset.save(tmp_path / "save")
    batch = next(jdl.DataLoader(jdl.FileDataset(tmp_path / "save"), **options))
    assert batch["y"].tolist() == [5, 5, 5]
