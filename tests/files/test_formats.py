"""Unusual but ordinary files, and errors that name the file and the row."""

import gzip
import io
import json
import os
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_dataloader as jdl
from jax_dataloader._formats import json_array
from tests.files.written import SAMPLES, add, numbers, write, write_table
from tests.support import assert_same_tree, first, notes, python, whole

pytestmark = pytest.mark.filterwarnings("ignore:The data has only", "ignore:Skipped")


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_maps_and_lists_that_are_all_empty(backend, suffix, tmp_path):
    pairs = pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8()))
    write_table(pa.table({"map": pairs, "ids": [[], []]}), tmp_path / f"a.{suffix}")
    ids = pa.array([[1, 2], [3]], pa.list_(pa.int16()))
    write_table(pa.table({"map": pairs, "ids": ids}), tmp_path / f"b.{suffix}")
    batches = list(jdl.DataLoader(jdl.FileDataset(tmp_path), backend, 2))
    maps = [[("k", 1)], []]
    assert_same_tree(
        batches,
        [
            {"map": maps, "ids": [np.int16([])] * 2},
            {"map": maps, "ids": [np.int16([1, 2]), np.int16([3])]},
        ],
    )


def test_zstandard_with_a_long_window(tmp_path):
    zstd = pytest.importorskip(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
    with zstd.ZstdFile(tmp_path / "a.jsonl.zst", "w") as file:
        file.write(b"1\n2\n")
    frame = bytearray((tmp_path / "a.jsonl.zst").read_bytes())
    assert (
        not frame[4] & 0x20
    )  # so the next byte is the window, which `zstd --long=31` sets to 2 GB
    frame[5] = 31 - 10 << 3
    (tmp_path / "a.jsonl.zst").write_bytes(frame)
    assert list(jdl.FileDataset(tmp_path)) == [1, 2]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("indent", [None, 0, 2])
def test_one_value_in_a_file(name, indent, tmp_path):
    value = {"words": ["a", "b"], "inner": [{"n": 1}]}
    for content, rows in ((value, [value]), ([value, value], [value, value])):
        (tmp_path / name).write_text(json.dumps(content, indent=indent))
        assert list(jdl.FileDataset(tmp_path)) == rows
    (tmp_path / name).write_text(json.dumps(value, indent=2) * 2)
    with pytest.raises(ValueError, match=name):
        jdl.FileDataset(tmp_path)


def test_a_lone_line_that_is_an_array(tmp_path):
    (tmp_path / "a.jsonl").write_text("[1, 2]\n")
    assert list(jdl.FileDataset(tmp_path)) == [[1, 2]]
    chat = [{"role": "user"}, {"role": "assistant"}]
    for name, count in (("a", 2), ("b", 1)):
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps(chat)}\n" * count)
    assert list(jdl.FileDataset(tmp_path)) == [chat] * 3


VALUES = st.recursive(
    st.none() | st.integers() | st.text('\\"[]{},é \n', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text('\\",]', max_size=3), inner, max_size=2)
    ),
    max_leaves=6,
)


@given(st.lists(VALUES, max_size=5), st.sampled_from([None, 1]), st.integers(1, 9))
def test_arrays_are_cut_as_json_reads_them(values, indent, block):
    text = json.dumps(values, indent=indent, ensure_ascii=False).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_array, "_BLOCK", block)
        assert [
            json.loads(each) for each, _ in json_array.elements(io.BytesIO(text), 999)
        ] == values
        with pytest.raises(ValueError, match="no end"):
            list(json_array.elements(io.BytesIO(text[:-1]), 999))


def test_json_rows_with_other_keys(backend, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 0}\n\n{"n": 1}\n{"note": "x", "n": 2}\n')
    assert_same_tree(whole(jdl.FileDataset(tmp_path, columns="n"), backend), {"n": np.arange(3)})
    with pytest.raises(ValueError, match=r"a.jsonl, row 2 on line 4\) has the fields.*columns="):
        whole(jdl.FileDataset(tmp_path), backend)
    with pytest.raises(ValueError, match="line 1 of .*a.jsonl: it has no field 'note'"):
        whole(jdl.FileDataset(tmp_path, columns=["note"]), backend)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl.gz", "tar"])
