"""JSON Lines, and files that hold one JSON array.

Lines are cut out ahead of use, and parsed only when a batch is read. So the workers share that
work, and a bad line fails only its own row.
"""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Hashable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import Failure, attempt
from jax_dataloader._formats.format import (
    ROW_BYTES,
    Entry,
    Format,
    in_lists,
    rows_of_run,
    runs_of,
)
from jax_dataloader._formats.json_array import MoreLines, Nesting, element_runs, elements
from jax_dataloader._formats.partitions import partitions_of
from jax_dataloader._formats.text import lines_of
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.held import Items
from jax_dataloader._storage.storage import File

_DEEPEST = 200  # levels of nesting in a row; walking many more would exhaust Python's stack
_LINE_BYTES = 128  # that Python takes to hold a line, besides its text
_BLANK_LINES = 1_000_000  # in a file, besides a hundred for each row


# A text of JSON, its file, its line, and the fields that its folders give.
_Line: TypeAlias = tuple[bytes, str, int, dict[str, Any]]


class _Lines(Items):
    def __init__(
        self, items: list[_Line], fields: tuple[str, ...] | None, defaults: dict[str, Any] | None
    ) -> None:
        super().__init__(items, lists="values")
        self.traits = replace(self.traits, rereadable=False)
        self.fields = fields
        self.defaults = defaults

    @property
    def kind(self) -> Hashable:
        return _Lines, self.fields, id(self.defaults)

    def held_bytes(self) -> int:
        return sum(len(text) + _LINE_BYTES for text, *_ in self.items)

    def samples(self, rows: Array, want: Want) -> list[Any]:
        lines = [self.items[i] for i in rows.tolist()]
        found = [_row(*line) for line in lines]
        if self.defaults:
            found = [_with_defaults(self.defaults, *each) for each in zip(found, lines)]
        if self.fields:
            found = [_pick(self.fields, *each) for each in zip(found, lines)]
        return found


def _row(text: bytes, url: str, number: int, of_folders: dict[str, Any]) -> Any:
    row = _parse(text, url, number)
    if of_folders and isinstance(row, dict):
        return row | {name: value for name, value in of_folders.items() if name not in row}
    return row


def _with_defaults(defaults: dict[str, Any], row: object, line: _Line) -> dict[str, Any]:
    if not isinstance(row, dict):
        _, url, number, _ = line
        raise ValueError(
            f"Cannot read line {number} of {url}: it holds a {type(row).__name__}, but defaults is "
            "for the fields of objects. Omit defaults."
        )
    return row | {name: deepcopy(value) for name, value in defaults.items() if name not in row}


def _pick(fields: tuple[str, ...], row: object, line: _Line) -> dict[str, Any]:
    _, url, number, _ = line
    known = row if isinstance(row, dict) else {}
    if missing := [name for name in fields if name not in known]:
        raise ValueError(
            f"Cannot read line {number} of {url}: it has no field {missing[0]!r}. Its fields are "
            f"{list(known)}. Name only fields that all rows have, pass defaults={{{missing[0]!r}: None}}, "
            "or pass the loader on_error='skip'."
        )
    return {name: known[name] for name in fields}


def _is_json(text: bytes) -> bool:
    return type(attempt(json.loads, text)) is not Failure


def _parse(text: bytes, url: str, number: int) -> Any:
    try:
        many = len(text) > 2 * _DEEPEST and text.count(b"[") + text.count(b"{") > _DEEPEST
        if many and Nesting().feed(text)[0].max() > _DEEPEST:
            raise ValueError(f"it is nested more than {_DEEPEST} deep")
        return json.loads(text.decode())
    except UnicodeDecodeError as error:
        line = text.count(b"\n", 0, error.start)
        cause = "it is not UTF-8. Save the file as UTF-8"
    except json.JSONDecodeError as error:
        line = min(error.lineno - 1, text.rstrip().count(b"\n"))
        cause = (
            f"{error.msg} at column {error.colno}. A file must hold one JSON value on each line, "
            "or one array or object"
        )
    except (ValueError, RecursionError) as error:
        line = 0
        cause = str(error)
    raise ValueError(f"Cannot read line {number + line} of {url}: {cause}.")


