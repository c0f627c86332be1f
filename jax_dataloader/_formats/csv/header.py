"""What the first lines of a file say: its delimiter, its names, and where its rows start."""

from __future__ import annotations

import csv
import io
import re
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from jax_dataloader._formats.csv.dialect import Dialect
from jax_dataloader._formats.csv.options import CsvOptions
from jax_dataloader._formats.text import count_lines

_DELIMITERS = ",;|\t"
LINES_LOOKED_AT = 20


class Header(NamedTuple):
    dialect: Dialect
    names: list[str]  # some may be empty
    lines: int  # before the first row


def _first_rows(text: str, dialect: Dialect, count: int) -> list[list[str]]:
    "The cells of some rows that aren't blank."
    quoting: Any = {"quotechar": dialect.quote} if dialect.quote else {"quoting": csv.QUOTE_NONE}
    lines = io.StringIO(dialect.for_parser(text.encode()).decode(), newline="")
    escape = dialect.escape or None
    reader = csv.reader(lines, delimiter=dialect.delimiter, escapechar=escape, **quoting)
    rows: list[list[str]] = []
    with suppress(csv.Error):  # a cell of over 128 kB
        rows.extend(islice((row for row in reader if any(map(str.strip, row))), count))
    return rows


def _dialect(delimiter: str, options: CsvOptions, is_tsv: bool) -> Dialect:
    escape = options.escape or ""
    if options.quote is not None:
        return Dialect(delimiter, options.quote or "", escape)
    is_open = is_tsv and delimiter == "\t" and not escape
    return Dialect(delimiter, None if is_open else '"', escape)


def _widths(text: str, options: CsvOptions) -> dict[str, list[int]]:
    "How many cells the first rows have under each delimiter."
    widths = {}
    for each in _DELIMITERS:
        rows = _first_rows(text, _dialect(each, options, is_tsv=False), LINES_LOOKED_AT)
        widths[each] = list(map(len, rows)) or [1]
    return widths


def _find_delimiter(text: str, line: int, options: CsvOptions, is_tsv: bool) -> str:
    "The one that the first line has. Of several, the one that gives all rows as many cells."
    first = text.partition("\n")[0]
    if is_tsv and "\t" in first:
        return "\t"
    widths = _widths(text, options)
    splitting = [each for each in _DELIMITERS if widths[each][0] > 1]
    fitting = [each for each in splitting if len(set(widths[each])) == 1]
    if len(fitting) > 1:
        readings = " or ".join(map("csv={{'delimiter': {!r}}}".format, fitting))
        raise ValueError(
            f"line {line} and the rows under it split in several ways. Pass {readings}."
        )
    if fitting or (splitting and not is_tsv):
        return max(fitting or splitting, key=lambda each: widths[each][0])
    usual = "\t" if is_tsv else ","
    _refuse_title(widths, usual, line)
    return usual


def _refuse_title(widths: dict[str, list[int]], usual: str, line: int) -> None:
    for other, (first, *following) in widths.items():
        if other != usual and first == 1 and len(following) > 1 and min(following) > 1:
            raise ValueError(
                f"line {line} has one name, but the rows under it have {other!r}. If it is a title, "
                f"pass csv={{'skip_rows': {line}}}; if the file has one column, "
                f"csv={{'delimiter': {usual!r}}}."
            )


def _first_cells(text: str, dialect: Dialect) -> list[str]:
    return next(iter(_first_rows(text, dialect, 1)), [""])


def _is_spaced(text: str, dialect: Dialect) -> bool:
    "Whether a space follows each delimiter of the first row. One within quotes doesn't count."
    if dialect.quote:
        quote = re.escape(dialect.quote)
        text = re.sub(f"{quote}[^{quote}]*{quote}", "x", text)
    _, *others = re.split("[\r\n]", text, maxsplit=1)[0].split(dialect.delimiter)
    return bool(others) and all(cell.startswith(" ") for cell in others)


def _header_lines(text: str, line: int, dialect: Dialect) -> int:
    "How many lines the first row takes. A bad quote in it is an error."
    data = text.encode() + b"\n"
    end = dialect.last_row_end(data)
    return count_lines(dialect.rows(data[: end or None], line)[0])


def _first_filled(lines: list[str], start: int) -> int:
    for number in range(start, len(lines)):
        if lines[number].strip(f" \r\n{_DELIMITERS}"):
            return number
    raise ValueError("it has no header and no rows.")


def _has_gaps(lines: list[str], row_of_gaps: str, options: CsvOptions) -> bool:
    "Whether blank lines at the start of a file without a header may be rows."
    if options.blank_rows is None:
        return any(line.rstrip("\r\n") == row_of_gaps for line in lines)
    return options.blank_rows == "keep"


def read_header(text: str, options: CsvOptions, is_tsv: bool) -> Header:
    "From the first lines of a file."
    lines = list(io.StringIO(text, newline=""))
    declared = re.match(r'"?sep=([ -~\t])"?[,;\t]*[\r\n]', text)  # as Excel reads it
    above = max(options.skip_rows, bool(declared))
    first = _first_filled(lines, above)
    text = "".join(lines[first:])
    delimiter = options.delimiter or (declared and declared[1])
    delimiter = delimiter or _find_delimiter(text, first + 1, options, is_tsv)
    dialect = _dialect(delimiter, options, is_tsv)
    if options.has_header and dialect.quote is None and re.search('(^|\t)"', lines[first]):
        dialect = dialect._replace(quote='"')

    dialect = dialect._replace(spaced=_is_spaced(text, dialect))
    cells = _first_cells(text, dialect)
    if not options.has_header:
        names = options.names or [f"column_{i}" for i in range(len(cells))]
        start = (
            above if _has_gaps(lines[above:first], delimiter * (len(names) - 1), options) else first
        )
        return Header(dialect, names, start)
    names = options.names or [cell.strip() for cell in cells]
    return Header(dialect, names, first + _header_lines(text, first + 1, dialect))
