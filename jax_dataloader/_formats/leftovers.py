"""A writer that is run again with another number of shards leaves the old ones in its folder."""

from __future__ import annotations

import json
import posixpath
import re

from jax_dataloader._storage.listing import Listing
from jax_dataloader._storage.storage import File

_SHARD = re.compile(r"(.*[-_.])\d+-of-(\d+)[^./]*([^/]*)")


def _saved_shards(state: File) -> set[str] | None:
    "The paths that Hugging Face's `save_to_disk` has put down, if the file is of its making."
    text = state.read(0, state.size)
    try:
        names = [each["filename"] for each in json.loads(text)["_data_files"]]
    except (ValueError, TypeError, KeyError):
        return None
    return {posixpath.join(posixpath.dirname(state.path), name) for name in names}


def of_latest_saves(files: list[File], listing: Listing) -> list[File]:
    "In a folder that Hugging Face has saved, the Arrow files are those that `state.json` names."
    arrow = {file.path for file in files if file.suffix == "arrow"}
    by_folder: dict[str, set[str]] = {}
    for path in arrow:
        by_folder.setdefault(posixpath.dirname(path), set()).add(path)
    listed = {file.path for file in listing.files}
    stale: set[str] = set()
    for state in listing.files:
        beside = state.name == "state.json" and by_folder.get(posixpath.dirname(state.path))
        if not beside or not (saved := _saved_shards(state)):
            continue
        if missing := saved - listed:
            raise FileNotFoundError(
                f"{state.url} names the shard {posixpath.basename(min(missing))}, which is missing. "
                "Copy it there, or to read only the others, pass a glob such as '*.arrow'."
            )
        stale |= beside - saved
    return [file for file in files if file.path not in stale]


def refuse_two_series(files: list[File]) -> None:
    "Such as `data-00000-of-00002.arrow` and `data-00000-of-00003.arrow`."
    firsts: dict[tuple[str, str], tuple[str, File]] = {}
    for file in files:
        if "-of-" not in file.path or not (found := _SHARD.fullmatch(file.url)):
            continue
        before, total, suffixes = found.groups()
        first_total, first = firsts.setdefault((before, suffixes), (total, file))
        if total != first_total:
            raise ValueError(
                f"{first.url} and {file.name} are shards of two series, and one may be left from "
                f"an earlier run. Remove that, or pass a glob such as '*-of-{first_total}*'. To read "
                "both, pass a list of such globs."
            )