class Json(Format):
    """An entry's `layout` is "lines", "array" or "object". Lines have `gaps`: each row that follows
    blank lines with its line number, or `None` if there are many."""

    suffixes = ("jsonl", "ndjson", "json")
    compressible = reads_to_count = True
    options = ("columns", "defaults", "max_row_bytes")

    def __init__(
        self,
        columns: list[str] | None = None,
        max_row_bytes: int = ROW_BYTES,
        defaults: dict[str, Any] | None = None,
    ) -> None:
        self.defaults = defaults
        self.fields = columns and tuple(columns) or None
        self.limit = max_row_bytes
        self.partitions: dict[str, dict[str, Any]] = {}
        self.identity = f"json texts, rows up to {max_row_bytes} bytes"

    def _lines(
        self, file: File, offset: int = 0, number: int = 1, stop: int | None = None
    ) -> Iterator[tuple[bytes, int, int]]:
        "Each line that isn't blank and starts before `stop`, with its offset and number."
        last = number + _BLANK_LINES + 100 * number
        with file.open(offset, stop) as stream:
            for line in iter(partial(stream.readline, self.limit + 2), b""):
                text = line.removeprefix(codecs.BOM_UTF8)  # joined files have it on any line
                if len(line) > self.limit and len(line.rstrip(b"\r\n")) > self.limit:
                    raise ValueError(
                        f"line {number} is longer than max_row_bytes={self.limit}. Raise that, if "
                        "the file is as it should be."
                    )
                if text and not text.isspace():
                    last += 101
                    yield text, offset, number
                elif number > last:
                    raise ValueError(f"it has over {_BLANK_LINES:,} blank lines. Remove them.")
                offset = offset + len(line)
                number = number + 1
                if stop is not None and offset >= stop:
                    return

    def holds_lines(self, file: File) -> bool:
        "Whether a line that is a whole JSON value is followed by another line."
        lines = [text for text, _, _ in islice(self._lines(file), 2)]
        return len(lines) == 2 and _is_json(lines[0])

    def _count_array(self, file: File, head: bytes) -> Entry | None:
        "`None` if the file holds lines after all."
        of_objects = re.match(rb"\[\s*\{", head)
        if file.suffix != "json" and not (of_objects or re.match(rb"\[\s*\n", head)):
            return None  # a lone line of tokens is a row
        try:
            with file.open() as stream:
                runs = [
                    (len(ends), b"\n" in text) for text, ends, _ in element_runs(stream, self.limit)
                ]
        except MoreLines:
            return None
        except ValueError:
            if file.suffix != "json" and re.match(rb".*\n\[", head):  # only its first line is bad
                return None
            raise
        lone = file.suffix != "json" and not any(broken for _, broken in runs)
        return {"counts": [sum(count for count, _ in runs)], "layout": "array", "lone": lone}

    def _object(self, file: File) -> bytes:
        with file.open() as stream:
            blocks = islice(iter(partial(stream.read, 1 << 20), b""), (self.limit >> 20) + 1)
            if len(text := b"".join(blocks)) > self.limit:
                raise ValueError(f"its one object is longer than max_row_bytes={self.limit}.")
        return text.removeprefix(codecs.BOM_UTF8)

    def _count_lines(self, file: File) -> Entry:
        gaps: list[tuple[int, int]] = []

        def starts() -> Iterator[tuple[int, int]]:
            expected = 1
            for row, (_, offset, number) in enumerate(self._lines(file)):
                if number != expected and len(gaps) <= 256:
                    gaps.append((row, number))
                expected = number + 1
                yield offset, number

        entry = runs_of(starts(), 256, bool(file.compression))
        return {**entry, "layout": "lines", "gaps": gaps if len(gaps) <= 256 else None}

    def _layout(self, file: File) -> tuple[Entry | None, bool]:
        "The entry of a file that holds one array or object, and whether it starts with an array."
        with file.open(0, 64 << 10) as stream:
            head = stream.read(64 << 10).removeprefix(codecs.BOM_UTF8).lstrip()
        first, _, rest = head.partition(b"\n")
        if head.startswith(b"["):
            return self._count_array(file, head), True
        # The first line of an indented object is no JSON, and the second starts no row.
        if head.startswith(b"{") and rest.strip() and not _is_json(first):
            second = next(line for line in rest.splitlines() if line.strip())
            if not (second.startswith(b"{") and first.strip() != b"{"):
                _parse(self._object(file), file.url, 1)
                return {"counts": [1], "layout": "object"}, False
        return None, False

    def count(self, file: File) -> Entry:
        entry, of_arrays = self._layout(file)
        return entry or {**self._count_lines(file), "of arrays": of_arrays}

    def check_files(self, files: list[File]) -> None:
        super().check_files(files)
        self.partitions = partitions_of(files)

    def is_text(self, file: File) -> bool:
        return file.suffix != "json" and not file.compression

    def stream(self, file: File, part: range, skip: int, size: int) -> Iterator[Source]:
        "Only a file that is named .json may hold one array or object."
        if file.suffix == "json" and (entry := self._layout(file)[0]):
            return self.scan(file, entry, 0, skip, size)
        start, stop = lines_of(file, part, self.limit)
        if start == stop:
            return iter(())
        url = f"{file.url} after its byte {start:,}" if start else file.url
        texts = ((text, url, number) for text, _, number in self._lines(file, start, 1, stop))
        return self._sources(file, islice(texts, skip, None), size)

    def _sources(self, file: File, texts: Iterator[Any], size: int) -> Iterator[Source]:
        of_folders = {name: values[file.path] for name, values in self.partitions.items()}
        lines = ((*text, of_folders) for text in texts)
        return (_Lines(some, self.fields, self.defaults) for some in in_lists(lines, size))

    def may_be_empty(self, file: File) -> bool:
        return not file.compression

    def agree(self, files: list[File], entries: list[Entry]) -> None:
        "Beside files whose lines are arrays, such as chats, a file of one such line has one row."
        if any(entry.get("of arrays") for entry in entries):
            for entry in entries:
                if entry.get("lone"):
                    entry.update(counts=[1], layout="object")

    def name_row(self, entry: Entry, row: int) -> str:
        if entry.get("gaps") is None:
            return f"row {row}"
        first, line = max(gap for gap in [[0, 1], *entry["gaps"]] if gap[0] <= row)
        return f"row {row} on line {line + row - first}"

    def _texts(self, file: File, entry: Entry, chunk: int) -> Iterator[tuple[bytes, str, int]]:
        url = file.url
        if entry["layout"] == "object":
            yield self._object(file), url, 1
        elif entry["layout"] == "array":
            with file.open() as stream:
                yield from ((text, url, line) for text, line in elements(stream, self.limit))
        else:
            start, *following = entry["starts"][chunk : chunk + 2]
            offset, number = (0, 1) if file.compression else start
            lines = self._lines(file, offset, number, following[0][0] if following else None)
            yield from ((text, url, number) for text, _, number in lines)

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        rows = rows_of_run(self._texts(file, entry, chunk), entry, chunk, skip)
        return self._sources(file, rows, size)