@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 1, "worker_type": "process"}], ids=["alone", "process"]
)
def test_a_failing_function_names_the_file_and_row(suffix, workers, tmp_path):
    def fail(row):
        return [1 // (int(row["n"]) - 13)]

    files = jdl.FileDataset(write(tmp_path, suffix, [10, 10], 4))
    collate = jdl.on_samples(lambda rows: list(map(fail, rows)))
    cases = [
        (files.map(fail), {}),
        (files, {"collate_fn": collate}),
        (jdl.MixedDataset([[[1]], files.filter(len).map(fail).pack(4, 50256)], [0, 1]), {}),
        (jdl.Subset(jdl.ConcatDataset([files, files]), [33, 2]), {"collate_fn": collate}),
    ]
    for dataset, options in cases[: 1 if workers else None]:
        with pytest.raises(ZeroDivisionError) as caught:
            first(jdl.DataLoader(dataset, shuffle=True, **options, **workers), 99)
        assert f"00001.{suffix}, row 3" in notes(caught)
        assert ("__key__ '13'" in notes(caught)) == (suffix == "tar")


def test_what_skipping_covers(backend, tmp_path):
    lines = [f'{{"n": {n}}}' if n // 4 != 1 else "{" for n in range(12)]
    lines[9] = '{"n":' * 600 + "1" + "}" * 600
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    files, skip = jdl.FileDataset(tmp_path), {"on_error": "skip"}
    loader = jdl.DataLoader(files, backend, 4, **skip)
    assert numbers(loader) == [0, 1, 2, 3, 8, 10, 11] and loader.skipped == [4, 5, 6, 7, 9]
    shard = jdl.DataLoader(files, backend, 2, num_shards=3, shard_index=1, **skip)
    assert_same_tree(list(shard), [{"n": np.arange(0)}] * 2)
    loader = jdl.DataLoader(jdl.WindowDataset(files, 2, stride=2, by=False), backend, 9, **skip)
    assert next(loader)["n"].tolist() == [[0, 1], [2, 3], [10, 11]] and loader.skipped == [2, 3, 4]
    loader = jdl.DataLoader(jdl.as_dataset([[1, 2], [3] * 9, [4]]).pack(3, 0), backend, **skip)
    assert [b["inputs"].tolist() for b in loader] == [[[1, 2, 4]]] and loader.skipped == [1]


def test_tar_damage_between_members(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        add(archive, "a.x", b"1"), add(archive, "b.x", b"2")
    good = (tmp_path / "a.tar").read_bytes()
    second = good.index(b"b.x")
    for damaged in (good[:second], good[:second] + b"c" + good[second + 1 :]):
        (tmp_path / "a.tar").write_bytes(damaged)
        with pytest.raises(ValueError, match="a.tar.*damaged or cut short"):
            jdl.FileDataset(tmp_path)


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_of_an_arrow_stream(deltas, tmp_path):
    def batch(i):
        words = [str(n) for n in (range(i // 2 + 1) if deltas else [i // 2])]
        coded = pa.DictionaryArray.from_arrays([len(words) - 1], words)
        return pa.record_batch({"a": coded, "b": pa.array([str(i // 3)]).dictionary_encode()})

    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    with pa.ipc.new_stream(tmp_path / "a.arrow", batch(0).schema, options=options) as writer:
        for i in range(9):
            writer.write_batch(batch(i))
    expected = [{"a": str(i // 2), "b": str(i // 3)} for i in range(9)]
    assert whole(jdl.FileDataset(tmp_path), collate_fn=SAMPLES) == expected


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [1000, 2_000_000], ids=["read", "mapped"])
def test_an_arrow_file_cut_during_an_epoch(chunk, tmp_path):
    write_table(pa.table({"n": np.arange(2_000_000)}), tmp_path / "a.arrow", chunk)
    script = f"""
import os, time, jax_dataloader as jdl
next(batches := iter(jdl.DataLoader(jdl.FileDataset("{tmp_path}"), batch_size=500)))
time.sleep(0.02)
os.truncate("{tmp_path}/a.arrow", 4096)
try:
    list(batches)
except (OSError, ValueError) as error:
    print(error)
"""
    assert "a.arrow" in python("-c", script)


@pytest.mark.slow
def test_huge_json_gets_an_answer_in_bounded_memory(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"\n" * 2**24) * 256)
    (tmp_path / "b.json").write_bytes(b"[" + b'{"a":1},' * 25_000_000 + b'{"a":2}]')
    script = f"""
import jax_dataloader as jdl
from tests.support import peak_memory
try:
    jdl.FileDataset("{tmp_path}/a.jsonl.gz")
except ValueError as error:
    print("blank lines" in str(error))
dataset = jdl.FileDataset("{tmp_path}/b.json")
print(len(dataset), next(jdl.DataLoader(dataset, shuffle=True, shuffle_buffer=10_000))["a"], peak_memory() < 200e6)
"""
    assert python("-c", script, timeout=60) == "True\n25000001 [1] True\n"
    os.remove(tmp_path / "b.json")


def test_types_come_from_the_first_file_that_has_rows(tmp_path):
    for i, text in enumerate(["a,b\n", "a,b\n", "a,b\n1,x\n"]):
        (tmp_path / f"part-{i}.csv").write_text(text)
    batch = whole(jdl.FileDataset(tmp_path, count=False))
    assert_same_tree(batch, {"a": np.array([1]), "b": ["x"]})


@pytest.mark.parametrize("count", [True, False])
def test_npy_shards_of_text(count, tmp_path):
    np.save(tmp_path / "0.npy", ["cat"]), np.save(tmp_path / "1.npy", ["horse"])
    assert list(whole(jdl.FileDataset(tmp_path, count=count))) == ["cat", "horse"]


def test_parquet_that_is_named_after_its_codec(tmp_path):
    write_table(pa.table({"n": [1]}), plain := tmp_path / "df.parquet")
    named = tmp_path / "df.parquet.gzip"
    named.write_bytes(gzip.compress(plain.read_bytes()))
    with pytest.raises(ValueError, match="may be a copy of df.parquet"):
        jdl.FileDataset(tmp_path)
    with pytest.raises(ValueError, match="Unpack it"):
        jdl.FileDataset(named)
    plain.replace(named)
    assert list(jdl.FileDataset(tmp_path)) == [{"n": 1}]
