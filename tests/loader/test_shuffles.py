"""`shuffle=True` mixes sorted data, and an older state keeps its order."""

import json

import pytest

import jax_dataloader as jdl
from tests.loader.sorted_data import DATASETS, make, sorted_stream, write_sorted
from tests.support import ROOT, first, saved

OLDER = json.loads((ROOT / "tests/fixtures/first_shuffles.json").read_text())
GOLDEN = {0: [149808, 5945, 56001], 40: [169172, 76976, 47536], "stream": [183193, 30882, 150280]}


def numbers(batches):
    return [batch["i"].tolist() for batch in batches]


def fewest_labels(batches):
    return min(len(set(batch["label"])) for batch in batches if len(batch["label"]) > 200)


@pytest.mark.parametrize("tiny_files", [0, 40])
def test_one_sorted_row_group(backend, tmp_path, tiny_files):
    dataset = write_sorted(tmp_path, tiny_files=tiny_files)
    batches = list(jdl.DataLoader(dataset, backend, 512, shuffle=True))
    assert fewest_labels(batches) == 10
    assert sorted(sum(numbers(batches), [])) == list(range(len(dataset)))
    assert batches[0]["i"][:3].tolist() == GOLDEN[tiny_files]


def test_each_host_sees_all_labels_and_resumes_on_others(backend, tmp_path):
    dataset, options = write_sorted(tmp_path, 30_000), {"shuffle": True, "num_lanes": 4}
    alone = jdl.DataLoader(dataset.repeat(), backend, 1024, **options)
    first(alone, 27)
    hosts = [
        jdl.DataLoader(dataset.repeat(), backend, 256, num_shards=4, shard_index=i, **options)
        for i in range(4)
    ]
    for host in hosts:
        host.load_state_dict(saved(alone))
    for batch, *parts in first(zip(alone, *hosts), 5):
        assert batch["i"].tolist() == sum(numbers(parts), []) and fewest_labels(parts) == 10


def test_data_that_fits_the_buffer_keeps_its_order(tmp_path):
    dataset = write_sorted(tmp_path, 10_000)
    default = jdl.DataLoader(dataset, "jax", 512, shuffle=True)
    assert numbers(default) == numbers(
        jdl.DataLoader(dataset, "jax", 512, True, shuffle_buffer=10_000)
    )


def test_a_hugging_face_stream_of_sorted_files(backend):
    loader = jdl.DataLoader(sorted_stream(), backend, 512, shuffle=True)
    batches = list(loader)
    assert fewest_labels(batches) >= 6
    assert sorted(sum(numbers(batches), [])) == list(range(200_000))
    assert batches[0]["i"][:3].tolist() == GOLDEN["stream"]
    assert numbers(first(loader, 1)) != numbers(batches[:1])


@pytest.mark.parametrize(
    "cut",
    [lambda s: s.take(50), lambda s: s.filter(lambda _, i: i < 50, with_indices=True)],
)
def test_a_stream_that_is_cut_keeps_its_rows(cut):
    (batch,) = jdl.DataLoader(cut(sorted_stream(200, 20)), batch_size=200, shuffle=True)
    assert sorted(batch["i"]) == list(range(50))


@pytest.mark.parametrize("name", DATASETS)
def test_an_older_state_goes_on_in_its_order(backend, tmp_path, name):
    dataset = DATASETS[name](tmp_path)
    loader, again, fresh = (make(dataset, backend) for _ in range(3))
    loader.load_state_dict(OLDER[name]["state"])
    assert numbers([next(loader), next(loader)]) == OLDER[name]["rest"][:2]
    again.load_state_dict(saved(loader))
    assert numbers([next(again), next(again)]) == OLDER[name]["rest"][2:]

    for _ in range(5):
        next(fresh)
    loader.load_state_dict(saved(fresh))
    assert numbers([next(loader)]) == numbers([next(fresh)]) != OLDER[name]["rest"][:1]


def test_a_source_that_joins_an_older_mixture_is_shuffled_well(tmp_path):
    (tmp_path / "new").mkdir()
    old = DATASETS["mixture"](tmp_path)
    sources = {**dict(zip(old.names, old.datasets)), "new": write_sorted(tmp_path / "new")}
    mixture = jdl.MixedDataset(sources, {"file": 0, "stream": 0, "new": 1})
    loader = jdl.DataLoader(mixture, "jax", 512, shuffle=True)
    with pytest.warns(UserWarning, match="'new'.* added"):
        loader.load_state_dict(OLDER["mixture"]["state"], strict=False)
    assert fewest_labels([next(loader)]) == 10
