"""Rows that lack a field, and chats whose turns have different keys."""

import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.support import ROOT, examples, whole

CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": 2.5}}}
PLAIN = {"messages": [{"role": "user", "content": "é"}, {"role": "assistant", "content": "Hi"}]}
WITH_TOOLS = {
    "messages": [{"role": "user", "content": "Add"}, {"role": "assistant", "tool_calls": [CALL]}],
    "tools": [{"name": "add"}, {"name": "now", "parameters": {}}],
}


def chats(path, rows, **options):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return jdl.FileDataset(path, **options)


@pytest.mark.parametrize("count", [True, False])
def test_defaults_of_json(tmp_path, count, backend):
    path, rows = tmp_path / "a.jsonl", [PLAIN, WITH_TOOLS]
    with pytest.raises(ValueError, match="defaults={'tools': None}"):
        whole(chats(path, rows, columns=["tools"], count=count))
    dataset = chats(path, rows, defaults={"tools": None}, count=count)
    assert list(dataset) == [{**PLAIN, "tools": None}, WITH_TOOLS]
    assert whole(dataset, backend)["tools"] == [None, WITH_TOOLS["tools"]]
    picked = chats(path, [{"w": 2}, {"x": 0}], columns=["w"], defaults={"w": 1}, count=count)
    assert whole(picked, backend)["w"].tolist() == [2, 1]


def test_each_row_has_its_own_default(tmp_path):
    dataset = chats(tmp_path / "a.jsonl", [{}, {}, {"a": None}], defaults={"a": []})
    dataset[0]["a"].append(1)
    assert list(dataset) == [{"a": []}, {"a": []}, {"a": None}]


@pytest.mark.parametrize("count", [True, False])
@pytest.mark.parametrize("columns", [None, ["txt"]])
def test_defaults_of_tar(tmp_path, count, columns, backend):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ("0.jpg", "1.jpg", "1.txt"):
            member = tarfile.TarInfo(name)
            member.size = len(name)
            archive.addfile(member, io.BytesIO(name.encode()))
    dataset = jdl.FileDataset(tmp_path, columns=columns, defaults={"txt": b""}, count=count)
    assert whole(dataset, backend)["txt"] == [b"", b"1.txt"]


def test_defaults_that_would_have_no_effect(tmp_path):
    np.save(tmp_path / "a.npy", [1])
    with pytest.raises(ValueError, match="defaults is for files of these formats: jsonl"):
        jdl.FileDataset(tmp_path, defaults={"a": 0})
    path = tmp_path / "a.jsonl"
    for options, cause in [
        ({"defaults": ["a"]}, "must be a dict"),
        ({"defaults": {"a": 0}, "columns": ["b"]}, "which columns lacks"),
        ({"defaults": {"a": 0}, "read": open}, "no effect with read="),
        ({"defaults": {"a": 0}}, "line 1 of .* holds a list"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            list(chats(path, [[1]], **options))


@pytest.mark.parametrize("rows_per_file", [None, 30])
def test_a_save_keeps_chats_as_they_are(tmp_path, rows_per_file, backend):
    rows = [PLAIN] * 70 + [WITH_TOOLS] + [PLAIN] * 40
    dataset = chats(tmp_path / "a.jsonl", rows, defaults={"tools": None})
    dataset.save(tmp_path / "save", rows_per_file=rows_per_file)
    again = jdl.FileDataset(tmp_path / "save")
    assert json.dumps(list(again)) == json.dumps(list(dataset))
    assert whole(again, backend)["messages"] == [row["messages"] for row in rows]


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(0, 9) | st.text("aé", max_size=2)
VALUES = st.recursive(
    LEAVES,
    lambda v: st.lists(v, max_size=2) | st.dictionaries(st.sampled_from("ab"), v),
    max_leaves=3,
)
TURNS = st.dictionaries(st.sampled_from("xyz"), VALUES).map(lambda turn: {"role": "user", **turn})


@settings(max_examples=examples(25))
@given(
    st.lists(st.none() | st.lists(TURNS, max_size=2), min_size=1, max_size=4), st.integers(1, 40)
)
def test_any_chats_come_back(tmp_path_factory, kinds, repeats):
    folder = tmp_path_factory.mktemp("chats")
    rows = [{"messages": turns} for turns in kinds if turns != [] for _ in range(repeats)]
    chats(folder / "a.jsonl", rows).save(folder / "save", rows_per_file=50)
    assert json.dumps(list(jdl.FileDataset(folder / "save"))) == json.dumps(rows)


def test_only_a_file_with_json_is_of_format_2(tmp_path):
    rows = [PLAIN, {"messages": WITH_TOOLS["messages"]}]
    chats(tmp_path / "a.jsonl", rows).save(tmp_path / "save", rows_per_file=1)
    chats(tmp_path / "b.jsonl", rows[:1]).save(tmp_path / "plain")
    for name, expected in [("save/part-00001", 2), ("plain/part-00000", 1)]:
        metadata = pa.ipc.open_file(tmp_path / f"{name}.jdl.arrow").schema.metadata
        assert json.loads(metadata[b"jax_dataloader"])["format"] == expected


def test_a_stored_save_of_format_2(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/save-2", tmp_path / "save")
    assert list(jdl.FileDataset(folder)) == [{**PLAIN, "tools": None}, WITH_TOOLS]
