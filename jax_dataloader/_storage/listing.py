"""Find the files that a path, folder, glob or range of numbers names.

Folders and globs share one walk. It follows links, and a folder that can't be listed is an error.
fsspec's own walk does neither, which would lose rows.
"""

from __future__ import annotations

import math
import os
import posixpath
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from importlib import import_module
from itertools import chain, groupby
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from jax_dataloader._base.naming import numeric_key
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._base.threads import in_threads
from jax_dataloader._storage.arguments import Storage
from jax_dataloader._storage.clients import REQUESTS, Hub
from jax_dataloader._storage.lakes import Lakes
from jax_dataloader._storage.storage import File, Store

Info: TypeAlias = Mapping[str, Any] | None  # fsspec's description of a file, if listing gave one


class _Sieve(NamedTuple):
    "Sees each name that a walk meets."

    hidden: tuple[str, ...]
    lakes: Lakes | None

    def hides(self, folder: str, name: str, is_folder: bool) -> bool:
        "An underscore hides only a folder: a video's id, for one, may start with it."
        if self.lakes:
            self.lakes.notice(folder, name)
        return name.startswith(self.hidden) and (is_folder or not name.startswith("_"))


def _walk_local(
    folder: str, depth: float, sieve: _Sieve, above: tuple[str, ...] = ()
) -> Iterator[tuple[str, Info]]:
    real = os.path.realpath(folder)
    if real in above:  # a link that leads back up
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if sieve.hides(folder, entry.name, entry.is_dir()):
                continue
            if not entry.is_dir():
                yield entry.path, None
            elif depth > 1:
                yield from _walk_local(entry.path, depth - 1, sieve, (*above, real))
            else:
                yield f"{entry.path}/", None


def _walk_web(store: Store, folder: str, depth: float, sieve: _Sieve) -> Iterator[tuple[str, Info]]:
    "Follows the links of a server's index pages, as far as they lead down."
    for path in store.ask(partial(store.fs.ls, f"{folder}/", detail=False), folder):
        name = path.removeprefix(f"{folder}/").removeprefix("./")
        if not re.fullmatch(r"[^/?#]+/?", name) or name.startswith(".."):
            continue
        if sieve.hides(folder, name.rstrip("/"), name.endswith("/")):
            continue
        if name.endswith("/") and depth > 1:
            yield from _walk_web(store, f"{folder}/{name[:-1]}", depth - 1, sieve)
        else:
            yield f"{folder}/{name}", None


def _walk_by_levels(
    store: Store, folder: str, depth: float, sieve: _Sieve
) -> Iterator[tuple[str, Info]]:
    "Lists no deeper than is asked. With `maxdepth`, gcsfs lists it all, and others hide errors."

    def entries(path: str) -> list[Mapping[str, Any]]:
        listed = store.ask(partial(store.fs.ls, path, detail=True), path)
        return [info for info in listed if info["name"].strip("/") != path.strip("/")]

    folders = [folder]
    while folders:
        found = list(chain.from_iterable(in_threads(entries, folders, 16, "jdl-list")))
        folders = []
        depth -= 1
        for info in found:
            path = info["name"].rstrip("/")
            is_folder = info["type"] == "directory" or info["name"].endswith("/")
            if sieve.hides(*posixpath.split(path), is_folder):
                continue
            if not is_folder:
                yield path, info
            elif depth:
                folders.append(path)
            else:
                yield f"{path}/", None


def _walk_at_once(store: Store, folder: str, sieve: _Sieve) -> Iterator[tuple[str, Info]]:
    for path, info in store.ask(partial(store.fs.find, folder, detail=True), folder).items():
        *folders, name = path[len(folder) :].lstrip("/").split("/")
        if not name or info["type"] == "directory":  # an object that only marks a folder
            continue
        parent = folder
        for each in folders:
            if sieve.hides(parent, each, True):
                break
            parent = f"{parent}/{each}"
        else:
            if not sieve.hides(parent, name, False):
                yield path, info


def walk(
    store: Store,
    folder: str,
    hidden: tuple[str, ...],  # Names that start with one of these are passed over
    depth: float = math.inf,  # Folders at this depth are given themselves, ending with "/"
    lakes: Lakes | None = None,  # Is told of each name
) -> Iterator[tuple[str, Info]]:
    "The paths of the files under a folder, in no order."
    folder = folder.rstrip("/")
    sieve = _Sieve(hidden, lakes)
    if store.local:
        yield from _walk_local(folder or "/", depth, sieve)
    elif store.web:
        yield from _walk_web(store, folder, depth, sieve)
    elif depth == math.inf and store.client.lists_trees:
        yield from _walk_at_once(store, folder, sieve)
    else:
        yield from _walk_by_levels(store, folder, depth, sieve)


def describe_all(store: Store, found: Iterable[tuple[str, Info]]) -> list[File]:
    "The files at these paths. A remote store is asked about many at once."
    if store.local or (isinstance(found, list) and all(info for _, info in found)):
        return [store.file(*each) for each in found]
    return list(in_threads(lambda each: store.file(*each), found, REQUESTS, "jdl-list"))


_HIDDEN = (".", "_")
DOCUMENTS = ("", "md", "txt", "rst", "py", "r", "sh", "ipynb", "log", "yaml", "yml")  # suffixes


def _fixed_start(store: Store, pattern: str, wild: re.Pattern[str]) -> tuple[str, list[str]]:
    "The folder in which a pattern starts, and its parts from there on."
    parts = pattern.rstrip("/").split("/")
    for count, part in enumerate(parts[:-1]):
        # A folder that exists is taken literally, as a working directory with a `[` must be.
        if wild.search(part) and ("*" in part or not store.is_folder("/".join(parts[: count + 1]))):
            return "/".join(parts[:count]), parts[count:]
    return "/".join(parts[:-1]), parts[-1:]


