"""Keep the files for training apart from those for validation and testing."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from jax_dataloader._base.checks import check_names
from jax_dataloader._base.naming import common_folder
from jax_dataloader._storage.storage import File

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}


def names_a_split(word: str) -> bool:
    return word.lower() in _SPLITS


def _split_of(file: File) -> str | None:
    words = re.findall("[a-z]+", file.relative.lower())
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _splits_of(files: Iterable[File]) -> list[str]:
    return sorted({split for file in files if (split := _split_of(file))})


def _belongs(file: File, name: str) -> bool:
    "A name of the dataset's own, such as `test_matched`, must stand in the path as it is."
    if name in _SPLITS:
        return _split_of(file) == _SPLITS[name]
    return bool(re.search(f"(?<![a-z]){re.escape(name)}(?![a-z])", file.relative.lower()))


def choose_split(groups: list[list[File]], split: str | Sequence[str] | None) -> list[File]:
    "The files of `split`, from those of each path that the user gave."
    files = [file for group in groups for file in group]
    names = check_names("split", split)
    if names is None:
        for group in groups:
            if len(found := _splits_of(group)) > 1:
                folder = common_folder([file.url for file in group])
                raise ValueError(
                    f"{folder} holds the splits {found}, which would be mixed. Pass one, such as "
                    f"split={found[-1] if 'train' not in found else 'train'!r}, or a list of them."
                )
        return files
    for name in names:
        if not any(_belongs(file, name.lower()) for file in files):
            raise ValueError(
                f"No file is of split={name!r}. The paths under the folder name the splits "
                f"{_splits_of(files)}. Pass one of those, or omit split."
            )
    return [file for file in files if any(_belongs(file, name.lower()) for name in names)]
