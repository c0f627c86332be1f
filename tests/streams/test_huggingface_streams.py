"""A Hugging Face stream gives the rows of its own iteration."""

import io
import json
import os
import wave
from contextlib import nullcontext

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, Features, IterableDataset, Value
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import jax_dataloader as jdl
from jax_dataloader._sources.arrow import Table
from tests.support import BACKENDS, ROOT, assert_same_tree, examples, first, python, saved, whole

SAMPLES = jdl.on_samples(list)


def table(size=30, shards=3):
    return Dataset.from_dict({"i": range(size)}).to_iterable_dataset(shards)


def generated(features):
    def rows(shards):
        for shard in shards:
            yield from ({"i": 10 * shard + i} for i in range(10))

    return IterableDataset.from_generator(rows, features, {"shards": [0, 1, 2]})


TYPED = Features(i=Value("int64"))
BASES = {"table": table, "typed": lambda: generated(TYPED), "untyped": lambda: generated(None)}
STEPS = {
    "map": lambda s: s.map(lambda row: {"i": row["i"] // 3}),
    "typed map": lambda s: s.map(lambda row: {"i": row["i"] + 1}, features=TYPED),
    "indices": lambda s: s.map(lambda row, n: {"i": row["i"] + n}, with_indices=True),
    "batched map": lambda s: s.map(lambda b: {"i": b["i"][::-1] * 2}, batched=True, batch_size=4),
    "filter": lambda s: s.filter(lambda row: row["i"] % 4 != 1),
    "shuffle": lambda s: s.shuffle(seed=0, buffer_size=7),
    "skip": lambda s: s.skip(3),
    "take": lambda s: s.take(20),
    "interleave": lambda s: datasets.interleave_datasets([s, table(12)]),
    "at random": lambda s: datasets.interleave_datasets([s, table(12)], [0.7, 0.3], seed=0),
}


@pytest.mark.slow
@settings(max_examples=examples(130))
@given(
    st.sampled_from(list(BASES)),
    st.lists(st.sampled_from(list(STEPS)), max_size=4),
    st.sampled_from(BACKENDS),
    st.sampled_from([1, 4, 5]),
    st.integers(1, 12),
)
def test_chains_give_their_own_rows_and_resume(base, steps, backend, size, stop):
    def stream():
        built = BASES[base]()
        for step in steps:
            built = STEPS[step](built)
        return built

    def rows(batches):
        return [i for batch in batches for i in batch["i"].tolist()]

    own = [row["i"] for row in stream()]
    loader, other = (jdl.DataLoader(stream(), backend, size) for _ in range(2))
    head = rows(first(batches := iter(loader), stop))
    other.load_state_dict(saved(loader))
    assert head + rows(batches) == own
    assert len(head) == len(own) or head + rows(other) == own


def test_a_split_by_skip_and_take_never_leaks(backend):
    stream = table(2000, 8).shuffle(seed=0)
    held_out, loader = (
        {row["i"] for row in stream.take(400)},
        jdl.DataLoader(stream.skip(400), backend, 100),
    )
    for _ in range(3):
        assert {i for batch in loader for i in batch["i"]} == set(range(2000)) - held_out


def test_row_numbers_stay_with_their_rows():
    labelled = jdl.DataLoader(table().add_column("label", list(range(30))), batch_size=30)
    cut = jdl.DataLoader(table().filter(lambda _, n: n >= 3, with_indices=True), batch_size=30)
    for _ in range(3):
        assert [batch["i"].tolist() == batch["label"].tolist() for batch in labelled] == [True]
        assert [sorted(batch["i"]) for batch in cut] == [list(range(3, 30))]


MISREAD_BY_0_4 = {
    "numbered": lambda s: s.add_column("label", list(range(30))),
    "tail": lambda s: s.map(dict, batched=True, batch_size=4, drop_last_batch=True),
    "pandas": lambda s: s.with_format("pandas"),
}


@pytest.mark.parametrize("name", MISREAD_BY_0_4)
def test_an_epoch_that_began_in_0_4_ends_as_it_would_have(name):
    recorded = json.loads((ROOT / "tests/fixtures/huggingface_stream_states.json").read_text())
    stream = MISREAD_BY_0_4[name](table())
    loader = jdl.DataLoader(stream, batch_size=5, shuffle=name == "tail", generator=0)
    warning = pytest.warns(UserWarning, match="read the stream wrongly")
    with nullcontext() if name == "pandas" else warning:  # only its shapes have changed
        loader.load_state_dict(recorded[name]["state"])
        assert [batch["i"].tolist() for batch in loader] == recorded[name]["rest"]
    next_epoch = [i for batch in loader for i in batch["i"].tolist()]
    assert len(set(next_epoch)) == len(next_epoch) == sum(1 for _ in stream)
    assert name != "numbered" or next_epoch == list(range(30))


def test_a_shuffle_above_row_numbers_that_cannot_move_is_new_in_each_epoch():
    stream = table(shards=1).add_column("label", list(range(30))).shuffle(seed=0)
    loader = jdl.DataLoader(stream, batch_size=30)
    one, two = [batch for _ in range(2) for batch in loader]
    assert one["i"].tolist() != two["i"].tolist() == two["label"].tolist()


@pytest.mark.parametrize(
    "step",
    [
        lambda s: s.map(dict, batched=True, batch_size=16, drop_last_batch=True),
        lambda s: s.batch(4, drop_last_batch=True),
        lambda s: s.batch(4),
        lambda s: s.with_format("numpy").batch(4),
    ],
)
def test_shuffling_leaves_a_batched_step_one_tail(step):
    stream = step(table(82, 8))
    rows = whole(stream, shuffle=True, collate_fn=SAMPLES)
    assert sorted(np.size(row["i"]) for row in rows) == sorted(np.size(row["i"]) for row in stream)


@pytest.mark.parametrize("form", ["arrow", "pandas", "polars"])
def test_table_formats(form):
    for stream in (table(4, 2), generated(None).take(4)):
        assert_same_tree(whole(stream.with_format(form)), {"i": np.arange(4)})


def test_keys_that_the_features_lack_are_kept():
    inner = {"a": Value("float32")}
    features = Features(i=Value("int64"), m=inner, n=datasets.List(inner))
    value = {"a": 1.0, "b": 2.0}
    stream = table(1, 1).map(lambda _: {"m": value, "n": [value]}, features=features)
    batch = whole(stream)
    assert batch["m"].keys() == next(iter(stream))["m"].keys()
    assert "'b'" in repr(batch["n"])


def test_audio_after_a_filter():
    pytest.importorskip("torchcodec")  # of the extra `bench`; it needs a system FFmpeg
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(b"\0\x40" * 80)
    rows = Dataset.from_dict({"a": [{"bytes": file.getvalue(), "path": None}]})
    stream = rows.cast_column("a", datasets.Audio()).to_iterable_dataset().filter(lambda _: True)
    decoded = jdl.as_dataset(stream).map(jdl.audio.Decode(8000), field="a")
    assert_same_tree(whole(decoded), {"a": np.full((1, 80), 0.5, np.float32)})


def test_a_shuffle_buffer_with_equal_rows_resumes_at_each_step():
    def make():
        rows = Dataset.from_dict({"i": [int(i % 7 == 0) for i in range(70)]}).to_iterable_dataset()
        return jdl.DataLoader(rows.shuffle(seed=0, buffer_size=50))

    loader = make()
    steps = [(int(batch["i"][0]), saved(loader)) for batch in loader]
    for step, (_, state) in enumerate(steps[:-1], 1):
        (other := make()).load_state_dict(state)
        assert [int(batch["i"][0]) for batch in other] == [row for row, _ in steps[step:]]


def test_a_whole_state_spares_the_replay():
    seen = []

    def make():
        return jdl.DataLoader(
            table(300).map(lambda row: seen.append(row["i"]) or row), batch_size=10
        )

    first(loader := make(), 25)
    seen.clear()
    (other := make()).load_state_dict(saved(loader))
    assert min(seen) == 240 and next(other)["i"][0] == 250


@pytest.mark.parametrize("base", BASES)
def test_a_state_that_the_user_has_loaded(backend, base):
    stream, other = BASES[base](), BASES[base]()
    first(stream, 7)
    other.load_state_dict(stream.state_dict())
    before = other.state_dict()
    loader = jdl.DataLoader(other, backend, 100)
    assert next(iter(loader))["i"].tolist() == list(range(7, 30)) and other.state_dict() == before
    loader.set_epoch(1)
    assert len(next(loader)["i"]) == 30


def test_images_are_not_encoded_again(backend):
    noise = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)
    files = [io.BytesIO() for _ in noise]
    for image, file in zip(noise, files):
        Image.fromarray(image).save(file, "JPEG", quality=95)
    features = Features(image=datasets.Image(), w=Value("float32"))
    columns = {"image": [{"bytes": file.getvalue()} for file in files], "w": [1, 2, 3]}
    stream = Dataset.from_dict(columns, features).to_iterable_dataset()
    for each in (stream, stream.filter(lambda row: True), stream.map(dict, features=features)):
        expected = {"image": np.stack([row["image"] for row in each]), "w": np.float32([1, 2, 3])}
        assert_same_tree(whole(each, backend), expected)


def test_a_missing_key_and_string_views(backend):
    features = Features(a=Value("int8"), b=Value("string"))
    missing = IterableDataset.from_generator(lambda: iter([{"a": 1}, {"a": 2, "b": "x"}]), features)
    assert_same_tree(whole(missing, backend), {"a": np.int8([1, 2]), "b": [None, "x"]})
    assert whole(missing, backend, collate_fn=SAMPLES) == list(missing)
    views = Dataset(
        pa.table({"s": pa.array(list("abcdefgh"), pa.string_view())})
    ).to_iterable_dataset()
    assert sorted(whole(views, backend, shuffle=True, shuffle_buffer=4)["s"]) == list("abcdefgh")


def test_the_access_token_reaches_the_decoder(monkeypatch):
    tokens, decode = [], datasets.Image.decode_example

    def spy(self, value, token_per_repo_id=None):
        tokens.append(token_per_repo_id)
        return decode(self, value)

    images = {"image": [Image.new("L", (1, 1))]}
    stream = Dataset.from_dict(images, Features(image=datasets.Image())).to_iterable_dataset()
    stream._token_per_repo_id["made/up"] = "made-up token"
    monkeypatch.setattr(datasets.Image, "decode_example", spy)
    whole(stream)
    assert tokens == [{"made/up": "made-up token"}]


@pytest.mark.slow
def test_long_rows_do_not_overflow_the_offsets():
    ones = pa.Array.from_buffers(pa.bool_(), 30_000_000, [None, pa.py_buffer(b"\xff" * 3_750_000)])
    offsets = np.arange(101, dtype=np.int32) * 300_000
    # Each chunk has its own values, or the rows would seem small.
    chunks = [pa.ListArray.from_arrays(offsets, pa.concat_arrays([ones])) for _ in range(110)]
    table = pa.table({"x": pa.chunked_array(chunks)})
    stream = Dataset(table, fingerprint="rows").to_iterable_dataset()
    batch = next(jdl.DataLoader(stream, batch_size=2, shuffle=True))
    assert [int(x.sum()) for x in batch["x"]] == [300_000] * 2

    small = Table(table)
    small.row_bytes = 1  # such rows are picked in another way
    picked, _ = small.extract(np.array([10_999, 0]))
    assert [len(row) for row in picked.table["x"]] == [300_000] * 2


@pytest.mark.slow
def test_memory_is_flat_without_the_garbage_collector(tmp_path):
    rows = pa.FixedSizeListArray.from_arrays(np.ones(1000 * 1000, np.float32), 1000)
    pq.write_table(pa.concat_tables([pa.table({"x": rows})] * 80), tmp_path / "a.parquet", 1000)
    # Under a Hugging Face stream, pyarrow decodes ahead to the end of a file; small files bound it.
    parts = [str(tmp_path / f"part-{i}.parquet") for i in range(80)]
    pq.write_table(pa.table({"x": rows}), parts[0])
    for part in parts[1:]:
        os.link(parts[0], part)
    script = f"""
import gc, datasets, pyarrow as pa, jax_dataloader as jdl
stream = datasets.IterableDataset.from_parquet({parts!r})
gc.disable()
for data in (stream, jdl.FileDataset({str(tmp_path / "a.parquet")!r})):
    loader = jdl.DataLoader(data, batch_size=100, shuffle=True, shuffle_buffer=1000, pad_batches=True)
    print(max(pa.total_allocated_bytes() for _ in loader) // 10**6)
"""
    assert max(map(int, python("-c", script).split())) < 240  # the data takes 320 MB
