"""A `FileDataset` keeps its class, counted or not."""

import pickle

import numpy as np
import pytest

import jax_dataloader as jdl


class Corpus(jdl.FileDataset):
    def __init__(self, folder, count):
        super().__init__(folder / "rows.jsonl", count=count)
        self.language = "en"


class Doubled(Corpus):
    def __getitem__(self, row):
        return {"n": 2 * super().__getitem__(row)["n"]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(5)))
    return tmp_path


def loaded(dataset):
    return np.concatenate([batch["n"] for batch in jdl.DataLoader(dataset, "jax", 2)]).tolist()


@pytest.mark.parametrize("count", [True, False])
def test_a_subclass_keeps_its_class_and_its_rows(folder, count):
    dataset = pickle.loads(pickle.dumps(Corpus(folder, count)))
    assert type(dataset) is Corpus and dataset.language == "en"
    assert dataset and repr(dataset).startswith("<Corpus(")
    assert hasattr(dataset, "__len__") == hasattr(dataset, "locate") == count
    assert [row["n"] for row in list(dataset)] == loaded(dataset) == [0, 1, 2, 3, 4]
    assert loaded(dataset[:2]) == [0, 1]
    assert loaded(dataset.map(dict).skip(1).take(2)) == loaded(dataset.skip(1).take(2)) == [1, 2]


def test_uncounted_files_have_no_length_and_no_row_numbers(folder):
    dataset = jdl.FileDataset(folder, count=False)
    assert isinstance(dataset, jdl.FileDataset)
    with pytest.raises(TypeError, match="has no len"):
        len(dataset)
    with pytest.raises(TypeError, match="is a stream, so it has no row 0"):
        dataset[0]


def test_a_getitem_of_a_subclass_is_called_or_refused(folder):
    assert loaded(Doubled(folder, count=True)) == [0, 2, 4, 6, 8]
    with pytest.raises(TypeError, match="__getitem__ or __iter__ of Doubled would not be called"):
        Doubled(folder, count=False)
