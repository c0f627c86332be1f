"""The user's `csv=` options, and how one file writes its rows."""

from __future__ import annotations

import codecs
import csv
import dataclasses
import io
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np

from jax_dataloader._base.checks import check_choice, check_int, check_names
from jax_dataloader._formats.text import count_lines, last_line_end

if TYPE_CHECKING:
    import pyarrow as pa

DELIMITERS = ",;|\t"
TYPES = ("int64", "float64", "bool", "text")
ENCODING_HINT = (
    "Save the file as UTF-8, or pass its encoding, as in csv={'encoding': 'utf-16'} or 'cp1252'."
)


def _type_name(name: str, kind: object) -> str:
    if kind in ("text", "str", "string", str):
        return "text"
    with suppress(TypeError):
        if np.dtype(cast(Any, kind)).kind in "biuf":
            return str(np.dtype(cast(Any, kind)))
    raise ValueError(
        f"The dtype of {name!r} must be 'text' or a type of numbers, but got {kind!r}."
    )


@dataclass
class CsvOptions:
    delimiter: str | None = None
    quote: str | Literal[False] | None = None  # `False` for none; by default `"`, except in TSV
    names: list[str] | None = None
    skip_rows: int = 0
    dtypes: dict[str, str] = dataclasses.field(default_factory=dict)
    decimal: str = "."
    encoding: str = "utf-8"

    @classmethod
    def checked(cls, given: object) -> CsvOptions:
        known = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(given, Mapping) or given.keys() - set(known):
            raise ValueError(
                f"csv must be a dict with some of the keys {known}, but got {given!r:.200}."
            )
        options = cls(**given)
        if "quote" in given and not options.quote:
            options.quote = False
        for name in ("delimiter", "quote"):
            value = getattr(options, name)
            if value and not (isinstance(value, str) and len(value.encode()) == 1):
                raise ValueError(f"csv's {name} must be one ASCII character, but got {value!r}.")
        options.names = check_names("csv's names", options.names)
        options.skip_rows = check_int("csv's skip_rows", options.skip_rows, 0)
        options.dtypes = {name: _type_name(name, kind) for name, kind in options.dtypes.items()}
        check_choice("csv's decimal", options.decimal, (".", ","))
        options.encoding = codecs.lookup(options.encoding).name.removesuffix("-sig")
        return options


class Dialect(NamedTuple):
    delimiter: str
    quote: str  # empty for none
    names: list[str]  # as the header has them; some may be empty
    spaced: bool = False  # a space follows each delimiter, and belongs to no value

    def records(self, text: str) -> Iterator[tuple[int, list[str]]]:
        "Each row that isn't blank, after the number of lines before it. This slow way serves errors."
        quoting: Any = {"quotechar": self.quote} if self.quote else {"quoting": csv.QUOTE_NONE}
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=self.delimiter, **quoting)
        before = 0
        with suppress(csv.Error):
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield before, cells
                before = reader.line_num

    def last_row_end(self, data: bytes) -> int:
        "A line break inside quotes ends no row."
        if not (self.quote and self.quote.encode() in data):
            return last_line_end(data)
        return cast("re.Match[bytes]", _rows_pattern(self.delimiter, self.quote).match(data)).end()

    def parse(self, block: bytes, types: Mapping[str, pa.DataType], **conversion: Any) -> pa.Table:
        "The columns are named by their places."
        arrow = import_module("pyarrow.csv")

        def pass_over_blank(row: Any) -> str:
            return "error" if row.text.strip(f" \t{self.delimiter}") else "skip"

        places = list(map(str, range(len(self.names))))
        table = arrow.read_csv(
            sys.modules["pyarrow"].BufferReader(block),
            arrow.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=places),
            arrow.ParseOptions(
                delimiter=self.delimiter,
                quote_char=self.quote or False,
                newlines_in_values=bool(self.quote),
                invalid_row_handler=pass_over_blank,
            ),
            arrow.ConvertOptions(column_types=types, include_columns=list(types), **conversion),
        )
        return _without_leading_spaces(table) if self.spaced else table


def _without_leading_spaces(table: pa.Table) -> pa.Table:
    for place, field in enumerate(table.schema):
        if field.type == "string":
            text = import_module("pyarrow.compute").utf8_ltrim(table.column(place), " ")
            table = table.set_column(place, field, text)
    return table


@cache
def _rows_pattern(delimiter: str, quote: str) -> re.Pattern[bytes]:
    "As pyarrow reads them: a quote counts only at the start of a field."
    d, q = re.escape(delimiter), re.escape(quote)
    field = rf"(?:{q}(?:[^{q}]++|{q}{q})*+{q}|(?!{q}))[^{d}\r\n]*+"
    return re.compile(rf"(?:{field}(?:{d}{field})*+(?:\r?\n|\r(?=[^\n])))*+".encode())


def _sniffed(line: str, is_tsv: bool) -> str:
    if is_tsv and "\t" in line:
        return "\t"
    with suppress(csv.Error):
        return csv.Sniffer().sniff(line, DELIMITERS).delimiter
    return "\t" if is_tsv else ","


def _check_header(dialect: Dialect, line: int, following: list[str]) -> None:
    names = dialect.names
    no_header = "If the file has no header, pass csv={'names': [...]}."
    if 2 * sum(bool(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", name)) for name in names) > len(
        names
    ):
        raise ValueError(
            f"its header, line {line}, holds numbers: {names[:5]}. {no_header} If those are the "
            "names, pass them so, with 'skip_rows': 1."
        )
    if not dialect.quote and all(re.fullmatch('".*"', name) for name in names):
        raise ValueError(f"its header, line {line}, is in quotes. Pass csv={{'quote': '\"'}}.")
    if len(names) == 1 and len(following) > 1:
        for other in DELIMITERS.replace(dialect.delimiter, ""):
            if all(other in row for row in following):
                raise ValueError(
                    f"line {line} has one name, but the rows under it have {other!r}. If it is a "
                    "title, pass csv={'skip_rows': 1}; if the file has one column, pass a 'delimiter'."
                )


def read_header(text: str, options: CsvOptions, is_tsv: bool) -> tuple[Dialect, int]:
    "From the start of a file: its dialect, and the number of lines before its rows."
    lines = list(io.StringIO(text, newline=""))
    filled = [
        i for i in range(options.skip_rows, len(lines)) if lines[i].strip(f" \r\n{DELIMITERS}")
    ]
    if not filled:
        raise ValueError("it has no header and no rows.")
    first = filled[0]
    delimiter = options.delimiter or _sniffed(lines[first].rstrip(), is_tsv)
    usual_quote = "" if is_tsv and delimiter == "\t" else '"'
    dialect = Dialect(delimiter, usual_quote if options.quote is None else options.quote or "", [])
    _, cells = next(dialect.records("".join(lines[first:])), (0, []))
    if len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
        dialect = dialect._replace(spaced=True)
    if options.names:
        return dialect._replace(names=options.names), first
    dialect = dialect._replace(names=[cell.strip() for cell in cells])
    following = [] if options.delimiter else [lines[i] for i in filled[1:20]]
    _check_header(dialect, first + 1, following)
    return dialect, first + 1 + count_lines("".join(cells).encode())
