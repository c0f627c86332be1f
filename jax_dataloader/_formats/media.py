"""One file for each row, under a folder for each class."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from typing import Any, TypeAlias, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._base.threads import in_threads
from jax_dataloader._columns.columns import Column, convert
from jax_dataloader._formats.format import Format
from jax_dataloader._sources.base import Reader, Source, Want
from jax_dataloader._sources.traits import Files, Traits
from jax_dataloader._storage.clients import REQUESTS
from jax_dataloader._storage.listing import Info, describe_all, walk
from jax_dataloader._storage.storage import File, Store

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".ppm",
    ".bmp",
    ".pgm",
    ".tif",
    ".tiff",
    ".webp",
    ".jfif",
    ".gif",
    ".avif",
)
_HIDDEN = (".", "__MACOSX")
Images: TypeAlias = "list[str] | list[File]"  # a million local files take less memory as bare paths


def _images(store: Store, found: Iterable[tuple[str, Info]]) -> Images:
    if store.local:
        return sorted([path for path, _ in found if path.lower().endswith(_SUFFIXES)])
    images = {path: info for path, info in found if path.lower().endswith(_SUFFIXES)}
    return describe_all(store, sorted(images.items()))


def list_images(store: Store) -> tuple[dict[str, Images], Images]:
    "The images under each subfolder of a store's root, by its name, and those beside the subfolders."
    if not store.is_folder(store.root):
        raise FileNotFoundError(
            f"There is no folder {without_secrets(store.address(store.root))!r}."
        )
    top = list(walk(store, store.root, _HIDDEN, 1))
    folders = {path.split("/")[-2]: path for path, _ in top if path.endswith("/")}

    if not (store.client.lists_trees and folders):
        found = {
            name: _images(store, walk(store, folders[name], _HIDDEN)) for name in sorted(folders)
        }
        return found, _images(store, top)
    # One listing of the whole tree, in place of one for each class.
    groups: dict[str, list[tuple[str, Info]]] = {name: [] for name in sorted(folders)}
    for path, info in walk(store, store.root, _HIDDEN):
        name, slash, _ = path[len(store.root.rstrip("/")) + 1 :].partition("/")
        if slash:
            groups.setdefault(name, []).append((path, info))
    return {name: _images(store, group) for name, group in groups.items()}, _images(store, top)


def _read_local(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _read_remote(file: File) -> bytes:
    return Format().explained(lambda file: file.read(0, file.size), file)


class ImageFiles(Source):
    "Rows with an image's bytes and, if there are `labels`, its label."

    def __init__(self, store: Store, groups: list[Images], labels: Array | None) -> None:
        self.images: list[Any] = [image for group in groups for image in group]
        self.local, self.labels, self.size = store.local, labels, len(self.images)
        digest = hashlib.sha256()
        root = store.root.rstrip("/")
        for group in groups:  # by relative paths, so that the data may move
            paths = cast("list[str]", group if self.local else [cast(File, f).path for f in group])
            digest.update(os.fsencode("\n".join(["", *paths]).replace(f"\n{root}", "\n")))
        self.root = root
        self.traits = Traits(files=Files(digest.hexdigest()[:16]))

    def urls(self) -> list[str]:
        return self.images.copy() if self.local else [file.url for file in self.images]

    def where(self, row: int) -> tuple[str, str]:
        return self.images[row] if self.local else self.images[row].url, ""

    def file_names(self, rows: Array, relative: bool) -> Array:
        images = [self.images[row] for row in rows.tolist()]
        if self.local:
            return np.array(
                [path[len(self.root) + 1 :] if relative else path for path in images], object
            )
        return np.array([file.relative if relative else file.key for file in images], object)

    def reader(self, want: Want) -> Reader:
        def reader(rows: Array, visit: Visit | None) -> Any:
            images = [self.images[row] for row in rows.tolist()]
            columns = dict[str, Any]()
            if not want.only or "image" in want.only:
                data: Iterable[bytes]
                if self.local:
                    data = map(_read_local, images)
                else:
                    data = in_threads(_read_remote, images, REQUESTS, "jdl-fetch")
                columns["image"] = Column(list(data), rows, as_list=True)
            if self.labels is not None:
                labels = self.labels.take(rows)
                columns["label"] = Column(labels.tolist()) if want.form == "samples" else labels
            return convert(columns, want.form)

        return reader