def _glob(store: Store, pattern: str, lakes: Lakes) -> Iterator[tuple[str, Info]]:
    "What a pattern matches, with the files of the folders among that."
    wild = re.compile(r"[*\[]" if store.web else r"[*?\[]")
    root, rest = _fixed_start(store, pattern, wild)
    if not any(map(wild.search, rest)) or not store.is_folder(root or "/"):
        return
    # A glob that spells out a hidden name asks for it.
    hidden = () if any(part.startswith(_HIDDEN) for part in rest) else _HIDDEN
    matches = re.compile(import_module("fsspec.utils").glob_translate("/".join(rest))).match
    for path, info in walk(store, root, hidden, math.inf if "**" in rest else len(rest), lakes):
        names = path[len(root) :].strip("/").split("/")
        if any(matches("/".join(names[:count])) for count in range(len(names), 0, -1)):
            if path.endswith("/"):
                yield from walk(store, path, _HIDDEN, lakes=lakes)
            else:
                yield path, info


def _numbered(path: str) -> Iterator[str]:
    "The paths that ranges such as `{002..010}` stand for."
    if not (found := re.search(r"\{(\d+)\.\.(\d+)\}", path)):
        yield path
        return
    for number in range(int(found[1]), int(found[2]) + 1):
        yield from _numbered(path.replace(found[0], f"{number:0{len(found[1])}}", 1))


def _without_markers(files: list[File]) -> list[File]:
    "Leave out what writers put beside their data, such as `_SUCCESS` and `_metadata.json`."
    others = [file for file in files if not file.name.startswith("_")]
    # JSON describes data of another format, and data itself where its like has no underscore.
    json_is_data = all(file.suffix == "json" for file in others if file.suffix not in DOCUMENTS)

    def is_marker(file: File) -> bool:
        if not file.name.startswith("_"):
            return False
        return not file.suffix or (file.suffix == "json" and not json_is_data)

    return [file for file in files if not is_marker(file)]


class Listing(NamedTuple):
    "The files that one path names, sorted unless it is a range."

    files: list[File]
    of: Literal["file", "folder", "pattern"]


def list_files(store: Store) -> Listing:
    "The files that a store's `root` names."
    path = store.root
    surely_a_glob = "*" in without_secrets(path) and not store.local
    info = None if surely_a_glob else store.info(path)
    lakes = Lakes()
    if info and info["type"] == "directory":
        files = describe_all(store, sorted(dict(walk(store, path, _HIDDEN, lakes=lakes)).items()))
        lakes.refuse(store, files)
        return Listing(_without_markers(files), "folder")
    if info:
        return Listing([store.file(path, info)], "file")
    if next(_numbered(path), "") != path:
        return Listing(describe_all(store, ((each, None) for each in _numbered(path))), "pattern")
    if not re.search(r"[*?\[]", without_secrets(path)):
        missing = without_secrets(store.address(path))
        raise FileNotFoundError(f"There is no file or folder {missing!r}.")
    files = describe_all(store, sorted(dict(_glob(store, path, lakes)).items()))
    lakes.refuse(store, files)
    asks_for_markers = posixpath.basename(path).startswith("_")
    return Listing(files if asks_for_markers else _without_markers(files), "pattern")


def numeric_order(files: list[File]) -> list[int]:
    "Sorts the files of each path that the user gave. The paths themselves keep their order."
    of_each_path = groupby(range(len(files)), lambda i: id(files[i].store))
    return [
        i
        for _, each in of_each_path
        for i in sorted(each, key=lambda i: numeric_key(files[i].path))
    ]


def in_numeric_order(listings: list[Listing]) -> list[Listing]:
    if len(listings) > 1 and all(listing.of == "file" for listing in listings):
        raise ValueError("A list of files keeps its order. Sort it and omit order, or pass a glob.")
    return [Listing([files[i] for i in numeric_order(files)], of) for files, of in listings]


def _without_index(listing: Listing, index: Store) -> Listing:
    is_the_data = listing.of == "file" and listing.files[0].path == index.root
    if is_the_data or not index.root.endswith(".json"):
        raise ValueError(
            f"index must name a .json file that is not part of the data, but got {index.root!r}."
        )
    return Listing([file for file in listing.files if file.path != index.root], listing.of)


def _check_storage(files: list[File], storage: Storage, index: Store | None) -> None:
    storage.check_needed(not all(file.local for file in files) or bool(index and not index.local))
    if file := next((file for file in files if file.store.cache and not file.cache), None):
        warnings.warn(
            f"{file.url} will not be cached, as its store gives no time or tag that shows when it "
            "is replaced.",
            stacklevel=4,
        )


def list_paths(paths: object, storage: Storage, index: Store | None = None) -> list[Listing]:
    "The files that each of `paths` names, without the index."
    one = isinstance(paths, str | os.PathLike) or not np.iterable(paths)
    each: list[Any] = [paths] if one else list(cast("Iterable[Any]", paths))
    if not each:
        raise ValueError("paths is empty. Pass at least one file, folder or glob.")
    listings = []
    stores = [Store(path, storage) for path in each]
    threads = 1 if stores[0].local or isinstance(stores[0].client, Hub) else REQUESTS
    for path, listing in zip(each, in_threads(list_files, stores, threads, "jdl-list")):
        listings.append(_without_index(listing, index) if index else listing)
        if not listings[-1].files:
            raise FileNotFoundError(
                f"{without_secrets(os.fspath(path))!r} matches no file. Folders that start with '_' "
                "or '.' are passed over, unless a glob spells that out, as 'data/_*' does."
            )
    _check_storage([file for listing in listings for file in listing.files], storage, index)
    return listings
