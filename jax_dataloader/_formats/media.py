"""One file for each row: an image, a recording or a video."""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._base.threads import in_threads
from jax_dataloader._columns.columns import Column, convert
from jax_dataloader._columns.joining import take_rows
from jax_dataloader._formats.format import Format
from jax_dataloader._sources.base import Reader, Source, Want
from jax_dataloader._sources.traits import Files, Traits
from jax_dataloader._storage.clients import REQUESTS
from jax_dataloader._storage.listing import Info, describe_all, walk
from jax_dataloader._storage.storage import File, Store

_HIDDEN = (".", "__MACOSX")
_SEARCHED_DEPTH = 3  # folders, for a file that metadata names in part
_MOST_PATTERNS = 8  # in an error
Media: TypeAlias = list[str] | list[File]  # a million local files take less memory as bare paths


def _media(store: Store, found: Iterable[tuple[str, Info]], suffixes: tuple[str, ...]) -> Media:
    if store.local:
        return sorted([path for path, _ in found if path.lower().endswith(suffixes)])
    wanted = {path: info for path, info in found if path.lower().endswith(suffixes)}
    return describe_all(store, sorted(wanted.items()))


def _subfolders(entries: Iterable[tuple[str, Info]]) -> dict[str, str]:
    return dict(sorted((path.split("/")[-2], path) for path, _ in entries if path.endswith("/")))


def list_subfolders(store: Store, folder: str) -> dict[str, str]:
    "Their paths, by their names in sorted order."
    return _subfolders(walk(store, folder, _HIDDEN, 1))


def list_classes(store: Store, suffixes: tuple[str, ...]) -> tuple[dict[str, Media], Media]:
    "The files under each subfolder of a store's root, by its name, and those beside the subfolders."
    top = list(walk(store, store.root, _HIDDEN, 1))
    folders = _subfolders(top)
    groups: dict[str, Any]
    if store.client.lists_trees and folders:  # one listing, in place of one for each class
        groups = {name: [] for name in folders}
        for path, info in walk(store, store.root, _HIDDEN):
            name, slash, _ = path[len(store.root.rstrip("/")) + 1 :].partition("/")
            if slash:
                groups.setdefault(name, []).append((path, info))
    else:
        groups = {name: walk(store, path, _HIDDEN) for name, path in folders.items()}
    classes = {name: _media(store, group, suffixes) for name, group in groups.items()}
    return classes, _media(store, top, suffixes)


def _relative(store: Store, name: object) -> str | None:
    "A path under the store's root, which may be given in full. `None` if it leads elsewhere."
    if not isinstance(name, str | os.PathLike):
        return None
    root = store.root.rstrip("/")
    path = os.fspath(name).replace("\\", "/")
    if "://" in path:
        start = f"{store.fs.unstrip_protocol(root)}/"
        if not path.startswith(start):
            return None
        path = path.removeprefix(start)
    path = posixpath.normpath(path)
    if store.local and os.path.isabs(path):
        if not path.startswith(f"{root}/"):  # either may have been written through a link
            root = os.path.realpath(root)
            path = f"{os.path.realpath(os.path.dirname(path))}/{os.path.basename(path)}"
        path = path.removeprefix(f"{root}/")
    return None if os.path.isabs(path) or path.startswith("../") else path


def _patterns(store: Store, name: str) -> list[str]:
    "Each way to complete a name to the path of a file, such as `train/{}.png`."
    patterns = []
    for path, _ in walk(store, store.root, _HIDDEN, _SEARCHED_DEPTH + name.count("/")):
        relative = path.removeprefix(store.root.rstrip("/"))
        before, found, after = relative.rpartition(f"/{name}")
        if found and re.fullmatch(r"(\.\w+)?", after):
            patterns.append(f"{before}/{{}}{after}".removeprefix("/"))
    return sorted(patterns)


def _advise_pattern(store: Store, column: str, name: object, csv: str) -> str | None:
    "Tables often give just an id, without the folder or the suffix of its file."
    if not isinstance(name, str | int | np.integer):
        return None
    if not (patterns := _patterns(store, str(name))):
        return None
    if len(patterns) == 1:
        pattern = repr(patterns[0])
        found = f"But there is {patterns[0].replace('{}', str(name))}."
    else:
        pattern = "pattern"
        found = (
            f"But {len(patterns):,} files have that name, with patterns such as "
            f"{patterns[:_MOST_PATTERNS]}. Choose that of the files which the table describes."
        )
    moved = " Move csv= there from the folder's arguments." if csv else ""
    return (
        f"{found} If all rows are so, complete their paths: pass "
        f"metadata=jdl.FileDataset(table{csv}).map({pattern}.format, field={column!r}).{moved}"
    )


