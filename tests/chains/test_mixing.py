"""Mixtures and lanes, and drawn chains against a plain loop."""

import itertools
import json

import datasets
import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.support import (
    BACKENDS,
    Items,
    Rows,
    assert_same_tree,
    count_calls,
    examples,
    first,
    rows_of,
    saved,
    trained,
)

KINDS = {
    "arrays": np.arange,
    "samples": Rows,
    "filtered": lambda size: jdl.as_dataset(np.arange(size)).filter(lambda _: True),
    "stream": Items,
}


def draws(dataset, count, backend="jax", **options):
    batch = next(jdl.DataLoader(dataset, backend, count, with_info=True, **options))
    return batch.source, batch.data


def off_by(sources, shares):
    """The most rows by which any source is ever away from its share."""
    counts = (sources[:, None] == np.arange(shares.shape[-1])).cumsum(0)
    return np.abs(counts - np.broadcast_to(shares, counts.shape).cumsum(0)).max()


@pytest.mark.parametrize("kind", KINDS)
def test_shares_and_passes(backend, kind):
    sizes = [500, 200, 30, 9]
    mixture = jdl.MixedDataset([KINDS[kind](size) for size in sizes], [70, 20, 10, 0])
    sources, rows = draws(mixture, 3000, backend, shuffle=True)
    assert sources.dtype == np.int32 and off_by(sources, np.array([0.7, 0.2, 0.1, 0])) < 1.5
    for number, size in enumerate(sizes[:3]):
        mine = rows[sources == number]
        passes = mine[: len(mine) // size * size].reshape(-1, size)
        assert (np.sort(passes) == np.arange(size)).all() and len(set(map(tuple, passes))) == len(
            passes
        )


def test_passes_are_well_shuffled():
    def passes(size, count):
        loader = jdl.DataLoader(
            jdl.as_dataset(np.arange(size)).repeat(), batch_size=size * count, shuffle=True
        )
        return next(loader).reshape(count, size)

    orders = np.unique(passes(4, 24_000), axis=0, return_counts=True)[1]
    assert len(orders) == 24 and orders.max() < 1.25 * orders.min()
    one, two = passes(50_000, 2)
    assert (
        np.abs(np.corrcoef([one[1:], one[:-1], two[1:], np.arange(49_999)]) - np.eye(4)).max()
        < 0.02
    )


@settings(max_examples=60)
@given(st.integers(1, 40), st.integers(1, 30), st.sampled_from([1, 3, 4]))
def test_schedules_stay_near_their_shares(count, stages, lanes):
    rng = np.random.default_rng(count * stages)
    ends = rng.random((2, count)) ** 4 * (rng.random((2, count)) < 0.8) + np.eye(count)[0] * 1e-3
    weights = np.linspace(*ends / ends.sum(1, keepdims=True), stages)
    firsts = np.arange(stages) * 101
    mixture = jdl.MixedDataset([np.arange(5)] * count, list(zip(firsts, weights)))
    for lane in draws(mixture, 1000 * lanes, num_lanes=lanes)[0].reshape(lanes, -1):
        shares = weights[np.searchsorted(-(-firsts // lanes), np.arange(1000), "right") - 1]
        assert off_by(lane, shares) < 4 and shares[np.arange(1000), lane].all()


def test_bad_mixtures_name_the_source():
    two = {"a": [1], "b": [2]}
    for sources, weights, message in [
        (two, {"a": 0, "b": 0}, r"\['a', 'b'\] are all 0"),
        (two, {"a": 1, "b": -1}, "source 'b'"),
        (two, {"a": 1, "b": np.nan}, "source 'b'"),
        (two, {"a": 1, "c": 1}, r"keys \['a', 'b'\]"),
        (two, [1, 1], "a dict"),
        ([[1], [2]], [1], "list of 2"),
        ({"a": [1], "b": []}, {"a": 1, "b": 1}, "source 'b': it has no rows"),
        ([[1], iter([2])], [1, 1], "source 1: it reads an iterator"),
        ([[1]], [(5, [1])], "start at row 0"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jdl.MixedDataset(sources, weights)
    with pytest.raises(ValueError, match="source 'b' gave no rows"):
        next(jdl.DataLoader(jdl.MixedDataset({"a": [1], "b": Items(0)}, {"a": 1, "b": 1})))


@pytest.mark.parametrize("kind", ["arrays", "filtered"])
def test_source_and_index(backend, kind):
    inner = jdl.MixedDataset([KINDS[kind](3), np.arange(4)], [1, 1])
    mixture = jdl.MixedDataset([np.arange(5), inner], [1, 2])
    for chain in (mixture, mixture.map(abs), mixture.filter(lambda x: x != 2)):
        batch = next(jdl.DataLoader(chain, backend, 9, shuffle=True, pad_batches=10, device="cpu"))
        batch = jax.jit(lambda same: same)(batch)
        assert isinstance(batch, jdl.Batch) and batch.index[:9].tolist() == batch.data[:9].tolist()
        assert set(batch.source[:9].tolist()) == {0, 1} and batch.source[9] == batch.index[9] == -1
    packed = next(
        jdl.DataLoader(mixture.map(lambda x: [x]).pack(4, 50256), backend, with_info=True)
    )
    assert packed.source is packed.index is jdl.Batch.source is None and type(packed) is jdl.Batch


def test_every_batch_has_the_same_dtypes(backend):
    documents = [np.ones((9, 3), np.uint16), np.ones((9, 3), np.int64)]
    plain = jdl.MixedDataset([{"inputs": each} for each in documents], [1, 1])
    packed = jdl.MixedDataset([jdl.as_dataset(each).pack(6, 50256) for each in documents], [1, 1])
    for mixture in (plain, packed):
        assert {b["inputs"].dtype for b in first(jdl.DataLoader(mixture, backend), 4)} == {
            np.dtype(np.int64)
        }


@pytest.mark.parametrize("kind", ["arrays", "filtered"])
def test_a_restore_accepts_other_stages_to_come(backend, kind):
    def make(*stages):
        mixture = jdl.MixedDataset([KINDS[kind](50), np.arange(50, 99)], [(0, [1, 1]), *stages])
        return jdl.DataLoader(mixture, backend, 4, shuffle=True, num_lanes=2)

    first(loader := make((20, [1, 3]), (40, [1, 0])), 10)
    other, unbroken = make((20, [2, 6]), (40, [0, 1])), make((20, [1, 3]), (40, [0, 1]))
    other.load_state_dict(saved(loader))
    assert rows_of(first(other, 5)) == rows_of(first(unbroken, 15))[10:]
    for changed in (make((20, [1, 4])), make((20, [1, 3]), (38, [1, 0]))):
        with pytest.raises(ValueError, match="weights"):
            changed.load_state_dict(saved(loader))


def test_seeking_and_many_sources_cost_no_more():
    def calls(count, step):
        loader = jdl.DataLoader(
            jdl.MixedDataset([np.arange(50)] * count, [1] * count), batch_size=64, shuffle=True
        )
        loader.set_step(step)
        state = saved(loader)
        assert len(json.dumps(state)) < 2000
        return count_calls(lambda: (loader.load_state_dict(state), next(loader))), count_calls(
            lambda: next(loader)
        )

    assert calls(3, 10**9)[0] < 1.5 * calls(3, 1)[0] and calls(1000, 1)[1] == calls(3, 1)[1]


def test_a_host_reads_only_its_own_lanes():
    read = []
    chain = jdl.as_dataset(Rows(4000, lambda i: read.append(i) or i)).filter(bool).repeat()
    first(jdl.DataLoader(chain, batch_size=8, shuffle=True, num_shards=4, shard_index=1), 100)
    assert 800 <= len(read) <= 900


def test_shards_that_filter_have_states_of_their_own():
    def shard(number, count=2, **options):
        chain = jdl.as_dataset(np.arange(99)).filter(lambda x: x % 3).repeat()
        return jdl.DataLoader(
            chain, batch_size=8 // count, num_shards=count, shard_index=number, **options
        )

    shards = [shard(0), shard(1)]
    next(shards[0])
    with pytest.raises(ValueError, match="another shard's"):
        shards[1].load_state_dict(saved(shards[0]))
    with pytest.raises(ValueError, match="not saved together"):
        shards[1].load_state_dict([saved(each) for each in shards])
    with pytest.raises(ValueError, match="jax.distributed"):
        shards[0].state_dict(all_shards=True)
    with pytest.raises(ValueError, match="num_lanes is 2 in the state"):
        shard(0, 4).load_state_dict(saved(shards[0]))
    with pytest.raises(ValueError, match="num_lanes is 4 here but 2"):
        shard(0, num_lanes=4).load_state_dict(saved(shards[0]))
    with pytest.raises(ValueError, match="divide the global batch"):
        shard(0, num_lanes=6)


# Each step of a chain, and the same for a plain iterator of numbers.
STEPS = {
    "map": (lambda d: d.map(lambda r: {"n": r["n"] + 1}), lambda rows: (n + 1 for n in rows)),
    "batched map": (
        lambda d: d.map(lambda b: {"n": 5 * b["n"]}, batched=True),
        lambda rows: (5 * n for n in rows),
    ),
    "filter": (
        lambda d: d.filter(lambda r: r["n"] % 7 != 3),
        lambda rows: (n for n in rows if n % 7 != 3),
    ),
    "batched filter": (
        lambda d: d.filter(lambda b: b["n"] % 11 != 2, batched=True),
        lambda rows: (n for n in rows if n % 11 != 2),
    ),
}
BASES = {
    "columns": lambda rows: {"n": np.array(rows)},
    "samples": lambda rows: [{"n": n} for n in rows],
    "table": lambda rows: datasets.Dataset.from_dict({"n": rows}),
    "stream": lambda rows: Items(len(rows), lambda i: {"n": rows[i]}),
    "table stream": lambda rows: datasets.Dataset.from_dict({"n": rows}).to_iterable_dataset(),
}
steps = st.lists(st.sampled_from(list(STEPS)), max_size=3)


def sources(fewest):
    parts = st.tuples(st.sampled_from(list(BASES)), st.integers(fewest, 700), steps)
    return st.lists(parts, min_size=1, max_size=3)


def build(parts, top, endless):
    """A dataset, and its rows by a plain loop."""

    def extend(dataset, rows, names):
        for name in names:
            dataset, rows = STEPS[name][0](dataset), STEPS[name][1](rows)
        return dataset, rows

    built = []
    for i, (base, size, names) in enumerate(parts):
        rows = list(range(1000 * i, 1000 * i + size))
        built.append(extend(jdl.as_dataset(BASES[base](rows)), rows, names))
    if len(parts) == 1:
        dataset, rows = built[0]
        return extend(
            *((dataset.repeat(), itertools.cycle(rows)) if endless else (dataset, rows)), top
        )
    weights, cycles = [3, 1, 2][: len(parts)], [itertools.cycle(rows) for _, rows in built]
    # Only the dealing comes from a loader: the plainest one, whose shares are tested above.
    dealt = jdl.MixedDataset([np.full(1, i) for i in range(len(parts))], weights)
    rows = (next(cycles[i]) for batch in jdl.DataLoader(dealt, batch_size=64) for i in batch)
    return extend(jdl.MixedDataset([dataset for dataset, _ in built], weights), rows, top)


def numbers(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


@pytest.mark.slow
@settings(max_examples=examples(100))
@example(
    [("table", 90, ["filter"]), ("stream", 9, ["map"])],
    ["batched filter"],
    True,
    "jax",
    "process",
    7,
    9,
)
@example([("samples", 90, ["map", "filter"])], ["map"], False, "pytorch", "process", 7, 4)
@given(
    sources(8),
    steps,
    st.booleans(),
    st.sampled_from(BACKENDS),
    st.sampled_from([None, "thread"]),
    st.integers(1, 40),
    st.integers(0, 30),
)
def test_chains_match_a_plain_loop(parts, top, endless, backend, workers, size, stop):
    def make(**options):
        return jdl.DataLoader(build(parts, top, endless)[0], batch_size=size, **options)

    expected = first(build(parts, top, endless)[1], (stop + 20) * size)
    with make(backend=backend, num_workers=2 if workers else 0, worker_type=workers) as loader:
        head = numbers(first(batches := iter(loader), stop))
        (other := make()).load_state_dict(saved(loader))
        assert head + numbers(first(batches, 20)) == expected
    assert head + (numbers(first(other, 20)) if other.epoch == 0 else []) == expected


@pytest.mark.slow
@settings(max_examples=examples(60))
@example([("stream", 8, ["filter"]), ("table", 9, [])], ["map"], 4, 2, 9, False, ["jax"] * 3)
@example([("columns", 8, ["batched filter"])], ["filter"], 1, 4, 7, True, ["jax"] * 3)
@given(
    sources(60),  # a filter reads hundreds of passes of a smaller one for each block
    steps,
    st.sampled_from([1, 2, 4]),
    st.sampled_from([1, 2, 4]),
    st.integers(1, 25),
    st.booleans(),
    st.permutations(BACKENDS),
)
def test_lanes_resume_on_another_number_of_shards(
    parts, top, before, after, stop, batched, backends
):
    def noise(data):
        return {"n": data["n"] + jdl.get_rng().random(np.shape(data["n"]))}

    def shards(count, **options):
        dataset = build(parts, top, True)[0].map(noise, batched=batched)
        return [
            jdl.DataLoader(
                dataset,
                batch_size=12 // count,
                shuffle=True,
                num_shards=count,
                shard_index=i,
                **options,
            )
            for i in range(count)
        ]

    def joined(loaders, count):
        return [numbers(step) for step in zip(*(trained(loader, count) for loader in loaders))]

    unbroken, old, new = (
        joined(shards(1, backend=backends[0], num_lanes=4), stop + 5),
        shards(before, backend=backends[1], num_lanes=4),
        shards(after, backend=backends[2]),
    )
    assert joined(old, stop) == unbroken[:stop]
    for loader in new:
        loader.load_state_dict([saved(each) for each in old])
    assert_same_tree(joined(new, 5), unbroken[stop:])


def pets(names):
    features = datasets.Features({"y": datasets.ClassLabel(names=names)})
    return datasets.Dataset.from_dict({"y": ["cat", "dog"]}, features=features)


def test_parts_that_number_a_class_differently_are_refused():
    ours, theirs = pets(["cat", "dog"]), pets(["dog", "cat"])
    for other in theirs, jdl.Subset(theirs, [0]), jdl.as_dataset(theirs).select_columns("y"):
        with pytest.raises(ValueError, match="'dog' is 1 in part 0 but 0 in part 1"):
            jdl.ConcatDataset([ours, other])
    for other in theirs.to_iterable_dataset(), jdl.as_dataset(theirs).filter(len):
        with pytest.raises(ValueError, match="'dog' is 1 in source 0 but 0 in source 1"):
            jdl.MixedDataset([ours, other], [1, 1])
    renumbered = jdl.as_dataset(theirs).map(lambda y: 1 - y, field="y")
    joined = jdl.ConcatDataset([ours, renumbered, pets(["cat", "dog", "fish"])])
    assert next(jdl.DataLoader(joined, batch_size=6))["y"].tolist() == [0, 1] * 3


def test_folders_that_number_a_class_differently_are_refused(tmp_path):
    from PIL import Image

    for folder in "a/cat", "a/dog", "b/dog":
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (1, 1)).save(tmp_path / folder / "0.png")
    both = jdl.vision.ImageFolder(tmp_path / "a")
    with pytest.raises(ValueError, match="'dog' is 1 in part 0 but 0 in part 1.*classes="):
        jdl.ConcatDataset([both, jdl.vision.ImageFolder(tmp_path / "b")])
    joined = jdl.ConcatDataset([both, jdl.vision.ImageFolder(tmp_path / "b", classes=both.classes)])
    assert [row["label"] for row in joined] == [0, 1, 1]


def test_classes_that_are_hidden_or_dropped_are_not_compared():
    parts = [pets(names).add_column("x", [3, 4]) for names in (["cat", "dog"], ["dog", "cat"])]
    with pytest.raises(ValueError, match="drop it before joining"):
        jdl.ConcatDataset([p.with_format("numpy", ["x"], output_all_columns=True) for p in parts])
    hidden = [part.with_format("numpy", ["x"]) for part in parts]
    for each in hidden, [jdl.as_dataset(part).select_columns("x") for part in parts]:
        assert [row["x"] for row in jdl.ConcatDataset(each)] == [3, 4, 3, 4]
