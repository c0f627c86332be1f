"""Which of the listed files hold the data, and which format reads them?"""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any, cast

from jax_dataloader._base.checks import check_choice, check_names
from jax_dataloader._base.naming import common_folder
from jax_dataloader._base.threads import in_threads
from jax_dataloader._formats.array_record import ArrayRecord
from jax_dataloader._formats.csv.reader import Csv
from jax_dataloader._formats.documents import Documents
from jax_dataloader._formats.format import Format
from jax_dataloader._formats.ipc import Ipc
from jax_dataloader._formats.jsonl import Json
from jax_dataloader._formats.leftovers import of_latest_saves
from jax_dataloader._formats.npy import Npy
from jax_dataloader._formats.parquet import Parquet
from jax_dataloader._formats.records import Records
from jax_dataloader._formats.robot_folder import refuse_robot_folder
from jax_dataloader._formats.saves.reader import Saved
from jax_dataloader._formats.tar import Tar
from jax_dataloader._formats.text import Lines
from jax_dataloader._formats.tfrecord import TFRecord
from jax_dataloader._storage.listing import DOCUMENTS, Listing
from jax_dataloader._storage.split_words import SPLITS, whole_words
from jax_dataloader._storage.splits import NoSuchSplit, choose_split
from jax_dataloader._storage.storage import File, threads_for

_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)(\.(md|txt|rst|html|pdf))?", re.IGNORECASE)
_METADATA = re.compile(
    r"(dataset_infos?|dataset_dict|dataset-metadata|datapackage|croissant)\.json|requirements\.txt"
    r"|(CITATION|CHANGELOG|NOTICE|COPYING|(MD5|SHA1|SHA256)SUMS)(\.(md|txt|cff|bib))?"
)
# Hugging Face keeps the results of `map` as cache files beside a saved dataset.
_BESIDE_DATASET_INFO = re.compile(r"(state|features)\.json|cache-[0-9a-f]{16}.*\.arrow")
# The suffixes and values of `format=` that don't stand for the first suffix of their format.
_KINDS = {"json": "json", "tsv": "tsv", "text": "lines"}
_NO_SHARDS = ("json", "csv", "tsv", "npy", "lines")  # they often lie beside shards of another kind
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
    Documents,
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


def _kind_named(name: str) -> str:
    "The kind of files that a `format=` asks for."
    name = name.removeprefix(".")
    return _KINDS.get(name) or named_format(name).suffixes[0]


def _kind_of(file: File) -> str | None:
    "The `format=` that picks the file out of a mix, or `None` if it is of no known format."
    if file.suffix == "txt":
        return "lines"
    reader = format_of(file)
    return _KINDS.get(file.suffix, reader.suffixes[0]) if reader else None


def without_readme(listing: Listing) -> list[File]:
    "The files for a user's `read` function, whose data may be text of any suffix."
    if listing.of != "folder":
        return listing.files
    data = [file for file in listing.files if not _ABOUT_THE_DATA.fullmatch(file.name)]
    return data or listing.files


def _without_metadata(files: list[File]) -> list[File]:
    "Leave out the files that we know by name."
    described = {posixpath.dirname(f.path) for f in files if f.name == "dataset_info.json"}

    def is_metadata(file: File) -> bool:
        if _ABOUT_THE_DATA.fullmatch(file.name) or _METADATA.fullmatch(file.name):
            return True
        beside_info = posixpath.dirname(file.path) in described
        return beside_info and bool(_BESIDE_DATASET_INFO.fullmatch(file.name))

    return [file for file in files if not is_metadata(file)]


def _bytes_in(files: list[File]) -> int:
    return sum(file.size for file in files)


def _may_pass_over(others: list[File], data: list[File]) -> bool:
    "Whether they are smaller, and none continues the data, as `part-2.csv` does `part-1.parquet`."
    if not others:
        return True
    stems = {file.name.partition(".")[0] for file in data}
    series = {re.sub(r"\d+", "0", stem) for stem in stems}
    new_stems = {file.name.partition(".")[0] for file in others} - stems
    continues = any(re.sub(r"\d+", "0", stem) in series for stem in new_stems)
    return not continues and _bytes_in(others) < _bytes_in(data)


