"""What TFRecord and ArrayRecord share: a row is some bytes, and shards are numbered."""

from __future__ import annotations

import itertools
import posixpath
import re

from jax_dataloader._columns.columns import Column
from jax_dataloader._formats.format import IN_COLUMNS, Entry, Format
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.held import Columns
from jax_dataloader._storage.listing import Listing
from jax_dataloader._storage.storage import File

_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+).*)")


def held_records(records: list[bytes]) -> Source:
    return Columns(Column(records, as_list=True), len(records))


class Records(Format):
    traits = IN_COLUMNS

    @classmethod
    def claims(cls, file: File) -> bool:
        gz = r"(\.gz|\.gzip|\.zz|\.zlib)?" if cls.compressible else ""
        return bool(
            re.search(rf"\.({'|'.join(cls.suffixes)}){gz}(-\d+-of-\d+)?{gz}$", file.name.lower())
        )

    @classmethod
    def check_listing(cls, listing: Listing) -> None:
        if listing.of == "folder":
            cls._refuse_tfds(listing.files)
            cls._check_no_shard_is_missing(listing.files)

    @classmethod
    def _refuse_tfds(cls, files: list[File]) -> None:
        paths = {file.path for file in files}
        for file in filter(cls.claims, files):
            folder = posixpath.dirname(file.path)
            if {f"{folder}/dataset_info.json", f"{folder}/features.json"} <= paths:
                raise ValueError(
                    f"{file.url} is a shard of a TFDS folder, whose splits would be mixed. Open it "
                    "with jdl.TFDSDataset(path, split)."
                )

    @classmethod
    def _check_no_shard_is_missing(cls, files: list[File]) -> None:
        sets = dict[tuple[str, str, int], set[int]]()
        for file in files:
            if (cls.claims(file) or not file.suffix) and (found := _SHARD.fullmatch(file.url)):
                before, number, after, total = found.groups()
                sets.setdefault((before, after, int(total)), set()).add(int(number))
        for (before, after, count), numbers in sets.items():
            if len(numbers) < count:
                first = 1 if count in numbers else 0  # some writers number from 1
                missing = next(n for n in itertools.count(first) if n not in numbers)
                raise FileNotFoundError(
                    f"The shard {before}{missing:05}{after} is missing. Copy it there, or to read "
                    "only the others, pass a glob of them."
                )

    def of_length(self, file: File, rows: int) -> Entry:
        "The entry of a file whose number of rows is known, without reading it."
        raise NotImplementedError
