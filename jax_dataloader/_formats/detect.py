"""Which of the listed files hold the data, and which format reads them?"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, cast

from jax_dataloader._base.checks import check_choice
from jax_dataloader._formats.array_record import ArrayRecord
from jax_dataloader._formats.csv.reader import Csv
from jax_dataloader._formats.format import Format
from jax_dataloader._formats.ipc import Ipc
from jax_dataloader._formats.jsonl import Json
from jax_dataloader._formats.npy import Npy
from jax_dataloader._formats.parquet import Parquet
from jax_dataloader._formats.saves.reader import Saved
from jax_dataloader._formats.tar import Tar
from jax_dataloader._formats.text import Lines
from jax_dataloader._formats.tfrecord import TFRecord
from jax_dataloader._storage.listing import DOCUMENTS, Listing
from jax_dataloader._storage.storage import File

_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)(\.(md|txt|rst))?", re.IGNORECASE)
FORMATS: list[type[Format]] = [
    Parquet,
    Saved,
    Ipc,
    Json,
    Tar,
    Npy,
    TFRecord,
    ArrayRecord,
    Csv,
    Lines,
]


def format_of(file: File) -> type[Format] | None:
    return next((kind for kind in FORMATS if kind.claims(file)), None)


def named_format(name: object) -> type[Format]:
    kinds = {suffix: kind for kind in FORMATS for suffix in kind.suffixes}
    return kinds[
        check_choice(
            "format", name.removeprefix(".") if isinstance(name, str) else name, tuple(kinds)
        )
    ]


def data_files(listing: Listing, given: type[Format] | None) -> list[File]:
    "Those of the files that are of the `given` format; or else of a known one that doesn't yield to another."
    found = listing.files
    Saved.check_listing(listing)  # an unfinished save may have no files yet
    if zarr := next((file for file in found if file.name == "zarr.json"), None):
        raise ValueError(
            f"{zarr.url} describes Zarr data. Open that with zarr.open, and pass the loader the "
            "array or group."
        )
    if given is Lines:
        return without_readme(listing)
    if given:
        named = [file for file in found if given.claims(file) or not file.suffix]
        others = [file for file in found if file.suffix not in (*DOCUMENTS, "json")]
        return (named or others or found) if listing.of == "folder" else found
    known = list(filter(format_of, found))
    others = [file for file in known if not cast("type[Format]", format_of(file)).last_resort]
    if known and len(others) < len(known):
        tables = [file for file in known if cast("type[Format]", format_of(file)).last_resort]
        return tables if _only_describe(others) else data_files(Listing(others, listing.of), None)
    if not known:
        raise ValueError(
            f"{found[0].url} is not of a known format: "
            f"{', '.join(suffix for kind in FORMATS for suffix in kind.suffixes)}. Pass a glob of "
            "such files, their format=, or a function as read=. For lines of text, pass format='lines'; "
            "for .bin files of tokens, use jdl.TokenDataset."
        )
    yielding = {file: None for file in known if cast("type[Format]", format_of(file)).yields}
    if yielding and (firm := [file for file in known if file not in yielding]):
        small = all(file.suffix == "json" and file.size < 16 << 20 for file in firm)
        rows = {file: sum(Json().explained(Json().count, file)["counts"]) for file in firm if small}
        return list(yielding) if small and _described(found, rows) else firm
    return known


def _only_describe(files: list[File]) -> bool:
    "Whether these are no data, but single JSON objects such as a dataset's card."
    if any(file.suffix != "json" or file.size > 16 << 20 for file in files):
        return False
    return all(sum(Json().explained(Json().count, file)["counts"]) <= 1 for file in files)


def without_readme(listing: Listing) -> list[File]:
    "The files for a user's `read` function, whose data may be text of any suffix."
    if listing.of != "folder":
        return listing.files
    data = [file for file in listing.files if not _ABOUT_THE_DATA.fullmatch(file.name)]
    return data or listing.files


def choose_format(files: list[File], given: type[Format] | None, options: dict[str, Any]) -> Format:
    "The format of all the files, with the `options` that the user has given."
    examples = {given or cast("type[Format]", format_of(file)): file for file in files}
    (kind, example), *others = examples.items()
    if others:
        raise ValueError(
            f"The files are of several formats, as in {[file.url for file in examples.values()]}. "
            f"Pass a glob that matches one of them, such as '*.{example.suffix}'."
        )
    if unused := options.keys() - set(kind.options):
        name = min(unused)
        takers = ", ".join(each.suffixes[0] for each in FORMATS if name in each.options)
        hint = " Choose the fields of other rows with map." if name == "columns" else ""
        raise ValueError(f"{name} is for files of these formats: {takers}. Omit it.{hint}")
    return kind(**options)


def _described(found: list[File], rows: Mapping[File, int]) -> File | None:
    """A shard of another format, if the only data is a few JSON objects beside such shards. Files of
    the same names are no shards: images lie so beside their captions."""
    data = [file for file in found if file in rows]
    if not data or any(file.suffix != "json" or rows[file] > 1 for file in data):
        return None
    stems = {file.path.rpartition(".")[0] for file in data}
    shards = [
        file
        for file in found
        if file not in rows
        and (file.suffix not in DOCUMENTS or re.search(r"\d\d$", file.name))
        and file.path.rpartition(".")[0] not in stems
    ]
    return shards[0] if len(data) <= 4 * len(shards) else None


def refuse_metadata(found: list[File], rows: Mapping[File, int]) -> None:
    if shard := _described(found, rows):
        metadata = next(file for file in found if file in rows)
        raise ValueError(
            f"{metadata.url} seems only to describe shards such as {shard.url}, whose format is "
            "not known. Pass a glob of the shards with format= or read=, or to read the JSON "
            "itself, a glob such as '*.json'."
        )
