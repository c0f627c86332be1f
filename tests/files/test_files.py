"""FileDataset: formats, files as people save them, the index, and damage."""

import gzip
import json
import os
import subprocess
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.files.written import FORMATS, SAMPLES, add, numbers, write
from tests.support import BACKENDS, assert_same_tree, examples, python, whole


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format(backend, suffix, tmp_path):
    dataset = jdl.FileDataset(write(tmp_path, suffix, [700, 0, 1, 299], 64))
    assert len(dataset) == 1000 and [int(dataset[i]["n"]) for i in (999, 0, 700, 300, -2)] == [
        999,
        0,
        700,
        300,
        998,
    ]
    assert numbers(jdl.DataLoader(dataset, backend, 96)) == list(range(1000))
    batches = list(
        jdl.DataLoader(dataset, backend, 96, shuffle=True, shuffle_buffer=200, with_info=True)
    )
    rows = numbers(batch.data for batch in batches)
    assert (
        sorted(rows)
        == list(range(1000))
        != rows
        == np.concatenate([b.index for b in batches]).tolist()
    )
    with pytest.warns(UserWarning, match="read at random"):
        assert numbers([whole(dataset, backend, sampler=[900, 3, 3, 701])]) == [900, 3, 3, 701]


@pytest.mark.parametrize(
    "backend, suffix",
    [("jax", "jsonl.zst"), ("jax", "tar"), *((each, "parquet") for each in BACKENDS)],
)
def test_files_with_worker_processes(backend, suffix, tmp_path):
    chain = jdl.FileDataset(write(tmp_path, suffix, [300, 200], 50)).map(
        lambda row: {"n": -int(row["n"])}
    )
    options = {"batch_size": 32, "shuffle": True, "shuffle_buffer": 100}
    with jdl.DataLoader(chain, backend, num_workers=2, worker_type="process", **options) as loader:
        assert_same_tree(list(loader), list(jdl.DataLoader(chain, **options)))


def test_json_lines_as_people_save_them(backend, tmp_path):
    lines = [
        '{"v": "a\u2028b"}',
        '{"v": "2024-01-01"}',
        f'{{"v": {2**64}}}',
        '{"v": NaN}',
        "[1, 2]",
        "null",
    ]
    text = "\ufeff\r\n" + "\r\n\r\n \t\n".join(lines)
    for name in ("a.JSONL", "b.json", "c.ndjson"):
        (tmp_path / name).write_text(text, "utf-8", newline="")
    assert repr(whole(jdl.FileDataset(tmp_path), backend, collate_fn=SAMPLES)) == repr(
        [json.loads(s) for s in lines] * 3
    )


def test_json_arrays_and_lines_of_arrays(tmp_path):
    for text, rows in [
        ("\ufeff [1,\n2]\n", [1, 2]),
        ("[1, 2]", [1, 2]),
        ("[1]\n[2]\n", [[1], [2]]),
        ("[]", []),
        ("\n", []),
    ]:
        (tmp_path / "a.json").write_text(text, "utf-8")
        assert list(jdl.FileDataset(tmp_path)) == rows
    (tmp_path / "a.json").write_text('{"tags": ["a", "b"]}\n{"tags": ["c", "d"]}')
    assert whole(jdl.FileDataset(tmp_path)) == {"tags": [["a", "b"], ["c", "d"]]}