def _check_txt_is_the_text(named: list[File], files: list[File]) -> None:
    "Text may have any suffix, so a `.txt` file among many others needn't be what is meant."
    unknown = [file for file in files if file.suffix and not _kind_of(file)]
    if not _may_pass_over(unknown, named):
        raise ValueError(
            f"{named[0].url} lies beside other files that may be the text, such as {unknown[0].name}. "
            "Pass a glob of one suffix, such as '*.txt', or a list of globs."
        )


def _of_format(listing: Listing, name: str) -> list[File]:
    "Where some files are named as of that format, those with other suffixes are left out."
    wanted = _kind_named(name)
    files = _without_metadata(listing.files) or listing.files
    named = [file for file in files if _kind_of(file) == wanted or not file.suffix]
    if any(file.suffix for file in named):
        if wanted == "lines":
            _check_txt_is_the_text(named, files)
        return named
    if listing.of != "folder" or wanted == "lines":
        return files
    return named or [file for file in files if file.suffix not in (*DOCUMENTS, "json")] or files


def _main_kind(by_kind: dict[str, list[File]], unknown: list[File]) -> str | None:
    "The kind that is the data, or `None` if the files don't say."
    shards = [kind for kind in by_kind if kind not in _NO_SHARDS]
    kind, *rivals = shards or by_kind
    beside = [file for other, files in by_kind.items() if other != kind for file in files]
    # Compressed files that are named .json, as C4's are, hold JSON Lines.
    if rivals or any(file.suffix == "json" and file.compression for file in beside):
        return None
    return kind if _may_pass_over(beside + unknown, by_kind[kind]) else None


def _mixed(by_kind: dict[str, list[File]], unknown: list[File]) -> ValueError:
    files = [*chain.from_iterable(by_kind.values()), *unknown]
    counts = Counter(f".{file.suffix}" if file.suffix else "with no suffix" for file in files)
    listed = ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(8))
    kinds = sorted(by_kind, key=lambda kind: -_bytes_in(by_kind[kind]))
    if "lines" in kinds and not _may_pass_over(unknown, by_kind["lines"]):
        kinds.remove("lines")
    choices = [*(f"format={kind!r}" for kind in kinds), "a glob"]
    other = " For another format, pass a glob with read=." if unknown else ""
    return ValueError(
        f"{common_folder([file.url for file in files])} holds files of several formats: {listed}. "
        f"Say which are the data: pass {' or '.join(choices)}.{other}"
    )


def _unknown(file: File) -> ValueError:
    known = ", ".join(suffix for kind in FORMATS for suffix in kind.suffixes)
    return ValueError(
        f"{file.url} is not of a known format: {known}. Pass a glob of such files, their format=, "
        "or a function as read=. For text, pass format='lines' or format='text'; for a table of "
        "text, format='csv'; for .bin files of tokens, use jdl.TokenDataset."
    )


def _kinds_of(files: list[File]) -> dict[File, str | None]:
    "Beside JSON Lines, a `.json` file that holds lines is one more shard."
    kinds = {file: _kind_of(file) for file in files}
    if "jsonl" in kinds.values():
        unsure = [file for file in files if kinds[file] == "json"]
        holds_lines = partial(Json().explained, Json().holds_lines)
        answers = in_threads(holds_lines, unsure, threads_for(unsure), "jdl-list")
        kinds |= {file: "jsonl" for file, is_lines in zip(unsure, answers) if is_lines}
    return kinds


def _of_main_kind(listed: list[File]) -> list[File]:
    by_kind: dict[str, list[File]] = {}
    unknown = []
    for file, kind in _kinds_of(_without_metadata(listed)).items():
        if kind:
            by_kind.setdefault(kind, []).append(file)
        elif not file.suffix or file.suffix not in DOCUMENTS:
            unknown.append(file)
    if not by_kind:  # metadata is read if there is nothing else
        if unknown or not (metadata := list(filter(format_of, listed))):
            raise _unknown((unknown or listed)[0])
        return metadata
    if not (kind := _main_kind(by_kind, unknown)):
        raise _mixed(by_kind, unknown)
    if kind == "lines":
        raise ValueError(
            f"{by_kind[kind][0].url} is text, which can be read in several ways. Pass format='lines' "
            "for a row for each line, format='text' for a row for each file, or format='csv' for a "
            "table."
        )
    return by_kind[kind]


