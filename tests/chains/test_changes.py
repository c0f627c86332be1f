"""A mixture changes at a restore under other steps, and inside another mixture."""

import json
from collections import Counter

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.support import ROOT, count_calls, first, saved

pytestmark = pytest.mark.filterwarnings("ignore:The mixture changes")
SIZE = 6000


def coin(_):
    return jdl.get_rng().random() < 0.8


def source(name):
    """A row's ten thousands tell its source."""
    rows = jdl.as_dataset(np.arange(1, SIZE) + 10_000 * "abcd".index(name))
    return rows.filter(bool) if name == "d" else rows.map(int)


def mixture(weights):
    return jdl.MixedDataset({name: source(name) for name in weights}, weights)


SHAPES = {
    "filter": lambda m: m.filter(coin),
    "flat_map": lambda m: m.flat_map(lambda n: [n], together=True),
    "pack": lambda m: m.filter(coin).map(lambda n: [n]).pack(2, 0).map(lambda row: row["inputs"]),
    "inner": lambda m: jdl.MixedDataset({"m": m, "z": np.zeros(5, int)}, {"m": 9, "z": 1}),
    "inner by position": lambda m: jdl.MixedDataset([np.zeros(5, int), m.filter(coin)], [1, 9]),
    "inner, under a filter": lambda m: jdl.MixedDataset([m, np.zeros(5, int)], [9, 1]).filter(coin),
}


def hosts(shape, weights, count=1, **options):
    dataset = SHAPES[shape](mixture(weights))
    options |= {"num_shards": count, "num_lanes": 2}
    return [
        jdl.DataLoader(dataset, "jax", 32 // count, True, shard_index=i, **options)
        for i in range(count)
    ]


def take(loaders, steps):
    return [np.concatenate([next(each) for each in loaders]).ravel().tolist() for _ in range(steps)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"a": 1, "b": 1}, {"a": 1, "b": 0}),
        ({"a": 1, "b": 1}, {"d": 1, "b": 0, "a": 1}),
        ({"d": 1, "b": 1}, {"c": 1, "d": 1, "b": 0}),
    ],
)
def test_rows_taken_in_come_first_and_then_the_new_weights_hold(shape, old, new):
    before = hosts(shape, old, 2)
    head = take(before, 7)
    after = hosts(shape, new, 2, num_workers=2)
    for each, earlier in zip(after, before):  # each from its own state alone
        each.load_state_dict(saved(earlier), strict=False)
    tail = take(after, 1)
    if "inner" not in shape:
        # What is left of a lane's block may be less than a batch.
        assert tail[0][:17] == take(before, 1)[0][:17]
    (moved,) = hosts(shape, new)
    moved.load_state_dict([saved(each) for each in after])
    tail += take([moved], 50)
    assert take(after, 50) == tail[1:]
    rows = [row for step in head + tail for row in step if row]
    assert len(rows) == len(set(rows))
    late = Counter("abcd"[row // 10_000] for step in tail[-10:] for row in step if row)
    assert set(late) == {name for name in new if new[name]}


def test_an_inner_mixture_changes_at_once_and_loses_no_row():
    (old,), (new,) = hosts("inner", {"a": 1, "b": 1}), hosts("inner", {"a": 1})
    head = take([old], 5)
    with pytest.warns(UserWarning, match=r"in m, \['b'\] removed"):
        new.load_state_dict(saved(old), strict=False)
    tail = sum(take([new], 190), [])
    assert max(tail) < 10_000
    rows = [row for row in sum(head, []) + tail if 0 < row < 10_000]
    assert len(rows) == len(set(rows)) > 5500


def test_a_changed_mixture_of_arrays_does_little_more_work_than_an_unchanged_one():
    def build(weights):
        arrays = {name: np.arange(9999) for name in weights}
        return jdl.DataLoader(jdl.MixedDataset(arrays, weights), "jax", 64, True, num_lanes=32)

    old, new = build({"a": 1, "b": 1}), build({"a": 1, "b": 3})
    next(old)
    new.load_state_dict(saved(old), strict=False)
    next(new)
    assert count_calls(lambda: first(new, 500)) < 2 * count_calls(lambda: first(old, 500))


def test_a_state_of_format_4_opens():
    path = ROOT / "tests/fixtures/state_format_4.json"
    fixture = json.loads(path.read_text())
    (loader,) = hosts("pack", {"c": 1, "a": 1, "b": 0})
    loader.load_state_dict(fixture["state"])
    assert take([loader], 30)[::15] == fixture["next"]


def test_one_hosts_state_of_packed_lanes_names_the_way_out():
    one, other = hosts("pack", {"a": 1}, 2)
    next(one)
    with pytest.raises(ValueError, match="all_shards=True.*Orbax"):
        other.load_state_dict(saved(one))
