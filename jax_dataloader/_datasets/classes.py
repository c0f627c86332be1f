"""Refuse a folder whose subfolders would give other labels than are meant."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec

from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._formats.media import Media, list_subfolders
from jax_dataloader._storage.retrying import may_pass
from jax_dataloader._storage.split_words import SPLITS, around_word, twins
from jax_dataloader._storage.storage import Store

_P = ParamSpec("_P")
_OF_ALL_CLASSES = ("images", "imgs", "jpegimages", "wavs", "videos")


def without_split(init: Callable[_P, None]) -> Callable[_P, None]:
    "Tells one who passes `split=`, as to `FileDataset`, what to do."

    @wraps(init)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if "split" in kwargs:
            raise TypeError(
                f"{type(args[0]).__name__} takes no split. Pass that split's folder as root, or its "
                "table as metadata."
            )
        init(*args, **kwargs)

    return checked


def _bare(name: str) -> str:
    "`val` for `Val_2017`."
    return re.sub(r"[-_]?\d+", "", name.lower())


def _refuse_a_wrapper(url: str, found: Mapping[str, Media]) -> None:
    "One class may be meant, but not one whose files lie in folders that could be the classes."
    filled = [name for name, files in found.items() if files]
    wrappers = [name for name in filled if name.lower() in _OF_ALL_CLASSES and len(found) > 1]
    if len(filled) == 1:
        paths: list[Any] = found[filled[0]]
        folders = {posixpath.dirname(getattr(path, "path", path)) for path in paths}
        names = {posixpath.basename(folder) for folder in folders}
        if len(folders) > 1 or names != set(filled):
            wrappers = filled
    if wrappers:
        raise ValueError(
            f"Every file in the subfolder {wrappers[0]!r} of {url} would get the same label. Pass "
            f"that subfolder as root. If it is a class, pass classes={list(found)!r:.200}. If "
            "other files hold the labels or masks, pass a table with a row for each file as "
            "metadata=, and name its column of masks in paths=."
        )


def refuse_splits_as_classes(url: str, subfolders: Mapping[str, Media]) -> None:
    paired = twins(map(_bare, subfolders))
    splits = [name for name in subfolders if _bare(name) in SPLITS or _bare(name) in paired]
    if len(splits) > 1 or len(splits) == len(subfolders) == 1:
        raise ValueError(
            f"{url} has subfolders for the splits {splits}, which would become labels. Pass one of "
            "them as root. If they are classes, name them in classes=."
        )
    _refuse_a_wrapper(url, subfolders)


def _around(name: str, training: bool) -> set[str]:
    "The rest of a name that has a word for training, or one for another split."
    words = around_word(_bare(name))
    return {rest for rest, word in words.items() if word.startswith("train") == training}


def _training_twins(store: Store, parent: str, name: str) -> list[str]:
    "The folders in `parent` that are to training what `name` is to its split. Equal digits pair."
    own = _around(name, False)
    is_top = not store.archive and (not parent or parent.endswith(":"))  # a bucket or a host
    if not own or is_top:
        return []
    digits = {
        path: re.findall(r"\d+", other)
        for other, path in list_subfolders(store, parent).items()
        if own & _around(other, True)
    }
    return [path for path in digits if digits[path] == re.findall(r"\d+", name)] or list(digits)


def _training_folders(store: Store) -> list[str]:
    "`train` for a root `test`, `train/train` for `test/test`, and `train/x` for `test/x`."
    parent, name = posixpath.split(store.root.rstrip("/"))
    folders = _training_twins(store, parent, name)
    if not folders:
        for above in _training_twins(store, *posixpath.split(parent)):
            same = [path for other, path in list_subfolders(store, above).items() if other == name]
            folders += _training_twins(store, above, name) or same
    return folders


def _training_classes(store: Store) -> dict[str, list[str]]:
    "By the path of each training folder that has some."
    try:
        classes = {path: list(list_subfolders(store, path)) for path in _training_folders(store)}
    except OSError as error:
        if may_pass(error):
            raise
        return {}  # the user may read the root alone
    return {path: names for path, names in classes.items() if names}


def refuse_other_classes_than_training(store: Store, url: str, classes: list[str]) -> None:
    "Each folder numbers its own classes, so one that is missing would shift the later labels."
    training = _training_classes(store)
    if not training or classes in training.values():
        return
    path, theirs = next(iter(training.items()))
    other = without_secrets(store.address(path.rstrip("/")))
    lacking = sorted(set(theirs) - set(classes))
    extra = sorted(set(classes) - set(theirs))
    differences = []
    if lacking:
        differences.append(f"lacks {lacking[:5]}")
    if extra:
        differences.append(f"has {extra[:5]} besides")
    own_numbers = "To number its classes on their own, list them in classes=."
    if len(extra) == len(classes):
        fix = own_numbers
    elif extra:
        fix = f"Pass the training dataset's .classes as classes=, and others='skip'. {own_numbers}"
    else:
        fix = f"Pass the training dataset's .classes as classes=. {own_numbers}"
    raise ValueError(
        f"{url} has other classes than {other}, so a label would mean another class in each: it "
        f"{' and '.join(differences)}. {fix}"
    )
