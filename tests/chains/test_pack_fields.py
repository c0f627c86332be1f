"""pack_fields, max_segments and repeat(count)."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.chains.packed_loaders import documents, rows_of
from tests.support import Items, assert_same_tree, examples, first, saved, whole

PAIRS = [
    {"source": [1, 2], "target": [3]},
    {"source": [4], "target": [5, 6]},
    {"source": [], "target": [7]},
]


def test_a_row(backend):
    batch = whole(
        jdl.as_dataset(PAIRS).pack_fields({"source": 4, "target": 5}, pad_value={"target": -1}),
        backend,
    )
    expected = {
        "source": np.array([[1, 2, 4, 0]]),
        "source_segment_ids": np.int32([[1, 1, 2, 0]]),
        "source_positions": np.int32([[0, 1, 0, 0]]),
        "target": np.array([[3, 5, 6, 7, -1]]),
        "target_segment_ids": np.int32([[1, 2, 2, 3, 0]]),
        "target_positions": np.int32([[0, 0, 1, 0, 0]]),
    }
    assert_same_tree(batch, expected)


def unpacked(batches, names):
    """The documents of each row, with their fields as tuples of entries."""
    for batch in batches:
        for row in (dict(zip(batch, values)) for values in zip(*batch.values())):
            count = max(row[f"{name}_segment_ids"].max() for name in names)
            found = []
            for number in range(1, count + 1):
                places = [row[f"{name}_segment_ids"] == number for name in names]
                for name, picks in zip(names, places):
                    assert row[f"{name}_positions"][picks].tolist() == list(range(picks.sum()))
                found.append(tuple(row[n][picks].tobytes() for n, picks in zip(names, places)))
            yield found


def picture(number, words, patches):
    values = number + np.arange(patches * 6, dtype=np.float32).reshape(-1, 2, 3) / 8
    return {"text": np.full(words, number, np.int32), "patches": values}


@settings(max_examples=examples(15))
@given(
    count=st.integers(1, 600),
    lengths=st.tuples(st.integers(1, 12), st.integers(1, 6)),
    most=st.none() | st.integers(1, 4),
    truncate=st.booleans(),
    shards=st.integers(1, 2),
    seed=st.integers(0, 99),
)
def test_every_document_comes_once_and_whole(count, lengths, most, truncate, shards, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, np.add(lengths, 1 + truncate), (count, 2)).tolist()
    rows = [picture(number, *size) for number, size in enumerate(sizes)]
    room = dict(zip(("text", "patches"), lengths))
    packed = jdl.as_dataset(rows).pack_fields(room, max_segments=most, truncate=truncate)
    options = {"num_shards": shards, "generator": seed, "pad_batches": True}
    loaders = (
        jdl.DataLoader(packed, "jax", 32, True, shard_index=i, **options) for i in range(shards)
    )
    found = list(unpacked((batch.data for loader in loaders for batch in loader), room))
    cut = (tuple(row[name][:length].tobytes() for name, length in room.items()) for row in rows)
    assert Counter(sum(found, [])) == Counter(each for each in cut if any(each))
    assert max(map(len, found), default=0) <= (most or 99)


def pairs(count):
    lengths = np.random.default_rng(0).lognormal(np.log(25), 0.6, (count, 2)).clip(1, 256)
    return [
        {"source": [i + 1] * a, "target": [i + 1] * b}
        for i, (a, b) in enumerate(lengths.astype(int))
    ]


def test_rows_are_as_full_as_grains():
    import grain

    room = {"source": 256, "target": 256}
    rows = [{name: np.array(values) for name, values in row.items()} for row in pairs(1500)]
    theirs = grain.experimental.FirstFitPackIterDataset(
        grain.MapDataset.source(rows).to_iter_dataset(grain.ReadOptions(0, 0)),
        length_struct=room,
        num_packing_bins=32,
    )
    assert len(whole(jdl.as_dataset(rows).pack_fields(room))["source"]) <= len(list(theirs))


def test_lanes_and_resume(backend):
    packed = jdl.as_dataset(pairs(100)).repeat().pack_fields({"source": 256, "target": 256})

    def make(backend, size, **options):
        return jdl.DataLoader(packed, backend, size, True, generator=1, num_lanes=2, **options)

    loader = make("jax", 4)
    sources = np.concatenate([batch["source"] for batch in first(loader, 4)])
    assert len(np.unique(sources)) > 90
    assert all(len(set(row)) == len(row) for row in unpacked(first(loader, 9), ["source"]))
    shard = make(backend, 2, num_shards=2, shard_index=1)
    shard.load_state_dict(saved(loader))
    assert_same_tree(next(shard), {name: array[2:] for name, array in next(loader).items()})


def test_the_order_is_pinned():
    packed = jdl.as_dataset(pairs(100)).pack_fields({"source": 256, "target": 256})
    row = next(jdl.DataLoader(packed, shuffle=True, generator=0))
    starts = (row["source_positions"] == 0) & (row["source"] > 0)
    assert row["source"][starts].tolist() == [85, 45, 13, 89, 58, 6, 63, 5]
    twice = whole(jdl.as_dataset(np.arange(5)).repeat(2), shuffle=True, generator=0)
    assert twice.tolist() == [0, 3, 4, 2, 1, 1, 0, 4, 2, 3]


def test_lists_of_patches_in_parquet(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    patches = pa.array([[], [], [[1, 2], [3, 4]]], pa.list_(pa.list_(pa.float32())))
    table = pa.table({"text": [[1], [2], [3]], "patches": patches})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    batch = whole(jdl.FileDataset(tmp_path).pack_fields({"text": 3, "patches": 3}))
    assert_same_tree(batch["patches"], np.float32([[[1, 2], [3, 4], [0, 0]]]))


def test_a_window_of_large_rows_is_short():
    def logits(number):
        return {"logits": np.zeros((4, 2**21), bool)}

    rows = jdl.as_dataset(range(12)).map(logits).pack_fields({"logits": 4})
    loader = jdl.DataLoader(rows)
    next(loader)
    assert saved(loader)["mark"]["lanes"]["0"]["rows"] == 8


GOOD = {"text": [1], "patches": np.ones((1, 3))}


@pytest.mark.parametrize("before", [1, 600])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (GOOD | {"text": [1] * 9}, r"row \d+\) has 9 entries in field 'text'.*truncate=True"),
        (GOOD | {"patches": np.ones((2, 4))}, r"'patches'.*row \d+\) has the shape \(4,\).*\(3,\)"),
        (GOOD | {"patches": np.ones(3)}, r"'patches'.*row \d+\) has the shape \(\)"),
        (GOOD | {"patches": [[1, 2, 3], [4]]}, r"'patches'.*row \d+\) has .*no array"),
        (GOOD | {"patches": None}, r"'patches'.*row \d+\) has None.*empty array"),
        (GOOD | {"text": 1}, r"'text'.*row \d+\) has 1.*\[value\]"),
        (GOOD | {"text": "one"}, r"'text'.*row \d+\) has 'one'"),
    ],
)
def test_an_error_names_the_document_and_the_field(before, row, message):
    dataset = jdl.as_dataset([GOOD] * before + [row]).pack_fields({"text": 8, "patches": 8})
    with pytest.raises(ValueError, match=message.replace(r"\d+", str(before))):
        whole(dataset)


def test_a_shape_that_changes_between_blocks():
    rows = [GOOD] * 512 + [GOOD | {"patches": np.ones((2, 4))}]
    with pytest.raises(ValueError, match=r"'patches'.*row 512\) has the shape \(4,\)"):
        whole(jdl.as_dataset(rows).pack_fields({"text": 8, "patches": 8}))


def test_a_document_that_is_too_long_can_be_skipped():
    loader = jdl.DataLoader(
        jdl.as_dataset(PAIRS).pack_fields({"source": 1, "target": 3}), on_error="skip"
    )
    with pytest.warns(UserWarning, match="Skipped row 0"):
        assert [batch["target"].tolist() for batch in loader] == [[[5, 6, 7]]]


def test_mistakes():
    dataset = jdl.as_dataset(PAIRS)
    with pytest.raises(ValueError, match=r"\['target'\].*select_columns\('source'\)"):
        whole(dataset.pack_fields({"source": 4}))
    assert whole(dataset.select_columns("source").pack_fields({"source": 3}))["source"].all()
    with pytest.raises(ValueError, match=r"no field 'text'.*\['source', 'target'\]"):
        whole(dataset.pack_fields({"text": 4}))
    with pytest.raises(ValueError, match="'source'.*can't hold"):
        whole(dataset.pack_fields({"source": 4, "target": 4}, pad_value=0.5))
    with pytest.raises(ValueError, match="'source' is empty.*np.asarray"):
        whole(dataset.skip(2).pack_fields({"source": 4, "target": 4}))
    with pytest.raises(ValueError, match="pad_value has 'text'"):
        dataset.pack_fields({"source": 4}, pad_value={"text": 1})
    with pytest.raises(ValueError, match="makes the field 'a_positions'"):
        dataset.pack_fields({"a": 4, "a_positions": 4})
    with pytest.raises(TypeError, match="takes a dict"):
        dataset.pack_fields(256)
    with pytest.raises(ValueError, match="max_segments"):
        dataset.pack(8, 0, max_segments=0)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("most", [1, 3])
def test_max_segments(split, most):
    batch = whole(documents(700).pack(24, 0, split=split, max_segments=most))
    assert batch["segment_ids"].max() == most
    assert Counter(batch["inputs"][batch["segment_ids"] > 0]) == Counter(
        np.concatenate(list(documents(700)))
    )
    assert len(batch["inputs"]) < 1.25 * 700 / most or split


def from_files(tmp_path, count=True):
    for part in range(4):
        (tmp_path / f"{part}.jsonl").write_text("".join(f"{5 * part + i}\n" for i in range(5)))
    return jdl.FileDataset(tmp_path, count=count)


DATA = {
    "indexed": lambda _: jdl.as_dataset(np.arange(20)),
    "files": from_files,
    "uncounted": lambda path: from_files(path, False),
    "stream": lambda _: jdl.as_dataset(Items(20)),
    "filtered": lambda _: jdl.as_dataset(np.arange(30)).filter(lambda row: row < 20),
}


@pytest.mark.parametrize("kind", DATA)
def test_so_many_passes(tmp_path, backend, kind):
    dataset = DATA[kind](tmp_path).repeat(3)
    assert list(dataset) == 3 * list(range(20))
    loader = jdl.DataLoader(dataset, backend, 7, True, generator=0)
    if kind in ("indexed", "files"):
        assert (len(dataset), len(dataset.map(int)), len(loader)) == (60, 60, 9)
    passes = np.concatenate([np.concatenate(list(loader)) for _ in range(2)]).reshape(6, 20)
    assert (np.sort(passes) == np.arange(20)).all() and len(np.unique(passes, axis=0)) == 6
    endless = jdl.DataLoader(DATA[kind](tmp_path).repeat(), "jax", 60, True, generator=0)
    assert next(endless).tolist() == passes[:3].ravel().tolist()


@pytest.mark.parametrize("kind", DATA)
def test_so_many_passes_on_shards_with_a_restore(tmp_path, kind):
    found = []
    for shard in range(3):
        options = {"num_shards": 3, "shard_index": shard, "generator": 0}
        dataset = DATA[kind](tmp_path).repeat(2).repeat(2)
        loader, restored = (jdl.DataLoader(dataset, "jax", 4, True, **options) for _ in range(2))
        batches = [next(loader) for _ in range(3)]
        restored.load_state_dict(saved(loader))
        found.append(batches + list(restored))
    assert list(map(len, found)) == [7, 7, 7]
    assert Counter(np.concatenate(sum(found, [])).tolist()) == dict.fromkeys(range(20), 4)


def test_packing_so_many_passes():
    rows = rows_of([whole(documents(50).repeat(3).pack(32, 0), shuffle=True)])
    assert Counter(sum(rows, [])) == dict.fromkeys(range(1, 51), 3)
    assert all(len(set(row)) == len(row) for row in rows)


def test_what_has_no_count_of_passes():
    with pytest.raises(ValueError, match="endless"):
        documents(3).repeat().repeat(2)
    with pytest.raises(TypeError, match="only one pass"):
        jdl.as_dataset(iter([1])).repeat(2)
    with pytest.raises(ValueError, match="count"):
        documents(3).repeat(0)
