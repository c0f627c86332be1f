"""A state is for one numbering of the rows."""

import json

import numpy as np
import pytest
from PIL import Image

import jax_dataloader as jdl
from tests.support import ROOT, saved

X = np.arange(40)
KINDS = {
    "split": lambda n: jdl.random_split(X.copy(), [0.8, 0.2], n)[0],
    "long subset": lambda n: jdl.Subset(np.arange(5000), np.roll(np.arange(5000), n)),
    "slice": lambda n: jdl.as_dataset(X).skip(n).take(30),
    "concat": lambda n: jdl.ConcatDataset([X[:10], X[10:]][:: 1 - 2 * n]),
    "windows": lambda n: jdl.WindowDataset(X, 3, by=np.arange(40) >= 10 + n),
    "chain": lambda n: KINDS["split"](n).filter(lambda row: row % 3 > 0).repeat(),
    "mixture": lambda n: jdl.MixedDataset({"a": X, "b": KINDS["split"](n)}, {"a": 1, "b": 1}),
}


def make(dataset, **options):
    return jdl.DataLoader(dataset, **{"batch_size": 4, "shuffle": True, "generator": 7, **options})


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_state_goes_on_only_with_the_same_rows(kind):
    fixture = json.loads((ROOT / "tests/fixtures/state_numbering.json").read_text())[kind]
    unbroken, same, other = (make(KINDS[kind](n)) for n in (0, 0, 1))
    next(unbroken), next(unbroken)
    assert saved(unbroken)["numbering"] == fixture["numbering"]
    same.load_state_dict(fixture)
    assert next(same).tolist() == next(unbroken).tolist()
    with pytest.raises(ValueError, match="other rows than it had"):
        other.load_state_dict(fixture)
    other.set_epoch(0)
    other.set_step(2)
    assert len(next(other)) == 4


def test_the_same_rows_resume_in_another_form_and_on_more_hosts():
    loader = make(jdl.as_dataset(X).skip(8))
    next(loader)
    state = saved(loader)
    expected = next(loader).tolist()
    for dataset in X[8:], jdl.Subset(X, np.int32(X[8:])).map(int):
        other = make(dataset, batch_size=2, num_shards=2, shard_index=1)
        other.load_state_dict(state)
        assert next(other).tolist() == expected[2:]


@pytest.mark.parametrize("kind", ["saves", "tokens", "images"])
def test_files_of_one_length_may_move_but_not_change_places(kind, tmp_path):
    def part(path):
        if kind == "saves":
            jdl.as_dataset(X[:8]).save(path)
            return jdl.FileDataset(path).map(int)
        path.mkdir(parents=True)
        if kind == "tokens":
            np.uint16(X).tofile(path / "train.bin")
            return jdl.TokenDataset(path / "train.bin", 4, dtype="uint16")
        for i in range(8):
            Image.new("L", (2, 2)).save(path / f"{i}.png")
        return jdl.vision.ImageFolder(path)

    parts, moved = ([part(tmp_path / root / n) for n in ("web", "code")] for root in "ab")
    loader = make(jdl.ConcatDataset(parts))
    next(loader)
    make(jdl.ConcatDataset(moved)).load_state_dict(saved(loader))
    with pytest.raises(ValueError, match="other rows than it had"):
        make(jdl.ConcatDataset(parts[::-1])).load_state_dict(saved(loader))


def test_the_subset_may_change_between_epochs():
    loader, other = (make(KINDS["split"](n)) for n in (0, 1))
    list(loader)
    other.load_state_dict(saved(loader))
    assert other.epoch == 1


def test_a_split_of_too_many_rows_is_refused_at_once():
    dataset = jdl.as_dataset(range(5 * 10**9))
    with pytest.raises(ValueError, match="at most 2"):
        jdl.random_split(dataset, [0.99, 0.01])
    assert dataset.skip(10**6)[0] == 10**6