def _find_column(
    store: Store, column: str, names: Sequence[object], listed: Mapping[str, Info], csv: str
) -> Media:
    root = store.root.rstrip("/")
    paths = []
    for row, name in enumerate(names):
        if (relative := _relative(store, name)) is None:
            advice = None if row else _advise_pattern(store, column, name, csv)
            advice = advice or "Correct it, or pass a root that holds all the files."
            raise ValueError(
                f"Row {row} of metadata must give a path under the folder in {column!r}, but has "
                f"{without_secrets(repr(name))}. {advice}"
            )
        paths.append(f"{root}/{relative}")
        if not (os.path.isfile(paths[-1]) if store.local else paths[-1] in listed):
            advice = None if row else _advise_pattern(store, column, name, csv)
            advice = advice or "Copy it there, or remove the row."
            raise FileNotFoundError(
                f"Row {row} of metadata names {without_secrets(store.address(paths[-1]))}, which is "
                f"missing. {advice}"
            )
    return paths if store.local else describe_all(store, [(path, listed[path]) for path in paths])


def find_files(store: Store, columns: Mapping[str, Sequence[object]], csv: str) -> dict[str, Media]:
    """The files that each of a table's columns names under a store's root. For advice, `csv` has the
    arguments with which `FileDataset` would read the table."""
    listed = {} if store.local else dict(walk(store, store.root, ()))
    return {name: _find_column(store, name, paths, listed, csv) for name, paths in columns.items()}


def _read_local(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def read_remote(file: File, start: int = 0, stop: int | None = None) -> bytes:
    return Format().explained(lambda file: file.read(start, stop or file.size), file)


def read_files(media: list[Any], local: bool) -> list[bytes]:
    if local:
        return list(map(_read_local, media))
    return list(in_threads(read_remote, media, REQUESTS, "jdl-fetch"))


class MediaFiles(Source):
    "Rows with a file's bytes as `field`, beside those of `more_files` and the fields of `others`."

    def __init__(
        self,
        store: Store,
        field: str,
        groups: list[Media],
        others: dict[str, Any],
        more_files: Mapping[str, Media] | None = None,  # By field, a file for each row
    ) -> None:
        self.media: list[Any] = [each for group in groups for each in group]
        self.by_field: dict[str, list[Any]] = {field: self.media, **(more_files or {})}
        self.others = others  # columns
        self.store = store
        self.local = store.local
        self.size = len(self.media)
        self.root = store.root.rstrip("/")
        digest = hashlib.sha256()
        for group in groups:  # by relative paths, so that the data may move
            paths = cast("list[str]", group if self.local else [cast(File, f).path for f in group])
            digest.update(os.fsencode("\n".join(["", *paths]).replace(f"\n{self.root}", "\n")))
        self.traits = Traits(files=Files(digest.hexdigest()[:16]))

    def urls(self) -> list[str]:
        return self.media.copy() if self.local else [file.url for file in self.media]

    def where(self, row: int) -> tuple[str, str]:
        return self.media[row] if self.local else self.media[row].url, ""

    def file_names(self, rows: Array, relative: bool) -> Array:
        media = [self.media[row] for row in rows.tolist()]
        if self.local:
            start = len(self.root) + 1 if relative else 0
            return np.array([path[start:] for path in media], object)
        return np.array([file.relative if relative else file.key for file in media], object)

    def _values(self, field: str, rows: Array, want: Want) -> list[Any]:
        return read_files([self.by_field[field][row] for row in rows.tolist()], self.local)

    def reader(self, want: Want) -> Reader:
        def reader(rows: Array, visit: Visit | None) -> Any:
            columns: dict[str, Any] = {}
            for field in self.by_field:
                if not want.only or field in want.only:
                    columns[field] = Column(self._values(field, rows, want), rows, as_list=True)
            for name, column in self.others.items():
                taken = take_rows(column, rows, copy=True)
                as_numbers = (
                    want.form == "samples" and type(taken) is np.ndarray and taken.ndim == 1
                )
                columns[name] = Column(taken.tolist()) if as_numbers else taken
            return convert(columns, want.form)

        return reader
