"""Changing a mixture at a restore, and tracing packed rows."""

import json
import warnings
from collections import defaultdict
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.support import ROOT, Items, assert_same_tree, examples, first, rows_of, saved, whole

LANES, BATCH = 4, 8


def coin(_):
    return jdl.get_rng().random() < 0.7


@cache
def sources(folder=None):
    """A row's hundreds tell its source."""
    return {
        "array": np.arange(23),
        "list": list(range(100, 117)),
        "mapped": jdl.as_dataset(np.arange(31)).map(lambda n: n + 200),
        "filtered": jdl.as_dataset(np.arange(300, 340)).filter(coin),
        "inner": jdl.MixedDataset([np.arange(400, 409), np.arange(450, 457)], [2, 1]),
        "stream": Items(19, lambda n: n + 500),
        "files": folder and jdl.FileDataset(folder).map(lambda row: row["n"]),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remix")
    pq.write_table(pa.table({"n": np.arange(600, 660)}), folder / "a.parquet", 3)
    return folder


def build(weights, hosts=1, host=0, backend="jax", folder=None):
    mixture = jdl.MixedDataset({name: sources(folder)[name] for name in weights}, weights).map(int)
    shards = {"num_shards": hosts, "shard_index": host, "num_lanes": LANES}
    return jdl.DataLoader(mixture, backend, BATCH // hosts, True, **shards)


def draw(loaders, steps, into):
    """Adds each lane's rows, by source."""
    for _ in range(steps):
        for lane, rows in enumerate(
            np.concatenate([next(each) for each in loaders]).reshape(LANES, -1)
        ):
            for row in rows.tolist():
                into[lane, row // 100].append(row)
    return into


NAMES = list(sources())
RECIPES = st.dictionaries(st.sampled_from(NAMES), st.integers(0, 3), min_size=1, max_size=4).filter(
    lambda weights: any(weights.values())
)
STAGES = st.tuples(RECIPES, st.sampled_from([1, 2, 4]), st.integers(0, 12), st.booleans())


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=examples(40))
@given(RECIPES, st.lists(STAGES, min_size=1, max_size=4))
def test_a_kept_source_never_repeats_or_loses_a_row(folder, original, stages):
    """Whatever else changes, it gives each lane the rows that it would have in the first mixture."""
    original = {name: weight or 1 for name, weight in original.items()}
    kept = list(original)[:2]
    seen = draw(loaders := [build(original, folder=folder)], 3, defaultdict(list))
    for others, hosts, steps, again in stages:
        weights = {**others, **{name: others.get(name, 1) for name in kept}}
        for strict in (False, True) if again else (False,):
            states = list(map(saved, loaders))
            loaders = [build(weights, hosts, host, folder=folder) for host in range(hosts)]
            for each in loaders:
                each.load_state_dict(states, strict=strict)
            draw(loaders, steps, seen)
    longest = max(len(rows) for (_, source), rows in seen.items() if NAMES[source] in kept)
    unbroken, reference = defaultdict(list), build(original, folder=folder)
    for (lane, source), rows in seen.items():
        while NAMES[source] in kept and len(unbroken[lane, source]) < len(rows):
            draw([reference], 1, unbroken)
        assert NAMES[source] not in kept or rows == unbroken[lane, source][: len(rows)]
    assert longest


def changed(backend="jax", weights=None):
    first(old := build({"array": 1, "list": 1}, backend=backend), 5)
    new = build(weights or {"mapped": 3, "array": 1}, backend=backend)
    with pytest.warns(
        UserWarning, match=r"step 5: .*added; \['list'\] removed; the shares were"
    ) as caught:
        new.load_state_dict(saved(old), strict=False)
    assert len(caught) == 1
    return old, new


def test_the_new_weights_hold_and_a_new_source_starts_at_its_beginning(backend):
    rows = np.concatenate(first(changed(backend)[1], 20))
    assert (rows >= 200).sum() == 120 and set(rows // 100) == {0, 2}
    assert np.bincount(rows[rows >= 200] - 200).max() == 4


@pytest.mark.filterwarnings("ignore:.*removed")
def test_a_kept_source_ends_its_pass_after_a_change_and_a_move_to_other_hosts(backend):
    def hosts(names, count):
        data = {"web": np.arange(48), "code": np.arange(100, 130), "math": np.arange(200, 230)}
        mixture = jdl.MixedDataset({name: data[name] for name in names}, dict.fromkeys(names, 1))
        shards = {"num_shards": count, "num_lanes": LANES}
        return [
            jdl.DataLoader(mixture, backend, BATCH // count, True, shard_index=i, **shards)
            for i in range(count)
        ]

    seen = draw(loaders := hosts(["web", "code"], 1), 4, defaultdict(list))
    for count, strict in ((1, False), (2, True)):
        states, loaders = list(map(saved, loaders)), hosts(["math", "web"], count)
        for each in loaders:
            each.load_state_dict(states, strict=strict)
        draw(loaders, 4, seen)
    assert sorted(row for lane in range(LANES) for row in seen[lane, 0]) == list(range(48))


def test_a_change_keeps_its_order_and_its_state_opens():
    fixtures = json.loads((ROOT / "tests/fixtures/state_format_3.json").read_text())
    assert len(fixtures) == 2
    for fixture in fixtures:
        (loader := build(fixture["weights"])).load_state_dict(fixture["state"])
        assert rows_of(first(loader, 3)) == fixture["next"]
        assert rows_of(first(changed(weights=fixture["weights"])[1], 5))[2:] == fixture["next"]


@pytest.mark.parametrize("other", ["mapped", "filtered"])
def test_seeking(other):
    old, new = changed(weights={other: 3, "array": 1})
    assert new.element_spec.shape == (BATCH,)
    ahead = new.batch_at(7)
    assert_same_tree(first(new, 4)[2], ahead)
    for seek in (new.batch_at, new.set_step):
        for step in (0, 4):
            with pytest.raises(ValueError, match="mixture was changed"):
                seek(step)
    if other == "mapped":
        assert_same_tree(new.batch_at(7), ahead)
    new.set_epoch(1)
    assert len(next(new)) == BATCH


def test_the_batch_size_may_change_too():
    old, new = changed()
    larger = jdl.DataLoader(new.dataset, "jax", 2 * BATCH, True)
    with pytest.warns(UserWarning, match="mixture changes"):
        larger.load_state_dict(saved(old), strict=False)
    assert sorted(next(larger)) == sorted(np.concatenate(first(new, 2)))


def test_no_change_is_no_warning():
    first(old := build({"array": 1, "list": 1}), 5)
    with warnings.catch_warnings(action="error"):
        (new := build({"array": 2, "list": 2})).load_state_dict(saved(old), strict=False)
    assert_same_tree(next(new), next(old))


def test_refusals():
    def loader(datasets, then=lambda mixture: mixture):
        weights = dict.fromkeys(datasets, 1) if isinstance(datasets, dict) else [1] * len(datasets)
        return jdl.DataLoader(then(jdl.MixedDataset(datasets, weights)), batch_size=4)

    a, b, c = np.arange(5), np.arange(5) + 10, np.arange(6)
    for old, new, strict, cause in [
        (loader({"a": a, "b": b}), loader({"a": a, "c": c}), True, "strict=False"),
        (loader({"a": a, "b": b}), loader({"b": b, "a": a}), True, "strict=False"),
        (loader({"a": a, "b": b}), loader({"a": a, "b": c}), False, "'b' has other data"),
        (loader([a, b]), loader([a, c]), False, "by name"),
        (
            *(loader(each, lambda m: m.filter(bool)) for each in ({"a": a, "b": b}, {"a": a})),
            False,
            "Keep it with the weight 0",
        ),
    ]:
        next(old)
        with pytest.raises(ValueError, match=cause):
            new.load_state_dict(saved(old), strict=strict)
        assert new.step == 0


DOCUMENTS = [
    {"input_ids": [i] * (1 + i % 7), "id": 100 + i, "meta": {"w": i / 2}} for i in range(1, 400)
]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    "data", [DOCUMENTS, pa.Table.from_pylist(DOCUMENTS)], ids=["list", "table"]
)
def test_kept_fields_follow_their_documents(data, split, backend):
    documents = jdl.as_dataset(data).filter(lambda row: row["id"] % 9)
    batch = whole(
        documents.pack(8, 0, split=split, keep=["id", "__row__", "meta.w"]), backend, shuffle=True
    )
    plain, tokens = whole(documents.pack(8, 0, split=split), shuffle=True), batch["inputs"]
    extra = {"id": np.where(tokens, tokens + 100, 0), "__row__": tokens - 1, "meta.w": tokens / 2}
    assert_same_tree(batch, {**plain, **extra})


@pytest.mark.parametrize("pack_first", [False, True])
def test_the_source_of_each_token(pack_first):
    parts, keep = [jdl.as_dataset([[n, n]] * 9) for n in (1, 2)], ["__source__"]
    mixture = jdl.MixedDataset(
        [p.pack(5, 0, keep=keep) for p in parts] if pack_first else parts, [1, 1]
    )
    batch = next(
        jdl.DataLoader(mixture if pack_first else mixture.pack(5, 0, keep=keep), batch_size=200)
    )
    assert (batch["__source__"] == batch["inputs"] - 1).all() and {-1, 0, 1} == set(
        batch["__source__"].ravel()
    )


def test_what_cant_be_kept():
    for data, keep, cause in [
        (DOCUMENTS, ["uid"], r"no field 'uid'.*\['input_ids', 'id'"),
        ([{"input_ids": [1], "w": [1, 2]}], ["w"], "one number for each token"),
        ([{"input_ids": [1], "id": "a"}], ["id"], "one number for each"),
        (DOCUMENTS, ["positions"], "field of packed rows"),
        (iter(DOCUMENTS), ["__row__"], "from a stream"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            whole(jdl.as_dataset(data).pack(8, 50256, keep=keep))
