"""The words of a path choose a split only where they leave no doubt."""

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.files.layouts import chosen, lay_out, offered
from tests.support import whole

SHARED = "training_data/test.jsonl training_data/train.jsonl training_data/val.jsonl"
GLUE = "mnli/test_matched-00000.parquet mnli/test_mismatched-00000.parquet mnli/train-00000.parquet"
C4 = "en/c4-train.00000-of-01024.json.gz en/c4-validation.00000-of-00008.json.gz"


@pytest.mark.parametrize(
    "files, split, expected",
    [
        (SHARED, "train", "training_data/train.jsonl"),
        (SHARED, "validation", "training_data/val.jsonl"),
        (SHARED, ["Test", "dev"], "training_data/test.jsonl training_data/val.jsonl"),
        (SHARED, "all", SHARED),
        ("tweet_eval/test.csv tweet_eval/train.csv", "test", "tweet_eval/test.csv"),
        ("eval/train/0.jsonl eval/train/1.jsonl", "train", "eval/train/0.jsonl eval/train/1.jsonl"),
        ("test/en/0.jsonl test/en/1.jsonl", None, "test/en/0.jsonl test/en/1.jsonl"),
        ("eval.jsonl test.jsonl", "eval", "eval.jsonl"),
        ("eval.jsonl test.jsonl", "test", "test.jsonl"),
        ("dev.tsv train.tsv", "validation", "dev.tsv"),
        ("TestSet.csv TrainData.csv", "train", "TrainData.csv"),
        ("split=test/0.parquet split=train/0.parquet", "test", "split=test/0.parquet"),
        (
            "contest.jsonl pretrained.jsonl train.jsonl",
            None,
            "contest.jsonl pretrained.jsonl train.jsonl",
        ),
        ("train_val-0.jsonl train_val-1.jsonl", None, "train_val-0.jsonl train_val-1.jsonl"),
        ("test-dev.jsonl train.jsonl", "test-dev", "test-dev.jsonl"),
        ("imdb/train.jsonl imdb/unsupervised.jsonl", "unsupervised", "imdb/unsupervised.jsonl"),
        (GLUE, "test_matched", "mnli/test_matched-00000.parquet"),
        (C4, "validation", "en/c4-validation.00000-of-00008.json.gz"),
    ],
)
def test_the_files_of_a_split(tmp_path, files, split, expected):
    assert chosen(lay_out(tmp_path, files), split=split) == expected
    assert chosen(tmp_path, "/**", split=split) == expected


@pytest.mark.parametrize(
    "files, split, results",
    [
        (SHARED, None, ["training_data/train.jsonl", SHARED]),
        ("eval.jsonl test.jsonl", None, ["eval.jsonl", "eval.jsonl test.jsonl"]),
        ("data.csv val.csv", None, ["val.csv", "data.csv val.csv"]),
        ("dev.jsonl train.jsonl val.jsonl", "validation", ["dev.jsonl"]),
        ("test/a.jsonl train/test_scores.jsonl", "train", ["test/a.jsonl train/test_scores.jsonl"]),
        ("test/a.jsonl train/test_scores.jsonl", None, ["test/a.jsonl train/test_scores.jsonl"]),
    ],
)
def test_a_doubt_is_refused_with_advice_that_works(tmp_path, files, split, results):
    lay_out(tmp_path, files)
    advice = offered(lambda: chosen(tmp_path, split=split), "split")
    assert [chosen(tmp_path, split=each) for each in advice if each != split] == results


@pytest.mark.parametrize(
    "files, split, cause, glob, expected",
    [
        ("train/test.jsonl val/a.jsonl", "val", "two splits", "/val/*", "val/a.jsonl"),
        ("all.jsonl test.jsonl train.jsonl", "all", "could mean", "/all.*", "all.jsonl"),
        ("de/train.csv en/test.csv en/train.csv", "en", "mixed", "/en/train*", "en/train.csv"),
        ("train_data/a.csv train_data/test.csv", "train", "No file", "/*/a*", "train_data/a.csv"),
    ],
)
def test_what_takes_a_glob(tmp_path, files, split, cause, glob, expected):
    with pytest.raises(ValueError, match=cause):
        chosen(lay_out(tmp_path, files), split=split)
    assert chosen(tmp_path, glob) == expected


def test_cifar(tmp_path):
    lay_out(tmp_path, "c/data_batch_1 c/data_batch_2 c/test_batch c/batches.meta c/readme.html")
    with pytest.raises(ValueError, match="test_batch would be mixed.*split='test'.*glob"):
        chosen(tmp_path, read=open)
    assert chosen(tmp_path, read=open, split="test") == "c/test_batch"
    assert chosen(tmp_path, "/c/data_*", read=open) == "c/data_batch_1 c/data_batch_2"


def test_two_folders_with_different_words(tmp_path):
    lay_out(tmp_path, "a/train.csv a/validation.csv b/train.csv b/val.csv")
    folders = [tmp_path / "a", tmp_path / "b"]
    (split,) = offered(lambda: jdl.FileDataset(folders, split="validation"), "split")
    expected = [f"{tmp_path}/a/validation.csv", f"{tmp_path}/b/val.csv"]
    assert jdl.FileDataset(folders, split=split).files == expected


def test_uncounted_files_and_tokens(tmp_path):
    lay_out(tmp_path / "rows", SHARED)
    assert chosen(tmp_path / "rows", split="train", count=False) == "training_data/train.jsonl"
    (folder := tmp_path / "tokens/training_data").mkdir(parents=True)
    for token, name in enumerate(["train", "val"]):
        np.full(3, token, "u2").tofile(folder / f"{name}.bin")
    for split, expected in [("train", [[0, 0]]), ("all", [[0, 0], [1, 1]])]:
        tokens = jdl.TokenDataset(folder.parent, 2, dtype="u2", split=split)
        assert whole(tokens)["inputs"].tolist() == expected
