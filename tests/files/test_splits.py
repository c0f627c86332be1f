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


KDD = "KDDTest+.csv KDDTrain+.csv"
FLAGS = "is_test=false/p.parquet is_test=true/p.parquet"
SFT, GEN = (f"data/train_{name}-00000-of-00001.parquet" for name in ("sft", "gen"))
LANGUAGES = "de/train-00000-of-00001.parquet en/train-00000-of-00001.parquet"


@pytest.mark.parametrize(
    "files, split, expected",
    [
        ("fold1.csv fold10.csv fold2.csv", "fold1", "fold1.csv"),
        ("train_1.csv train_10.csv", "train_1", "train_1.csv"),
        ("1k.csv 11k.csv", "1k", "1k.csv"),
        ("fold1.csv fold2.csv other.csv", "fold", "fold1.csv fold2.csv"),
        (KDD, "train", "KDDTrain+.csv"),
        ("testA/0.csv trainA/0.csv", "test", "testA/0.csv"),
        ("DevOps.csv HumanEval.csv train.csv", None, "DevOps.csv HumanEval.csv train.csv"),
        ("train.csv trainval.csv val.csv", "train", "train.csv"),
        ("test_id=1/a.csv test_id=2/a.csv", None, "test_id=1/a.csv test_id=2/a.csv"),
        ("eval_set=test/a.csv eval_set=train/a.csv", "train", "eval_set=train/a.csv"),
        (LANGUAGES, "train", LANGUAGES),
        (f"{SFT} data/test_sft-00000-of-00001.parquet", "train", SFT),
    ],
)
def test_numbers_joined_words_and_columns(tmp_path, files, split, expected):
    assert chosen(lay_out(tmp_path, files), split=split) == expected


@pytest.mark.parametrize(
    "held_out", ["evaluation/a.csv", "holdout.csv", "held_out.csv", "heldout.csv", "trainval.csv"]
)
def test_more_words_for_held_out_files(tmp_path, held_out):
    lay_out(tmp_path, f"{held_out} training/a.csv")
    one, _ = offered(lambda: chosen(tmp_path), "split")
    assert chosen(tmp_path, split=one) == "training/a.csv"
    assert chosen(tmp_path, split=held_out.split("/")[0].removesuffix(".csv")) == held_out


@pytest.mark.parametrize(
    "files, split, results",
    [
        (KDD, None, ["KDDTrain+.csv", KDD]),
        (FLAGS, None, [*FLAGS.split(), FLAGS]),
        (FLAGS, "test", [*FLAGS.split(), FLAGS]),
        (f"{GEN} {SFT}", "train", [GEN, f"{GEN} {SFT}"]),
    ],
)
def test_splits_that_would_be_joined(tmp_path, files, split, results):
    test_a_doubt_is_refused_with_advice_that_works(tmp_path, files, split, results)


@pytest.mark.parametrize("split", ["test", "all"])
def test_a_split_in_another_format(tmp_path, split):
    lay_out(tmp_path, "train.parquet test.csv")
    small, large = offered(lambda: chosen(tmp_path, split=split), "format")
    assert chosen(tmp_path, split=split, format=small) == "test.csv"
    assert chosen(tmp_path, format=large) == chosen(tmp_path, split="train") == "train.parquet"


def test_a_glob_whose_paths_have_words_of_two_splits(tmp_path):
    lay_out(tmp_path, "c/train-0.csv c/test-0.csv unit-test/train-0.csv")
    (split,) = offered(lambda: chosen(tmp_path, "/*/train-*"), "split")
    assert chosen(tmp_path, "/*/train-*", split=split) == "c/train-0.csv unit-test/train-0.csv"


def test_folders_with_an_underscore(tmp_path):
    lay_out(tmp_path, "_year=1/p.parquet")
    with pytest.raises(FileNotFoundError, match=r"start with '_'.*/_\*"):
        jdl.FileDataset(tmp_path)
    assert list(jdl.FileDataset(tmp_path / "_*")) == [{"n": 1, "_year": 1}]


def test_token_files_of_two_formats(tmp_path):
    np.full(3, 1, "u2").tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", np.full(3, 2, "u2"))
    with pytest.raises(ValueError, match=r"several formats: 1 \.bin, 1 \.npy.*'\*\.bin'"):
        jdl.TokenDataset(tmp_path, 2, dtype="u2")
    for globs, expected in [(["*.bin"], [[1, 1]]), (["*.bin", "*.npy"], [[1, 1], [2, 2]])]:
        tokens = jdl.TokenDataset([tmp_path / each for each in globs], 2, dtype="u2")
        assert whole(tokens)["inputs"].tolist() == expected
