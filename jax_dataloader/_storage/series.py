"""Refuse shards of two runs of a writer that lie side by side."""

from __future__ import annotations

import re

from jax_dataloader._storage.storage import File

_SHARD = re.compile(r"(.*[-_.])\d+-of-(\d+)[^./]*([^/]*)")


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
