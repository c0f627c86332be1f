"""Refuse a folder whose subfolders would give other labels than are meant."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection

from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._formats.media import list_subfolders
from jax_dataloader._storage.retrying import may_pass
from jax_dataloader._storage.splits import names_a_split
from jax_dataloader._storage.storage import Store


def _as_split(name: str) -> tuple[str, str] | None:
    "The word and the digits of a name such as `val` or `train2017`."
    found = re.fullmatch(r"([a-z]+)[-_]?(\d*)", name.lower())
    return (found[1], found[2]) if found and names_a_split(found[1]) else None


def refuse_splits_as_classes(url: str, subfolders: Collection[str]) -> None:
    splits = [name for name in subfolders if _as_split(name)]
    if len(splits) > 1 or len(splits) == len(subfolders) == 1:
        raise ValueError(
            f"{url} has subfolders for the splits {splits}, which would become labels. Pass one of "
            "them as root. If they are classes, name them in classes=."
        )


def _training_folders(store: Store) -> list[str]:
    "Those beside a root that is named like another split. The same digits make a pair."
    parent, name = posixpath.split(store.root.rstrip("/"))
    own = _as_split(name)
    is_top = not store.archive and (not parent or parent.endswith(":"))  # a bucket or a host
    if own is None or own[0].startswith("train") or is_top:
        return []
    digits = {}
    for other, path in list_subfolders(store, parent).items():
        split = _as_split(other)
        if split and split[0].startswith("train"):
            digits[path] = split[1]
    return [path for path in digits if digits[path] == own[1]] or list(digits)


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
