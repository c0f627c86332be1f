"""Which versions of which files a save was made from, so that `resume=True` can refuse others."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain

from jax_dataloader._formats.media import MediaFiles
from jax_dataloader._formats.saves.folder import Folder
from jax_dataloader._sources.base import Source
from jax_dataloader._storage.storage import File
from jax_dataloader._storage.versions import bare


def _files_under(source: Source) -> Iterator[File | str]:
    "A folder of local media keeps only its files' paths."
    yield from source.listed
    if isinstance(source, MediaFiles):
        yield from chain.from_iterable(source.by_field.values())
    for below in (getattr(source, "inner", None), *getattr(source, "parts", ())):
        if isinstance(below, Source):
            yield from _files_under(below)


def _version(file: File | str) -> tuple[int, str]:
    if isinstance(file, File):
        return file.size, bare(file.version)
    try:
        now = os.stat(file)
    except OSError:  # reading it will say what is wrong
        return 0, ""
    return now.st_size, str(now.st_mtime)


def file_versions(inputs: Iterable[Source]) -> str:
    "A digest of the size and the time or tag of each file that the sources read."
    versions = [_version(file) for source in inputs for file in _files_under(source)]
    return hashlib.sha256(json.dumps(versions).encode()).hexdigest()[:16]


def check_versions(folder: Folder, versions: str) -> None:
    "Older saves have no record of them."
    if folder.header(0).get("versions", versions) != versions:
        raise ValueError(
            f"Cannot resume the save in {folder.url}: a file that it was made from has since been "
            "edited, replaced or copied. Save to a new folder."
        )


def say_nothing_to_do(folder: Folder) -> None:
    unseen = "a function" if "versions" in folder.header(0) else "a function or a source file"
    warnings.warn(
        f"The save in {folder.url} is already finished, so nothing was written. resume=True can't "
        f"see that {unseen} has changed. If one has, save to a new folder.",
        stacklevel=5,
    )
