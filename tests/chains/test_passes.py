"""Packing keeps the passes of repeated data apart."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.chains.packed_loaders import LOADERS, document, documents, rows_of
from tests.support import ROOT, Items, assert_same_tree, examples, first, saved

RELEASED = json.loads((ROOT / "tests/fixtures/packing_format_4.json").read_text())


def packed_rows(dataset, length, steps, lanes=1, shuffle=True, seed=0, **options):
    """The documents and the number of tokens in each row, with a row of each lane in turn."""
    packed = dataset.pack(length, 0, **options)
    batches = first(
        jdl.DataLoader(packed, "jax", lanes, shuffle, generator=seed, num_lanes=lanes), steps
    )
    tokens = [np.count_nonzero(row) for batch in batches for row in batch["segment_ids"]]
    return rows_of(batches), np.array(tokens)


def unseen(rows, tokens, count):
    """The share of the first `count` documents that hasn't come after as many tokens as they have."""
    total = sum(len(document(number)) for number in range(count))
    assert tokens.sum() >= total
    seen = {number for row in rows[: tokens.cumsum().searchsorted(total) + 1] for number in row}
    return 1 - len(seen) / count


def has_copies(rows):
    return any(len(set(row)) < len(row) for row in rows)


def test_a_thousand_chats():
    lengths = np.random.default_rng(0).lognormal(np.log(100), 0.6, 1000).astype(int)
    chats = jdl.as_dataset([np.full(length, i + 1) for i, length in enumerate(lengths)])
    rows, tokens = packed_rows(chats.repeat(), 4096, 140)
    assert len(set(sum(rows[: -(-lengths.sum() // 4096)], []))) >= 990
    assert not has_copies(rows)
    assert tokens.mean() > 0.99 * 4096


def from_parquet(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"input_ids": [document(number) for number in range(400)]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=20)
    return jdl.FileDataset(tmp_path).repeat()


def stream(count, start=0):
    return jdl.as_dataset(Items(count, lambda number: document(start + number)))


REPEATED = {
    "indexed": lambda _: documents(400).repeat(),
    "stream": lambda _: stream(400).repeat(),
    "files": from_parquet,
    "filtered": lambda _: documents(500).filter(lambda tokens: tokens[0] <= 400).repeat(),
    "mapped": lambda _: documents(400).repeat().map(list),
    "twice over": lambda _: documents(400).repeat(2).repeat(),
    "mixture": lambda _: jdl.MixedDataset([documents(150), documents(250, 150)], [3, 5]),
    "of streams": lambda _: jdl.MixedDataset([stream(150), documents(250, 150)], [3, 5]),
    "nested": lambda _: jdl.MixedDataset(
        [jdl.MixedDataset([documents(100), documents(100, 100)], [1, 1]), documents(200, 200)],
        [1, 1],
    ),
}


@pytest.mark.parametrize("options", [{}, {"split": True}, {"max_segments": 9}], ids=str)
@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("kind", REPEATED)
def test_a_pass_comes_before_the_next(tmp_path, kind, lanes, options):
    rows, tokens = packed_rows(REPEATED[kind](tmp_path), 64, 100, lanes, **options)
    assert unseen(rows, tokens, 400) <= (0.05 if lanes == 1 else 0.1)
    assert not has_copies(rows)
    assert tokens.mean() > 0.9 * 64


@settings(max_examples=examples(8))
@given(
    count=st.integers(30, 300),
    length=st.integers(13, 100),
    lanes=st.sampled_from([1, 2, 4]),
    split=st.booleans(),
    shuffle=st.booleans(),
    seed=st.integers(0, 99),
)
def test_no_row_has_a_document_twice(count, length, lanes, split, shuffle, seed):
    """A lane's pass has at least two rows' worth, even if it has only the shortest documents."""
    length = max(13, min(length, 3 * (count // lanes) // 2))
    dataset = documents(count).repeat()
    steps = max(140, 12 * count // (length * lanes))  # past the first window, and the first pass
    rows, tokens = packed_rows(dataset, length, steps, lanes, shuffle, seed, split=split)
    assert not has_copies(rows)
    assert unseen(rows, tokens, count) <= (0.05 if lanes == 1 else 0.1)


def test_a_small_source_beside_a_large_one():
    dataset = jdl.MixedDataset([documents(20), documents(5000, 20)], [1, 1])
    rows, tokens = packed_rows(dataset, 64, 128)
    assert not has_copies(rows)
    assert set(sum(rows[:6], [])) >= set(range(1, 21))
    assert tokens.mean() > 0.98 * 64


def test_the_rows_of_a_flat_map_that_mixes_its_passes():
    dataset = jdl.as_dataset(range(10)).repeat()
    dataset = dataset.flat_map(lambda book: map(document, range(30 * book, 30 * book + 30)))
    loader = jdl.DataLoader(dataset.pack(64, 0), "jax", 200, True, shuffle_buffer=700)
    assert not has_copies(rows_of([next(loader)]))


@pytest.mark.parametrize("split", [False, True])
def test_a_pass_shorter_than_a_row_still_fills_it(split):
    rows, tokens = packed_rows(documents(3).repeat(), 200, 20, split=split)
    assert tokens.min() > 190 and set(rows[0]) == {1, 2, 3}


def test_the_order_is_pinned():
    found = {name: rows_of(first(LOADERS[name](), 1))[0] for name in RELEASED}
    assert found == {
        "repeat": [24, 57, 64],
        "split": [37, 6, 69, 39, 49],
        "lanes": [24, 46, 31],
        "mixture": [922, 603, 306, 725, 615, 143],
        "stream": [2, 79, 75],
        "within a pass": [279, 1566, 874],
    }


@pytest.mark.parametrize("name", RELEASED)
def test_a_state_resumes_in_any_window(name):
    loader = LOADERS[name]()
    first(loader, 37)
    state = saved(loader)
    restored = LOADERS[name]()
    restored.load_state_dict(state)
    assert_same_tree(first(restored, 40), first(loader, 40))


def test_a_window_within_one_pass_keeps_its_order():
    assert rows_of(first(LOADERS["within a pass"](), 3)) == RELEASED["within a pass"]["rows"]


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_state_goes_on_as_it_did(name):
    released = RELEASED[name]
    loader = LOADERS[name]()
    loader.load_state_dict(released["start"])
    assert rows_of(first(loader, 3)) == released["rows"]
    loader = LOADERS[name]()
    loader.load_state_dict(released["state"])
    assert rows_of(first(loader, 2)) == released["then"]
    again = LOADERS[name]()
    again.load_state_dict(saved(loader))
    assert rows_of(first(again, 67)[65:]) == released["after 65 more"]


def test_backends_agree(backend):
    dataset = documents(60).repeat().pack(32, 0)
    batches = [first(jdl.DataLoader(dataset, b, 8, True, generator=0), 5) for b in (backend, "jax")]
    assert_same_tree(*batches)
