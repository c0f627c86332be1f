"""What the folders of images, audio and video share."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array, check_choice, check_rows, require
from jax_dataloader._base.describing import describe_call
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._columns.columns import split, unstack
from jax_dataloader._formats.detect import choose_format, data_files
from jax_dataloader._formats.media import MediaFiles, find_files, list_classes
from jax_dataloader._formats.random import open_files
from jax_dataloader._loader.opener import Opener
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.visits import first_visit
from jax_dataloader._storage.arguments import Storage
from jax_dataloader._storage.listing import Listing
from jax_dataloader._storage.splits import names_a_split
from jax_dataloader._storage.storage import Store
from jax_dataloader.chains import DatasetView


def _read_metadata(store: Store, metadata: object) -> dict[str, Any]:
    "Its columns, from a file under the store's root or from a table."
    source: Source
    if isinstance(metadata, str | os.PathLike):
        file = store.file(posixpath.join(store.root, os.fspath(metadata)))
        source = open_files(
            [file], choose_format(data_files(Listing([file], "file"), None), None, {})
        )
    else:
        source = Opener().source(metadata, "metadata")
    if not source.size:
        raise ValueError("metadata has no rows.")
    rows = np.arange(source.size)
    columns = source.reader(Want("columns"))(rows, first_visit(rows))
    return dict(split(columns)[1] or {})


class MediaFolder(DatasetView):
    _field: str
    _suffixes: tuple[str, ...]
    _extra: str  # that installs what it needs

    def __init__(
        self,
        root: str | os.PathLike[str],  # A folder, local or any fsspec URL
        *,
        classes: Sequence[str] | None = None,  # The subfolders' names in the order of their labels
        others: str = "raise",  # With `"skip"`, subfolders that `classes` lacks are left out
        metadata: Any = None,  # A CSV, TSV, JSON Lines or Parquet file under `root`, or a table
        path_column: str = "file_name",  # Its column of paths under `root`
        storage_options: Mapping[str, Any] | None = None,  # As for `FileDataset`
        cache: str | os.PathLike[str] | None = None,  # As for `FileDataset`
        cache_bytes: int | None = None,  # As for `FileDataset`
        retry_for: float = 120,  # As for `FileDataset`
    ) -> None:
        require("fsspec", self._extra)
        skips = check_choice("others", others, ("raise", "skip")) == "skip"
        if skips and classes is None:
            raise ValueError("others='skip' has no effect without classes. Pass that too.")
        if (path_column != "file_name" and metadata is None) or not (
            metadata is None or classes is None
        ):
            raise ValueError("Pass either metadata, with its path_column, or classes.")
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
        else:
            self._source = self._by_metadata(store, metadata, path_column)
        self.files = self._source.urls()

    def _by_metadata(self, store: Store, metadata: object, path_column: str) -> MediaFiles:
        columns = _read_metadata(store, metadata)
        if path_column not in columns:
            raise ValueError(
                f"metadata has no column {path_column!r}. Pass the one with the files' paths as "
                f"path_column=. Its columns are {list(columns)}."
            )
        files = find_files(store, unstack(columns.pop(path_column)), "metadata")
        if self._field in columns:
            raise ValueError(
                f"metadata has a column {self._field!r}, as the files' field is named. Rename it."
            )
        return MediaFiles(store, self._field, [files], columns)

    def _by_classes(self, store: Store, classes: Sequence[str] | None, skips: bool) -> MediaFiles:
        found, loose = list_classes(store, self._suffixes)
        url = self._url
        things = "images" if self._field == "image" else f"{self._field} files"
        if not (any(found.values()) or loose):
            raise FileNotFoundError(f"There are no {things} under {url!r}.")
        if isinstance(classes, str) or (classes is not None and len(set(classes)) < len(classes)):
            raise ValueError(f"classes must list each name once, but got {classes!r:.200}.")
        if classes is None and found and all(map(names_a_split, found)):
            raise ValueError(
                f"The subfolders of {url} are the splits {list(found)}, which would become labels. "
                "Pass one of them as root. If they are classes, name them in classes=."
            )
        self.classes = list(found if classes is None else classes)
        numbers = {name: number for number, name in enumerate(self.classes)}
        unknown = [name for name in found if name not in numbers]
        if unknown and not skips:
            raise ValueError(
                f"{url} has the subfolders {unknown[:10]}, which classes lacks. Add them, or pass "
                "others='skip'."
            )
        found = {name: files for name, files in found.items() if name in numbers}
        if self.classes and not any(found.values()):
            raise ValueError(
                f"The {things} of {url} are in no class's subfolder. For {things} without labels, "
                "pass a folder with no subfolders, and omit classes."
            )
        if found and loose and classes is None:
            raise ValueError(
                f"{len(loose)} {things} lie directly in {url}, and have no class. Move them into "
                "subfolders, or to leave them out, name the subfolders in classes=."
            )
        if not found:
            return MediaFiles(store, self._field, [loose], {})
        labels = np.repeat([numbers[name] for name in found], list(map(len, found.values())))
        self.labels = labels.copy()
        return MediaFiles(store, self._field, list(found.values()), {"label": labels})

    def _describe(self) -> str:
        return describe_call(type(self).__name__, self._url)

    def _open(self, opener: Opener) -> Source:
        return self._source

    def locate(self, row: int) -> tuple[str, int]:
        "The path of a row's file, and 0."
        return self._source.where(int(check_rows("row", [row], len(self))[0]))[0], 0
