"""One pass of a loader, cut into files."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from jax_dataloader._base.checks import require
from jax_dataloader._formats.saved_filler import encode_filler
from jax_dataloader._formats.saves.encode import Encode, Encoded
from jax_dataloader._formats.saves.folder import Folder
from jax_dataloader._formats.saves.layout import Layout, part_name
from jax_dataloader._formats.saves.origin import check_versions, file_versions, say_nothing_to_do
from jax_dataloader._formats.saves.part import check_widening, large_integers, merged, write_part
from jax_dataloader._loader.base import BaseDataLoader
from jax_dataloader._loader.datasets import Chain
from jax_dataloader._loader.opener import Opener
from jax_dataloader._storage.arguments import Storage
from jax_dataloader._storage.storage import Store
from jax_dataloader._streams.base import Stream

_FILE_BYTES = 256 << 20
_READ_BYTES = 4 << 20
_FEW_ROWS = 32
_Rows: TypeAlias = "tuple[dict[str, Any], Encoded]"  # with the loader's state before it


def _batch_size(dataset: object, stream: Stream, folder: Folder, on_error: str) -> int:
    "It follows from the rows alone, since what a batched function draws depends on it."
    earlier = folder.header(0) if folder.parts else {}
    if "batch_size" in earlier:
        return int(earlier["batch_size"])
    if not stream.traits.counted:  # a look would cost a whole block, or use up a user's stream
        return 64 if earlier else _FEW_ROWS
    examples = stream.traits.examples
    # Unless the rows lie ready, later ones may be much larger than the first. The first release
    # didn't allow for that, and kept no record of its size.
    if earlier or (examples and examples.traits.pure and examples.row_bytes < 4096):
        return _fitting_rows(dataset, on_error)
    return min(_fitting_rows(dataset, on_error), _FEW_ROWS)


class _InSmallBlocks(Chain):
    "A dataset whose filters take few rows at a time, as they may be large."

    def __init__(self, dataset: object) -> None:
        self.dataset = dataset

    def _open(self, opener: Opener) -> Stream:
        return opener.within(block_rows=_FEW_ROWS).stream(self.dataset)


def _fitting_rows(dataset: object, on_error: str) -> int:
    with warnings.catch_warnings(action="ignore"):  # the pass itself will give them
        probe = next(
            iter(BaseDataLoader(dataset, 8, num_workers=0, collate_fn=Encode(), on_error=on_error)),
            None,
        )
    if probe is None:
        return 1
    fitting = _READ_BYTES * len(probe.batch) // max(probe.batch.nbytes, 1)
    rows = min(max(fitting, 1), 1024)
    return 1 << (rows.bit_length() - 1)


def _batches(loader: BaseDataLoader) -> Iterator[_Rows]:
    state = loader.state_dict()
    for rows in loader:
        yield state, rows
        state = loader.state_dict()


def _changed(folder: Folder, cause: str) -> ValueError:
    return ValueError(f"Cannot resume the save in {folder.url}: {cause} Save to a new folder.")


class _Writer:
    "Cuts rows into files. A `start` is a state, the rows to skip of the batch after it, and that batch's checksum."

    def __init__(
        self, folder: Folder, limit: int | None, facts: dict[str, Any], start: object
    ) -> None:
        self.folder = folder
        self.limit = limit
        self.facts = facts
        self.start = start
        self.number = folder.parts
        self.pieces = list[Encoded]()
        self.rows = 0
        self.bytes = 0
        self.layouts = [Layout.from_json(folder.header(self.number - 1))] if self.number else []

        self.large = set(folder.header(self.number - 1).get("large", ()) if self.number else ())

    def flush(self, following: object) -> None:
        "Write the rows that are held. Without a `following` start, the file is the last."
        if following:
            self.folder.note_starts({self.number: self.start, self.number + 1: following})
        facts = {"last": not following, "large": sorted(self.large), **self.facts}
        self.folder.write(part_name(self.number), lambda file: write_part(file, self.pieces, facts))
        self.number += 1
        self.start = following
        self.pieces = []
        self.rows = self.bytes = 0

    def add(self, state: dict[str, Any], rows: Encoded, skip: int) -> None:
        self.layouts = [merged([*self.layouts, rows.layout])]  # refuses now what couldn't be read
        self.large |= large_integers(rows)
        check_widening(self.layouts[0], self.large)
        while skip < len(rows.batch):
            full = self.rows == self.limit if self.limit else self.bytes >= _FILE_BYTES
            if full:
                self.flush({"state": state, "skip": skip, "checksum": rows.checksum()})
            piece = rows.batch.slice(skip, self.limit and self.limit - self.rows)
            self.pieces.append(Encoded(piece, rows.layout))
            self.rows += len(piece)
            self.bytes += piece.nbytes
            skip += len(piece)


def _begin(loader: BaseDataLoader, folder: Folder, done: bool) -> tuple[Iterator[_Rows], int, Any]:
    "The batches still to write, the checksum of the first rows, and the next file's start."
    start = folder.next_start() if folder.parts and not done else None
    if start:
        try:
            loader.load_state_dict(start["state"])
        except ValueError as error:
            raise _changed(folder, f"the dataset has changed. {error}") from error
    batches = _batches(loader)
    first = list(itertools.islice(batches, 1))
    checksum = first[0][1].checksum() if first else 0
    first_rows = folder.header(0)["first_rows"] if folder.parts else checksum
    if checksum != (start["checksum"] if start else first_rows):
        raise _changed(folder, "the dataset gives other rows than were saved.")
    return itertools.chain(first, batches), first_rows, start


def _made_from(opener: Opener) -> list[list[Any]]:
    "The rows of each input, if they are known, and a digest of its files."
    indexed = [[source.size, source.traits.files.digest] for source in opener.registry.inputs]
    return indexed + [[stream.size, ""] for stream in opener.registry.streams]


def _check_inputs(folder: Folder, made_from: list[list[Any]]) -> None:
    saved = folder.header(0).get("made_from", made_from)  # the first release kept no record
    before, now = ([rows for rows, _ in each] for each in (saved, made_from))
    if before != now:
        raise _changed(folder, f"it was made from {before[0]} rows, but there are now {now[0]}.")
    if saved != made_from:
        raise _changed(folder, "it was made from other files.")


def _check_rows(folder: Folder, found: int | None) -> None:
    "Of a finished save."
    if found not in (None, saved := folder.rows()):
        raise _changed(folder, f"it has {saved:,} rows, but the dataset has {found:,}.")


def _write(
    folder: Folder, writer: _Writer, batches: Iterator[_Rows], skip: int, total: int | None
) -> None:
    progress = require("tqdm", "files").tqdm
    with progress(None, "Saving", total, initial=folder.rows(), unit="row") as bar:
        for state, rows in batches:
            writer.add(state, rows, skip)
            bar.update(len(rows.batch) - skip)
            skip = 0
        writer.flush(None)


def _end_finished(folder: Folder, batches: Iterator[_Rows], made_from: list[list[Any]]) -> None:
    "A save that has its last file may have been stopped before it removed its marker."
    if any(rows is None for rows, _ in made_from):
        _check_rows(folder, sum(len(rows.batch) for _, rows in batches))
    if folder.marked:
        with folder.claimed():
            folder.finish()
    else:
        say_nothing_to_do(folder)


def save(
    dataset: object,
    path: str | os.PathLike[str],
    reading: dict[str, Any],  # Arguments of the loader
    limit: int | None,
    resume: bool,
    storage_options: Mapping[str, object] | None,
) -> None:
    require("pyarrow", "files")
    storage = Storage(storage_options)
    store = Store(path, storage)
    storage.check_needed(not store.local)
    folder = Folder(store, resume)
    opener = Opener()
    stream = opener.stream(dataset)
    if stream.traits.endless:
        raise ValueError(
            "An endless dataset can't be saved. Save it before repeat, or each source of a mixture."
        )
    size = _batch_size(dataset, stream, folder, reading["on_error"])
    total = stream.size if reading["on_error"] == "raise" and stream.traits.counted else None
    made_from = _made_from(opener)
    versions = file_versions(opener.registry.inputs)
    if size == _FEW_ROWS and not stream.traits.counted:
        dataset = _InSmallBlocks(dataset)
    build = partial(BaseDataLoader, dataset, size, collate_fn=Encode())
    if done := folder.has_last_file():
        _check_rows(folder, total)
    if folder.parts:
        _check_inputs(folder, made_from)
        check_versions(folder, versions)
        if not (done or opener.registry.streams):  # the first rows must be the same too
            _begin(build(on_error=reading["on_error"]), folder, True)
    with build(**reading) as loader:
        batches, first_rows, start = _begin(loader, folder, done)
        if done:
            _end_finished(folder, batches, made_from)
            return
        facts = {
            "first_rows": first_rows,
            "made_from": made_from,
            "versions": versions,
            "batch_size": size,
        }
        if filler := loader._current().plan.traits.filler:
            facts["filler"] = encode_filler(filler)
        with folder.claimed():
            writer = _Writer(folder, limit, facts, start)
            _write(folder, writer, batches, start["skip"] if start else 0, total)
            folder.finish()
