"""The table that names a folder's files, and gives their other fields."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_dataloader._columns.columns import split
from jax_dataloader._formats.detect import choose_format, data_files, format_of, named_format
from jax_dataloader._formats.random import open_files
from jax_dataloader._loader.opener import Opener
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.visits import first_visit
from jax_dataloader._storage.listing import Listing
from jax_dataloader._storage.storage import Store


def _open(store: Store, metadata: object, csv: Mapping[str, Any] | None) -> Source:
    if isinstance(metadata, str | os.PathLike):
        file = store.file(posixpath.join(store.root, os.fspath(metadata)))
        options = {} if csv is None else {"csv": csv}
        if format_of(file) is None:
            if csv is None:
                raise ValueError(
                    f"The suffix of {file.url} doesn't say how it is written. If it is a table of text, "
                    "pass csv=, such as {'delimiter': ' ', 'names': ['file_name', 'label']}. Otherwise "
                    "pass metadata=jdl.FileDataset(path, format=...)."
                )
            return open_files([file], choose_format([file], named_format("csv"), options))
        files = data_files(Listing([file], "file"), None)
        return open_files(files, choose_format(files, None, options))
    if csv is not None:
        raise ValueError(
            "csv has no effect, as metadata is a table and not a file. Omit it here, and pass it to "
            "the FileDataset that reads the table, if one does."
        )
    return Opener().source(metadata, "metadata")


def read_metadata(store: Store, metadata: object, csv: Mapping[str, Any] | None) -> dict[str, Any]:
    "Its columns, from a file under the store's root or from a table."
    source = _open(store, metadata, csv)
    if not source.size:
        raise ValueError("metadata has no rows.")
    rows = np.arange(source.size)
    columns = source.reader(Want("columns"))(rows, first_visit(rows))
    return dict(split(columns)[1] or {})


def csv_arguments(store: Store, metadata: Any, csv: Mapping[str, Any] | None) -> str:
    "What `FileDataset` needs after the path, to read the table as the folder did."
    if csv is None:
        return ""
    file = store.file(posixpath.join(store.root, os.fspath(metadata)))
    return ", format='csv', csv=..." if format_of(file) is None else ", csv=..."


def find_column(columns: Mapping[Any, Any], name: str, argument: str) -> Any:
    "The key of the column with this name, or else of the only one with it in another letter case."
    if name in columns:
        return name
    alike = [key for key in columns if str(key).casefold() == str(name).casefold()]
    if len(alike) != 1:
        raise ValueError(
            f"metadata has no column {name!r}. Pass the one with the files' paths as {argument}=. "
            f"Its columns are {list(columns)}."
        )
    return alike[0]
