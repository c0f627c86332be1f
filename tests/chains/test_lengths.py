"""A restore with strict=False may change the length of packed rows."""

import json
import re
from collections import Counter

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.chains.packed_loaders import LOADERS, document, documents, loader, mixture, rows_of
from tests.support import ROOT, assert_same_tree, first, saved


def changed(into, state):
    """The number of documents that the warning gives, and whether that is exact."""
    with pytest.warns(UserWarning) as caught:
        into.load_state_dict(state, strict=False)
    found = re.search(r"(at least )?(\d+) documents come again", str(caught[-1].message))
    return int(found[2]), not found[1]


def tokens_of(batches):
    return Counter(np.concatenate([batch["inputs"].ravel() for batch in batches]).tolist())


def as_fields(length):
    dataset = documents(1500).map(lambda tokens: {"inputs": tokens, "one": [1]})
    return dataset.pack_fields({"inputs": length, "one": length // 4})


FINITE = {
    "pack": lambda length: documents(1500).pack(length, 0),
    "split": lambda length: documents(1500).pack(length, 0, split=True),
    "fields": as_fields,
    "mapped": lambda length: documents(1500).pack(length, 0).select_columns("inputs").repeat(1),
    "filtered": lambda length: documents(1500).pack(length, 0).filter(lambda row: True),
}


@pytest.mark.parametrize(("old", "new"), [(32, 64), (32, 16)])
@pytest.mark.parametrize("kind", FINITE)
def test_none_is_lost_and_the_warning_counts_those_that_come_again(kind, old, new):
    before, after = loader(FINITE[kind](old)), loader(FINITE[kind](new))
    seen = tokens_of(first(before, 37))
    again, is_exact = changed(after, saved(before))
    rest = list(after)
    assert rest[0]["inputs"].shape == (4, new)
    seen += tokens_of(rest)
    extra = [seen[number + 1] - len(document(number)) for number in range(1500)]
    assert min(extra) == 0 and is_exact == (kind != "filtered")
    assert again == np.count_nonzero(extra) if is_exact else again <= np.count_nonzero(extra)


def sources(length):
    packed = {str(i): documents(300, 300 * i).pack(length, 0) for i in range(6)}
    return jdl.MixedDataset(packed, dict.fromkeys(packed, 1))


def test_the_count_for_a_mixture_of_packed_rows_has_its_last_batch():
    before = loader(sources(32))
    seen = sum(rows_of(first(before, 3)), [])
    assert changed(loader(sources(64)), saved(before)) == (len(seen), False)


ENDLESS = {
    "repeat first": lambda length: documents(1800).repeat().pack(length, 0),
    "pack first": lambda length: documents(1800).pack(length, 0).repeat(),
    "mixture of packed rows": sources,
}


@pytest.mark.parametrize("kind", ENDLESS)
def test_on_lanes_and_with_another_batch_size(kind):
    def make(length, size):
        return jdl.DataLoader(ENDLESS[kind](length), "jax", size, True, generator=0, num_lanes=2)

    before, after = make(32, 8), make(64, 4)
    seen = tokens_of(first(before, 21))
    changed(after, saved(before))
    at_once, later = make(64, 4), make(64, 4)
    at_once.load_state_dict(saved(after))
    batches = first(after, 5)
    later.load_state_dict(saved(after))
    batches += first(after, 60)
    assert_same_tree(first(at_once, 65), batches)
    assert_same_tree(first(later, 60), batches[5:])
    assert set(seen + tokens_of(batches)) == set(range(1801))
    with pytest.raises(ValueError, match="length of packed rows was changed"):
        later.set_step(30)


def test_with_a_mixture_that_changes_too():
    before = loader(mixture().pack(32, 0))
    seen = tokens_of(first(before, 5))
    only_b = jdl.MixedDataset({"a": documents(40), "b": documents(900, 100)}, {"a": 0, "b": 1})
    after = loader(only_b.pack(64, 0))
    changed(after, saved(before))
    batches = first(after, 80)
    assert set(seen + tokens_of(batches[:45])) >= set(range(101, 1001))
    assert set(tokens_of(batches[45:])).isdisjoint(range(1, 41))


@pytest.mark.filterwarnings("ignore:Skipped")
def test_documents_that_were_too_long_fit_from_then_on():
    before, after = (loader(documents(600).pack(n, 0), on_error="skip") for n in (10, 20))
    seen = tokens_of(first(before, 35))
    changed(after, saved(before))
    seen += tokens_of(list(after))
    assert all(seen[number + 1] for number in range(600) if len(document(number)) <= 10)


def test_a_state_of_the_released_code():
    released = json.loads((ROOT / "tests/fixtures/packing_format_4.json").read_text())
    after = loader(documents(3000).repeat().pack(64, 0))
    assert changed(after, released["within a pass"]["state"]) == (12, False)
    window = rows_of(first(LOADERS["within a pass"](), 32))
    assert set(sum(window, [])) <= set(tokens_of(first(after, 33)))


def test_between_epochs_nothing_comes_again():
    before, after = loader(documents(30).pack(32, 0)), loader(documents(30).pack(64, 0))
    list(before)
    assert changed(after, saved(before)) == (0, True)
    assert len(sum(rows_of(after), [])) == 30


def test_refusals():
    def restore(make, other=None, **options):
        before = loader(make(32))
        first(before, 2)
        loader((other or make)(64)).load_state_dict(saved(before), **options)

    with pytest.raises(ValueError, match="64 here but 32.*strict=False"):
        restore(FINITE["pack"])
    with pytest.raises(ValueError, match="can't change under a take"):
        restore(lambda length: documents(90).pack(length, 0).take(20), strict=False)
    with pytest.raises(ValueError, match="another loader"):
        restore(FINITE["pack"], lambda length: documents(90).pack(length, 0), strict=False)

    def fewer(length):
        return jdl.MixedDataset({"0": documents(300).pack(length, 0)}, {"0": 1})

    with pytest.raises(ValueError, match="can't both change|another"):
        restore(sources, fewer, strict=False)


def test_the_length_changes_on_data_that_is_shuffled_whole(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"input_ids": [[1] * 4] * 12000}), tmp_path / "a.parquet")
    files = jdl.FileDataset(tmp_path / "a.parquet")
    before, after = (jdl.DataLoader(files.pack(n, 0), shuffle=True) for n in (16, 32))
    next(before)
    state = saved(before)
    assert "shuffled whole" in state["plan"]["order"]
    with pytest.raises(ValueError) as refusal:
        after.load_state_dict(state)
    assert "shuffle_buffer" not in str(refusal.value)
    changed(after, state)
    assert next(after)["inputs"].shape == (1, 32)
