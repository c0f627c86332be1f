"""What the folders of images, audio and video share."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array, check_choice, check_names, check_rows, require
from jax_dataloader._base.describing import describe_call
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._columns.columns import unstack
from jax_dataloader._datasets.classes import (
    refuse_other_classes_than_training,
    refuse_splits_as_classes,
    without_split,
)
from jax_dataloader._datasets.metadata import csv_arguments, find_column, read_metadata
from jax_dataloader._formats.media import Media, MediaFiles, find_files, list_classes
from jax_dataloader._loader.opener import Opener
from jax_dataloader._sources.base import Source
from jax_dataloader._storage.arguments import Storage
from jax_dataloader._storage.storage import Store
from jax_dataloader.chains import DatasetView


def _check_arguments(metadata: object, classes: Sequence[str] | None, **given: bool) -> None:
    "`given` says of each argument that describes the metadata whether it was passed."
    if metadata is not None and classes is not None:
        raise ValueError("Pass either metadata or classes.")
    for name, is_given in given.items():
        if is_given and metadata is None:
            raise ValueError(f"{name} has no effect without metadata. Pass that too, or omit it.")
    if isinstance(classes, str) or (classes is not None and len(set(classes)) < len(classes)):
        raise ValueError(f"classes must list each name once, but got {classes!r:.200}.")


class MediaFolder(DatasetView):
    _field: str
    _suffixes: tuple[str, ...]
    _extra: str  # that installs what it needs
    _source_type = MediaFiles

    @without_split
    def __init__(
        self,
        root: str | os.PathLike[str],  # A folder, local or any fsspec URL
        *,
        classes: Sequence[str] | None = None,  # The subfolders' names in the order of their labels
        others: str = "raise",  # With `"skip"`, subfolders that `classes` lacks are left out
        metadata: Any = None,  # A CSV, TSV, JSON Lines or Parquet file under `root`, or a table
        path_column: str = "file_name",  # Its column of paths under `root`
        paths: str | Sequence[str] | None = None,  # Its other columns of files to read, as of masks
        csv: Mapping[str, Any] | None = None,  # How it is written, as for `FileDataset`
        storage_options: Mapping[str, Any] | None = None,  # As for `FileDataset`
        cache: str | os.PathLike[str] | None = None,  # As for `FileDataset`
        cache_bytes: int | None = None,  # As for `FileDataset`
        retry_for: float = 120,  # As for `FileDataset`
    ) -> None:
        require("fsspec", self._extra)
        skips = check_choice("others", others, ("raise", "skip")) == "skip"
        if skips and classes is None:
            raise ValueError("others='skip' has no effect without classes. Pass that too.")
        _check_arguments(
            metadata,
            classes,
            path_column=path_column != "file_name",
            paths=paths is not None,
            csv=csv is not None,
        )
        other_paths = check_names("paths", paths) or []
        storage = Storage(storage_options, cache, cache_bytes, retry_for)
        store = Store(root, storage)
        storage.check_needed(not store.local)
        self._url = without_secrets(os.fspath(root))
        if not store.is_folder(store.root):
            raise FileNotFoundError(f"There is no folder {self._url!r}.")
        self.classes: list[str] = []
        self.labels: Array | None = None
        if metadata is None:
            self._source = self._by_classes(store, classes, skips)
            self._source.rows_are_listed_files = True
        else:
            columns = read_metadata(store, metadata, csv)
            arguments = csv_arguments(store, metadata, csv)
            self._source = self._by_metadata(store, columns, path_column, other_paths, arguments)
        self.files = self._source.urls()

    def _by_metadata(
        self, store: Store, columns: dict[str, Any], path_column: str, paths: list[str], csv: str
    ) -> MediaFiles:
        own = find_column(columns, path_column, "path_column")
        others = [find_column(columns, name, "paths") for name in paths]
        if own in others:
            raise ValueError(f"paths names {own!r}, which is the path_column. Leave it out.")
        if self._field in columns.keys() - {own}:
            raise ValueError(
                f"metadata has a column {self._field!r}, as the files' field is named. Rename it."
            )
        named = {name: unstack(columns[name]) for name in (own, *others)}
        files = find_files(store, named, csv)
        beside = {name: column for name, column in columns.items() if name not in named}
        return self._source_type(store, self._field, [files.pop(own)], beside, files)

    @property
    def _things(self) -> str:
        return "images" if self._field == "image" else f"{self._field} files"

    def _check_subfolders(self, store: Store, found: dict[str, Media], loose: Media) -> None:
        "That they can be the classes, where the user has named none."
        refuse_splits_as_classes(self._url, found)
        if loose and any(found.values()):
            raise ValueError(
                f"{len(loose)} {self._things} lie directly in {self._url}, and have no class. Move "
                "them into subfolders, or to leave them out, name the subfolders in classes=."
            )
        if any(found.values()):
            refuse_other_classes_than_training(store, self._url, list(found))

    def _of_known_classes(self, found: dict[str, Media], skips: bool) -> dict[str, Media]:
        known = set(self.classes)
        unknown = [name for name in found if name not in known]
        if unknown and not skips:
            raise ValueError(
                f"{self._url} has the subfolders {unknown[:10]}, which classes lacks. Add them, or "
                "pass others='skip'."
            )
        found = {name: files for name, files in found.items() if name in known}
        if known and not any(found.values()):
            raise ValueError(
                f"The {self._things} of {self._url} are in no class's subfolder. For "
                f"{self._things} without labels, pass a folder with no subfolders, and omit classes."
            )
        return found

    def _list(self, store: Store) -> tuple[dict[str, Media], Media]:
        return list_classes(store, self._suffixes)

    def _by_classes(self, store: Store, classes: Sequence[str] | None, skips: bool) -> MediaFiles:
        found, loose = self._list(store)
        if not (any(found.values()) or loose):
            raise FileNotFoundError(f"There are no {self._things} under {self._url!r}.")
        if classes is None:
            self._check_subfolders(store, found, loose)
        self.classes = list(found if classes is None else classes)
        found = self._of_known_classes(found, skips)
        if not found:
            return self._source_type(store, self._field, [loose], {})
        numbers = {name: number for number, name in enumerate(self.classes)}
        labels = np.repeat([numbers[name] for name in found], list(map(len, found.values())))
        self.labels = labels.copy()
        return self._source_type(store, self._field, list(found.values()), {"label": labels})

    def _describe(self) -> str:
        return describe_call(type(self).__name__, self._url)

    def _open(self, opener: Opener) -> Source:
        return self._source

    def locate(self, row: int) -> tuple[str, int]:
        "The path of a row's file, and 0."
        return self._source.where(int(check_rows("row", [row], len(self))[0]))[0], 0