def test_a_bad_line(backend, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"n": 0}\n\n{"n": \n{"n": 2}\n"caf\xe9"\n')
    dataset = jdl.FileDataset(tmp_path)
    with pytest.raises(ValueError, match="line 3 of .*a.jsonl"):
        whole(dataset, backend)
    for data in (dataset, dataset.filter(len)):
        loader = jdl.DataLoader(data, backend, 9, on_error="skip")
        with pytest.warns(UserWarning, match="line (3|5 of .*not UTF-8)"):
            assert numbers(loader) == [0, 2] and loader.skipped == [1, 3]


@pytest.mark.parametrize("suffix", [each for each in FORMATS if each != "jsonl"])
def test_a_file_that_is_cut_short(suffix, tmp_path):
    (file,) = write(tmp_path, suffix, [2000], 100).iterdir()
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2 // 8 * 8])
    with pytest.raises((OSError, ValueError), match=file.name):
        jdl.FileDataset(tmp_path)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl", "tar"])
def test_a_file_that_is_rewritten(backend, suffix, tmp_path):
    dataset = jdl.FileDataset(write(tmp_path, suffix, [5], 9))
    write(tmp_path, suffix, [6], 9)
    with pytest.raises(ValueError, match=f"00000.{suffix}: it has changed"):
        whole(dataset, backend)
    assert len(jdl.FileDataset(tmp_path)) == 6


def test_what_else_lies_in_a_folder(backend, tmp_path):
    (tmp_path / "deep/_temporary").mkdir(parents=True)
    (
        write(tmp_path / "deep", "parquet", [2], 9),
        write(tmp_path / "deep/_temporary", "parquet", [5], 9),
    )
    for name in ("_SUCCESS", ".00000.parquet.crc", "._00000.parquet", "README.md", "table.csv"):
        (tmp_path / name).write_text("other")
    pq.write_table(pa.table({"n": np.arange(0)}), tmp_path / "empty.PARQUET")
    (tmp_path / "link [1].parquet").symlink_to(tmp_path / "deep/00000.parquet")
    for paths in (
        tmp_path,
        f"{tmp_path}/*",
        f"file://{tmp_path}/**/*.parquet",
        [tmp_path / "link [1].parquet", tmp_path / "deep"],
    ):
        assert numbers([whole(jdl.FileDataset(paths), backend)]) == [0, 1, 0, 1]
    assert (
        list(jdl.DataLoader(jdl.FileDataset(tmp_path / "empty.PARQUET"), backend, shuffle=True))
        == []
    )
    for paths, options, message in [
        (f"{tmp_path}/*.jsonl", {}, "matches no file"),
        (tmp_path / "missing", {}, "no file or folder"),
        (tmp_path / "README.md", {}, "not of a known format.*read="),
        (tmp_path, {"columns": ["m"]}, r"no column 'm'.*\['n'\]"),
        (tmp_path, {"max_row_bytes": 9}, "max_row_bytes is for"),
        (tmp_path, {"read": list, "columns": ["n"]}, "no effect with read="),
        (tmp_path, {"index": tmp_path / "table.csv"}, "index must name a .json file"),
        (tmp_path, {"storage_options": {"anon": True}}, "storage_options"),
    ]:
        with pytest.raises((OSError, ValueError), match=message):
            jdl.FileDataset(paths, **options)


def test_parquet_files_that_differ(backend, tmp_path):
    lists = pa.array([[1, 2], [3, 4]], pa.list_(pa.int8()))
    a = {
        "n": [0, 1],
        "maybe": [1, 2],
        "ids": lists,
        "pair": lists.cast(pa.list_(pa.int8(), 2)),
        "s": [{"x": 1, "y": 1}] * 2,
    }
    b = {
        **a,
        "maybe": [None, 3],
        "ids": pa.array([[], [5]], pa.large_list(pa.int8())),
        "s": [{"x": 1, "y": None}, {"x": 1, "y": 2}],
    }
    pq.write_table(pa.table(a), tmp_path / "a.parquet")
    expected = {
        "n": np.arange(2),
        "maybe": [1, 2],
        "ids": list(np.int8([[1, 2], [3, 4]])),
        "pair": np.int8([[1, 2], [3, 4]]),
        "s": {"x": np.array([1, 1]), "y": [1, 1]},
    }
    for statistics in (True, False):
        pq.write_table(
            pa.table(dict(reversed(b.items()))), tmp_path / "b.parquet", write_statistics=statistics
        )
        one, two = jdl.DataLoader(jdl.FileDataset(tmp_path), backend, 2)
        assert_same_tree(one, expected)
        assert list(two) == list(one) and two["maybe"] == [None, 3]
    padded = whole(jdl.FileDataset(tmp_path, columns=["ids"]), backend, collate_fn=jdl.PadCollate())
    assert_same_tree(padded, {"ids": np.int8([[1, 2], [3, 4], [0, 0], [5, 0]])})
    pq.write_table(pa.table({**a, "n": [0.0, 1]}), tmp_path / "c.parquet")
    with pytest.raises(ValueError, match="'n' is int64 in .*a.parquet but double in .*c.parquet"):
        jdl.FileDataset(tmp_path)
    pq.write_table(pa.table({"n": [0]}), tmp_path / "c.parquet")
    with pytest.raises(ValueError, match="a.parquet has the column .*c.parquet doesn't"):
        jdl.FileDataset(tmp_path)


def test_a_folder_that_hugging_face_has_saved(backend, tmp_path):
    datasets.Dataset.from_dict({"n": range(2500)}).save_to_disk(tmp_path, num_shards=2)
    assert numbers(jdl.DataLoader(jdl.FileDataset(tmp_path), backend, 99)) == list(range(2500))


def test_tar_files_as_people_make_them(backend, tmp_path):
    (tmp_path / "data").mkdir()
    with tarfile.open(tmp_path / "data/a.tar", "w") as archive:
        add(archive, "./", kind=tarfile.DIRTYPE), add(archive, "./v1.0", kind=tarfile.DIRTYPE)
        for name in (
            "./v1.0/._a.jpg",
            "./v1.0/a.JPG",
            "./v1.0/._a.seg.png",
            "./v1.0/a.seg.png",
            "README",
            "../x.jpg",
            f"{'é' * 99}.jpg",
        ):
            add(archive, name, name[-3:].encode())
    assert whole(jdl.FileDataset(tmp_path), backend, collate_fn=SAMPLES) == [
        {"__key__": "v1.0/a", "jpg": b"JPG", "seg.png": b"png"},
        {"__key__": "../x", "jpg": b"jpg"},
        {"__key__": "é" * 99, "jpg": b"jpg"},
    ]
    assert [path.name for path in tmp_path.rglob("*")] == ["data", "a.tar"] and not os.path.exists(
        "../x.jpg"
    )
    for name in ("a.x", "b.x", "a.y"):
        (tmp_path / name).write_text(name)
    subprocess.run(["tar", "czf", "b.tgz", "a.x", "b.x", "a.y"], cwd=tmp_path, check=True)
    with pytest.raises(ValueError, match="b.tgz.*'a'.*--sort=name"):
        jdl.FileDataset(tmp_path / "b.tgz")


@pytest.mark.slow
def test_a_row_past_the_limit_is_refused_in_bounded_memory(tmp_path):
    for name in ("a.jsonl.gz", "b.json.gz"):
        (tmp_path / name).write_bytes(
            gzip.compress(b"[\n" * ("b" in name)) + gzip.compress(b"1" * 2**24) * 200
        )
    member = tarfile.TarInfo("a.bin")
    member.size = 2**32
    (tmp_path / "c.tar.gz").write_bytes(
        gzip.compress(member.tobuf()) + gzip.compress(bytes(2**24)) * 256
    )
    script = f"""
import glob, jax_dataloader as jdl
from tests.support import peak_memory
for path in glob.glob("{tmp_path}/*"):
    try:
        jdl.FileDataset(path, max_row_bytes=2**22)
    except ValueError as error:
        print("max_row_bytes" in str(error) and path in str(error) and peak_memory() < 200e6)
"""
    assert python("-c", script).split() == ["True"] * 3


def test_a_read_function_and_the_index(backend, tmp_path):
    (tmp_path / "a.txt").write_text("1 2 3")
    calls.clear()
    indexed = partial(jdl.FileDataset, tmp_path, index=tmp_path / "index.json")
    for _ in range(2):
        dataset = indexed(read=words)
    assert calls == [str(tmp_path / "a.txt")] and whole(dataset, backend) == ["1", "2", "3"]
    assert [len(indexed(read=lambda p, n=n: words(p)[:n])) for n in (1, 2)] == [
        1,
        2,
    ]
    assert len(indexed(read=lambda path: words(path) * 2)) == 6
    for text, change in (("1 2  ", "fewer"), ("1 2 3", "more")):
        before = (tmp_path / "a.txt").stat()
        (tmp_path / "a.txt").write_text(text)
        os.utime(tmp_path / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(ValueError, match=f"(?s){change} rows.*a.txt"):
            whole(indexed(read=words), backend)
        assert whole(indexed(read=words), backend) == text.split()
    with pytest.raises(TypeError, match=r"return \[row\]"):
        jdl.FileDataset(tmp_path, read=lambda path: {"text": path})


calls = []


def words(path):
    calls.append(path)
    return Path(path).read_text().split()


def test_a_damaged_or_unwritable_index(tmp_path, monkeypatch, capsys):
    index = write(tmp_path, "jsonl", [3, 4], 9) / "index.json"
    assert (
        len(jdl.FileDataset(tmp_path, index=index)) == 7
        and "Counting rows" in capsys.readouterr().err
    )
    assert len(jdl.FileDataset(tmp_path, index=index)) == 7 and not capsys.readouterr().err
    good = index.read_text()
    for damaged in (good[:50], good.replace("[3]", "[2]"), "[]", "\0" * 999):
        index.write_text(damaged)
        assert len(jdl.FileDataset(tmp_path, index=index)) == 7 and json.loads(
            index.read_text()
        ) == json.loads(good)
    index.write_text(theirs := json.dumps([{"n": n} for n in range(20)]))
    with pytest.raises(ValueError, match="must not be overwritten"):
        jdl.FileDataset(tmp_path, index=index)
    assert index.read_text() == theirs
    monkeypatch.setenv("XDG_CACHE_HOME", str(index))  # no folder can be made in a file
    assert len(jdl.FileDataset(f"{tmp_path}/*.jsonl")) == 7


@pytest.mark.slow
def test_four_hosts_count_at_once(tmp_path, capsys):
    index = write(tmp_path, "jsonl.gz", [50] * 300, 9) / "index.json"
    script = (
        f"import jax_dataloader as jdl; print(len(jdl.FileDataset('{tmp_path}', index='{index}')))"
    )
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(python, ["-c"] * 4, [script] * 4)) == ["15000\n"] * 4
    jdl.FileDataset(tmp_path, index=index)
    assert not capsys.readouterr().err and len(list(tmp_path.iterdir())) == 301


@pytest.mark.slow
def test_many_tiny_files_under_a_limit_on_open_files(tmp_path):
    for name, suffix, count in (("a", "jsonl", 2000), ("b", "parquet", 300), ("c", "arrow", 300)):
        write(tmp_path / name, suffix, [2] * count, 9)
    script = f"""
import resource, sys, numpy as np, jax_dataloader as jdl
sys.modules["pandas"] = None  # or pyarrow would import it, which is slow
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
a, b, c = (jdl.FileDataset("{tmp_path}/" + name) for name in "abc")
rows = np.concatenate([batch["n"] for batch in jdl.DataLoader(a, batch_size=99, shuffle=True)])
mixture = jdl.MixedDataset([a, b, c] * 4, [1] * 12)
batch = next(jdl.DataLoader(mixture, batch_size=999, shuffle=True, shuffle_buffer=64))
print(sorted(rows) == list(range(4000)), len(batch["n"]))
"""
    assert python("-c", script) == "True 999\n"


@pytest.mark.slow
@settings(max_examples=examples(130))
@given(
    st.sampled_from(FORMATS),
    st.floats(0, 1),
    st.sampled_from(["cut", "flip", "grow"]),
    st.booleans(),
)
def test_damage_gives_the_right_rows_or_names_the_file(suffix, where, damage, counted):
    # Plain JSON, tar and Arrow have no checksums, so a changed value, or whole lines lost, is just other data.
    if damage == "flip" and not counted and not suffix.endswith(("gz", "bz2", "xz", "parquet")):
        damage = "cut"
    with tempfile.TemporaryDirectory() as folder:
        file = sorted(write(Path(folder), suffix, [70, 300], 100).iterdir())[1]
        dataset, data = jdl.FileDataset(folder) if counted else None, file.read_bytes()
        at = max(1, int(where * (len(data) - 1)))
        at -= suffix == "jsonl" and b"\n" in data[at - 1 : at + 1] and 3
        at = (
            min(at, len(data) // 2) if (damage, suffix) == ("flip", "parquet") else at
        )  # nor has its footer
        changed = {
            "cut": data[:at],
            "flip": data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :],
            "grow": data + b"junk",
        }
        file.write_bytes(changed[damage])
        os.utime(file, (1, 1))
        try:
            rows = numbers(
                jdl.DataLoader(dataset or jdl.FileDataset(folder), batch_size=50, shuffle=True)
            )
        except (OSError, ValueError) as error:
            assert file.name in str(error)
        else:
            assert sorted(rows) == list(range(370))