def data_files(listing: Listing, format: str | None) -> list[File]:
    "Those of the files that are the data. `format` is the user's."
    Saved.check_listing(listing)  # an unfinished save may have no files yet
    refuse_robot_folder(listing, format)
    if zarr := next((file for file in listing.files if file.name == "zarr.json"), None):
        raise ValueError(
            f"{zarr.url} describes Zarr data. Open that with zarr.open, and pass the loader the "
            "array or group."
        )
    files = _of_format(listing, format) if format else _of_main_kind(listing.files)
    reader = named_format(format) if format else format_of(files[0])
    if reader and issubclass(reader, Records):
        reader.check_listing(listing)
    return of_latest_saves(files, listing)


def _refuse_a_passed_over_split(listed: list[File], data: list[File], names: list[str]) -> None:
    "A small `test.csv` beside `train.parquet` is no side file to one who asks for its split."
    present = {word for file in data for word in whole_words(file.relative.lower())}
    for file in _without_metadata(listed):
        stem = file.name.partition(".")[0].lower()
        words = {stem} & SPLITS.keys() if "all" in names else whole_words(file.relative.lower())
        asked = "all" in names or stem in names or words & set(names)
        if asked and (words - present or stem in names) and (kind := _kind_of(file)):
            raise ValueError(
                f"{file.url} is of another format than {data[0].name}, and would be passed over. "
                f"Pass format={kind!r} to read it, and format={_kind_of(data[0])!r} for the others, "
                "in a dataset for each."
            ) from None


def files_of_split(listings: list[Listing], format: str | None, split: Any) -> list[File]:
    "The data files of a split. `format` and `split` are the user's."
    groups = [data_files(each, format) for each in listings]
    data = list(chain.from_iterable(groups))
    kept = set(data)
    others = [file for each in listings for file in each.files if file not in kept]
    names = [name.lower() for name in check_names("split", split) or ()]
    if "all" in names and not format:
        _refuse_a_passed_over_split(others, data, names)
    try:
        return choose_split(groups, split)
    except NoSuchSplit:
        _refuse_a_passed_over_split(others, data, names)
        raise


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
        if kind in (Lines, Documents) and name in Csv.options:
            hint += " If the files are tables, keep it and pass format='csv'."
        raise ValueError(f"{name} is for files of these formats: {takers}. Omit it.{hint}")
    return kind(**options)


def _may_be_a_shard(file: File) -> bool:
    "Of a format that we don't know."
    is_numbered = bool(re.search(r"\d\d$", file.name))
    return not format_of(file) and (file.suffix not in DOCUMENTS or is_numbered)


def _described(found: list[File], rows: Mapping[File, int]) -> File | None:
    """A shard of another format, if the only data is a few JSON objects beside such shards. Files of
    the same names are no shards: images lie so beside their captions."""
    data = [file for file in found if file in rows]
    if not data or any(file.suffix != "json" or rows[file] > 1 for file in data):
        return None
    stems = {file.path.rpartition(".")[0] for file in data}
    unknown = [file for file in found if file not in rows and _may_be_a_shard(file)]
    shards = [file for file in unknown if file.path.rpartition(".")[0] not in stems]
    return shards[0] if len(data) <= 4 * len(shards) else None


def refuse_metadata(found: list[File], rows: Mapping[File, int]) -> None:
    if shard := _described(found, rows):
        metadata = next(file for file in found if file in rows)
        raise ValueError(
            f"{metadata.url} seems only to describe shards such as {shard.url}, whose format is "
            "not known. Pass a glob of the shards with format= or read=, or to read the JSON "
            "itself, a glob such as '*.json'."
        )
