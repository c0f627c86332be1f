"""The format in which each text file is one row."""

from __future__ import annotations

from collections.abc import Iterator

from jax_dataloader._formats.format import ROW_BYTES, Entry, Format
from jax_dataloader._formats.text import as_text, read_bytes
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.held import Items
from jax_dataloader._storage.storage import File


class Documents(Format):
    suffixes = ("text",)
    compressible = True
    options = ("max_row_bytes",)
    identity = "text"

    def __init__(self, max_row_bytes: int = ROW_BYTES) -> None:
        self.limit = max_row_bytes

    @classmethod
    def claims(cls, file: File) -> bool:
        return False  # a row could as well be a line, so this format must be asked for

    def can_cut(self, file: File) -> bool:
        return False

    def name_row(self, entry: Entry, row: int) -> str:
        return ""

    def count(self, file: File) -> Entry:
        return {"counts": [1]}

    def _text(self, file: File) -> str:
        data = bytearray()
        for piece in read_bytes(file, 0, None):
            data += piece
            if len(data) > self.limit:
                raise ValueError(
                    f"it is longer than max_row_bytes={self.limit}. Raise that, or for a row for "
                    "each line, pass format='lines'."
                )
        return as_text(bytes(data), 1, "Save the file as UTF-8.").removeprefix("\ufeff")

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        if not skip:
            yield Items([{"text": self._text(file)}], lists="values")

    def stream(self, file: File, part: range, skip: int, size: int) -> Iterator[Source]:
        return self.scan(file, {}, 0, skip, size)
