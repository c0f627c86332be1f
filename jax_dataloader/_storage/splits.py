"""Keep the files for training apart from those for validation and testing.

A file's split is named by the words of its path. Of `training_data/{train,val}.jsonl` only the names
count, as the folder is the same for both. Of `train/{0,1}.jsonl` the folder does.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from jax_dataloader._base.checks import check_names
from jax_dataloader._base.naming import common_folder
from jax_dataloader._storage.series import refuse_two_series
from jax_dataloader._storage.split_words import SPLITS, whole_words, words_of
from jax_dataloader._storage.storage import File

_KEY = re.compile(r"([^/=]+)=([^/]*)/")  # a partition's folder
_FLAGS = {"true", "false", "0", "1", "yes", "no"}
_HUB_SHARD = re.compile(r"([a-z]+)([_.][\w.]+)?-\d+-of-\d+")


class NoSuchSplit(ValueError):
    pass


class _Named(NamedTuple):
    file: File
    path: str  # the part of its path that counts, in lower case
    words: frozenset[str]  # of splits, in that part

    @property
    def splits(self) -> frozenset[str]:
        return frozenset(SPLITS[word] for word in self.words)


def _without_keys(paths: list[str]) -> list[str]:
    "In `test_id=3/`, the word is part of a column's name, if all the files have that column."
    keys = set.intersection(*({key for key, _ in _KEY.findall(path)} for path in paths))
    if not keys:
        return paths
    return [_KEY.sub(lambda m: f"{m[2]}/" if m[1] in keys else m[0], path) for path in paths]


def _named(files: list[File]) -> list[_Named]:
    "A folder that all the files share counts only if nothing below it names a split."
    paths = [file.relative.lower() for file in files]
    shared = common_folder(paths)
    while True:
        below = [path[len(shared) :].lstrip("/") for path in paths]
        words = words_of(_without_keys(below))
        if any(words) or not shared:
            return list(map(_Named, files, below, words))
        shared = shared.rpartition("/")[0]


def _refuse_flags(files: list[_Named]) -> None:
    "Of `is_test=false/` and `is_test=true/`, the words don't say which is which."
    values: dict[str, set[str]] = {}
    for each in files:
        for key, value in _KEY.findall(each.path):
            values.setdefault(key, set()).add(value)
    for key, found in values.items():
        if len(found) > 1 and found <= _FLAGS and whole_words(key):
            choices = " or ".join(f"split='{key}={value}'" for value in sorted(found))
            raise ValueError(
                f"The folders of the column {key!r} seem to be splits, which would be mixed. Pass "
                f"{choices}. For all the files, pass split='all'."
            )


def _words(files: Iterable[_Named]) -> list[str]:
    return sorted({word for each in files for word in each.words})


def _refuse_two_splits(files: list[_Named]) -> None:
    if both := next((each for each in files if len(each.splits) > 1), None):
        raise ValueError(
            f"The path of {both.file.url} has words of two splits, {sorted(both.words)}. To take "
            "all the files that the folder or glob gives, pass split='all'. To take only some, pass "
            "that with a narrower glob, or pass a list of files."
        )


def _go_together(files: list[_Named]) -> bool:
    "Whether none is held out from training, or all name the same."
    splits = {each.splits for each in files}
    if frozenset[str]().union(*splits) <= {"train"}:
        return True
    return len(splits) == 1 and bool(frozenset.intersection(*(each.words for each in files)))


def _refuse_a_mix(files: list[_Named]) -> None:
    if _go_together(files):
        return
    words = _words(files)
    _refuse_two_splits(files)
    folder = common_folder([each.file.url for each in files])
    if len(words) > 1:
        example = next((word for word in words if SPLITS[word] == "train"), words[0])
        raise ValueError(
            f"{folder} holds the splits {words}, which would be mixed. Pass one, such as "
            f"split={example!r}, or a list of them. For all the files, pass split='all'."
        )
    held_out = next(each.file for each in files if each.words)
    other = next(each.file for each in files if not each.words)
    raise ValueError(
        f"In {folder}, {held_out.relative} would be mixed with files that name no split, such as "
        f"{other.relative}. Pass split={words[0]!r} for the first kind, a glob for the second, or "
        "split='all' for both."
    )


def _no_such_split(name: str, files: list[_Named]) -> NoSuchSplit:
    if words := _words(files):
        advice = f"The paths name the splits {words}. Pass one of those, or split='all'."
    else:
        advice = "The paths under the folder name no split. Omit split."
    return NoSuchSplit(f"No file is of split={name!r}. {advice}")


def _of_word(word: str, files: list[_Named]) -> list[_Named]:
    "The files that have a split's word, or if none has, its only synonym."
    _refuse_two_splits(files)
    if exact := [each for each in files if word in each.words]:
        return exact
    synonyms = [other for other in _words(files) if SPLITS[other] == SPLITS[word]]
    if len(synonyms) > 1:
        raise ValueError(
            f"No path has the word {word!r}, which could mean any of {synonyms}. Pass one, such as "
            f"split={synonyms[0]!r}, or a list of them."
        )
    return [each for each in files if each.words.intersection(synonyms)]


def _of_own_name(name: str, files: list[_Named]) -> list[_Named]:
    "A name of the dataset's own, such as `test_matched`, must stand in the path as it is."
    before = "[a-z0-9]" if name[:1].isdigit() else "[a-z]"
    after = "[a-z0-9]" if name[-1:].isdigit() else "[a-z]"  # `fold1` is not `fold10`
    pattern = re.compile(f"(?<!{before}){re.escape(name)}(?!{after})")
    found = [each for each in files if pattern.search(each.path)]
    if len({each.splits for each in found if each.words}) > 1:
        raise ValueError(
            f"The files of split={name!r} are of the splits {_words(found)}, which would be mixed. "
            "Pass their folder or a glob of them, with one of those as split."
        )
    return found


def _refuse_a_split_named_all(files: list[_Named]) -> None:
    named = [each for each in files if re.search(r"(^|/)all([./]|-\d)", each.path)]
    if 0 < len(named) < len(files):
        raise ValueError(
            f"split='all' could mean every file, or only those such as {named[0].file.url}. Pass a "
            "glob or a list of the files that you want."
        )


def _refuse_a_lost_synonym(group: list[_Named], chosen: set[File], names: list[str]) -> None:
    "Of two folders, one may have `val` where the other has `validation`."
    if len(group) == 1 or any(each.file in chosen for each in group):
        return
    wanted = {SPLITS.get(name) for name in names}
    if lost := [word for word in _words(group) if SPLITS[word] in wanted]:
        folder = common_folder([each.file.url for each in group])
        raise ValueError(
            f"{folder} would give no rows, as its word for that split is {lost[0]!r}. Pass "
            f"split={[*names, lost[0]]}, or leave the folder out."
        )


def _refuse_variants(word: str, found: list[_Named], names: list[str]) -> None:
    "On the Hub, `train_sft-00000-of-00003` and `train_gen-00000-of-00003` are two splits."
    if len({id(each.file.store) for each in found}) > 1:  # the user has listed them
        return
    shards = filter(None, (_HUB_SHARD.match(each.file.name.lower()) for each in found))
    series = sorted({shard[1] + (shard[2] or "") for shard in shards if shard[1] in SPLITS})
    others = [name for name in series if name not in SPLITS and name not in names]
    if len(series) > 1 and others:
        plain = f" For {word!r} alone, pass a glob of '{word}-*'." if word in series else ""
        raise ValueError(
            f"split={word!r} would join the splits {series}. Pass one, such as split={others[0]!r}, "
            f"or split={series} for all of them.{plain}"
        )


def _of_names(names: list[str], groups: list[list[_Named]]) -> set[File]:
    files = list(chain.from_iterable(groups))
    chosen = set[File]()
    for name in names:
        found = _of_word(name, files) if name in SPLITS else _of_own_name(name, files)
        if not found:
            raise _no_such_split(name, files)
        if name in SPLITS:
            _refuse_variants(name, found, names)
        chosen.update(each.file for each in found)
    for group in groups:
        _refuse_a_lost_synonym(group, chosen, names)
    return chosen


def _of_split(groups: list[list[File]], split: str | Sequence[str] | None) -> list[File]:
    files = list(chain.from_iterable(groups))
    named = list(map(_named, groups))
    names = [name.lower() for name in check_names("split", split) or ()]
    if not any(name == "all" or "=" in name for name in names):
        for group in named:
            _refuse_flags(group)
    if names and "all" not in names:
        chosen = _of_names(names, named)
        return [file for file in files if file in chosen]
    check = _refuse_a_split_named_all if names else _refuse_a_mix
    for group in named:
        check(group)
    return files


def choose_split(groups: list[list[File]], split: str | Sequence[str] | None) -> list[File]:
    "The files of `split`, from those of each path that the user gave."
    chosen = _of_split(groups, split)
    kept = set(chosen)
    for group in groups:
        refuse_two_series([file for file in group if file in kept])
    return chosen
