"""A writer that is run again with another number of shards leaves the old ones in its folder."""

from __future__ import annotations

import json
import posixpath

from jax_dataloader._storage.listing import Listing
from jax_dataloader._storage.storage import File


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
