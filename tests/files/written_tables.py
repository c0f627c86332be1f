"""Random tables, and the ways in which programs write them as CSV and TSV."""

import csv
import io
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
from hypothesis import strategies as st

PIECES = ["a", "B c", "é", "語", "7", " ", ",", ";", "|", "\t", '"', '""', "'", "\n", "\r\n", "\\n"]
WORDS = ["NA", "1.5", "true", "", "PC 17599", "113803", '6" nail', "2024-01-02", "1,200"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=5).map("".join) | st.sampled_from(WORDS)
CELLS = {
    "int": st.integers(-(10**6), 10**6),
    "id": st.integers(2**53 + 1, 2**63 - 1),
    "float": st.floats(allow_nan=False),
    "bool": st.booleans(),
    "code": st.integers(0, 99_999).map("{:05}".format),
    "text": TEXT,
}
# One cell of a column is such that no reader could take it for another kind.
TELLING = {
    "code": st.just("02134"),
    "text": TEXT.map("x{}".format),
    "float": st.integers(-9999, 9999).map(lambda whole: whole + 0.25),
}
ARROW = {"int": pa.int64(), "id": pa.int64(), "float": pa.float64(), "bool": pa.bool_()}
NAMES = ["id", "label", "é", "a b", "x,y", 'the "z"', "p;q", "two\nlines", "q1"]


@dataclass
class Table:
    kinds: dict
    columns: dict  # a gap is `None`

    @property
    def rows(self):
        return list(zip(*self.columns.values()))

    def arrow(self):
        types = [(name, ARROW.get(kind, pa.string())) for name, kind in self.kinds.items()]
        return pa.table(self.columns, pa.schema(types))

    def batch(self):
        """As the manual says that it is read."""
        return {name: _read(self.kinds[name], values) for name, values in self.columns.items()}


def _read(kind, values):
    if kind in ("text", "code"):
        return values
    if None not in values:
        return np.array(values)
    return values if kind in ("id", "bool") else np.array(values, float)


@st.composite
def tables(draw):
    size = draw(st.integers(1, 8))
    names = draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True))
    kinds = {name: draw(st.sampled_from([*CELLS, "text"])) for name in names}
    columns = {}
    for name, kind in kinds.items():
        has_gaps = kind in ARROW and draw(st.booleans())
        cell = CELLS[kind] | st.none() if has_gaps else CELLS[kind]
        values = draw(st.lists(cell, min_size=size - 1, max_size=size - 1))
        values.insert(draw(st.integers(0, size - 1)), draw(TELLING.get(kind, CELLS[kind])))
        columns[name] = values
    table = Table(kinds, columns)
    # A line of only spaces is no row.
    filled = [i for i, row in enumerate(table.rows) if _is_filled(row)]
    table = Table(kinds, {name: [each[i] for i in filled] for name, each in columns.items()})
    times = draw(st.sampled_from([1, 1, 1, 2, 400]))  # the last has many chunks
    return Table(kinds, {name: values * times for name, values in table.columns.items()})


def _is_filled(row):
    text = "".join(str(cell) for cell in row if cell is not None)
    return bool(text.strip(" \t")) or set(row) == {None}


@dataclass
class Style:
    delimiter: str
    newline: str
    header: bool
    gap: str
    quote_all: bool
    options: dict = field(default_factory=dict)  # that no reader could do without


def by_pandas(table, style):
    frame = table.arrow().to_pandas(types_mapper=pd.ArrowDtype)
    return frame.to_csv(
        index=False,
        sep=style.delimiter,
        lineterminator=style.newline,
        header=style.header,
        na_rep=style.gap,
        quoting=csv.QUOTE_ALL if style.quote_all else csv.QUOTE_MINIMAL,
    )


def by_polars(table, style):
    return pl.from_arrow(table.arrow()).write_csv(
        separator=style.delimiter,
        line_terminator=style.newline,
        include_header=style.header,
        null_value=style.gap,
        quote_style="non_numeric" if style.quote_all else "necessary",
    )


def by_pyarrow(table, style):
    options = pyarrow.csv.WriteOptions(include_header=style.header, delimiter=style.delimiter)
    pyarrow.csv.write_csv(table.arrow(), written := io.BytesIO(), options)
    return written.getvalue().decode()


def by_csv(table, style):
    quoting = csv.QUOTE_NONNUMERIC if style.quote_all else csv.QUOTE_MINIMAL
    written = io.StringIO()
    writer = csv.writer(
        written, delimiter=style.delimiter, lineterminator=style.newline, quoting=quoting
    )
    writer.writerows([list(table.kinds)] if style.header else [])
    writer.writerows([style.gap if cell is None else cell for cell in row] for row in table.rows)
    return written.getvalue()


def _lines(table, style, write_cell):
    rows = [list(table.kinds), *table.rows] if style.header else table.rows
    return [style.delimiter.join(map(write_cell, row)) for row in rows]


def as_spark(table, style):
    """A backslash protects a quote, and empty text is in quotes."""

    def write(cell):
        if not isinstance(cell, str):
            return style.gap if cell is None else str(cell).lower()
        if cell and not set(cell) & set(f'"\r\n{style.delimiter}'):
            return cell
        if set(cell) & set('"\\'):
            style.options["escape"] = "\\"
        return '"' + cell.replace("\\", "\\\\").replace('"', '\\"') + '"'

    return "".join(line + "\n" for line in _lines(table, style, write))


def as_excel(table, style):
    """With a byte order mark, and with semicolons a decimal comma and a `sep=` line."""
    is_german = style.delimiter == ";"

    def write(cell):
        if isinstance(cell, float) and is_german:
            style.options["decimal"] = ","
            return repr(cell).replace(".", ",")
        if not isinstance(cell, str):
            return style.gap if cell is None else str(cell).upper()
        if set(cell) & set(f'"\r\n{style.delimiter}'):
            return '"' + cell.replace('"', '""') + '"'
        return cell

    lines = _lines(table, style, write)
    return "\ufeff" + "\r\n".join(["sep=;", *lines] if is_german else lines) + "\r\n"


WRITERS = [by_pandas, by_polars, by_pyarrow, by_csv, as_spark, as_excel]
STYLES = st.builds(
    Style,
    delimiter=st.sampled_from(",,;|\t\t"),
    newline=st.sampled_from(["\n", "\r\n"]),
    header=st.sampled_from([True, True, True, False]),
    gap=st.sampled_from(["", "", "NA", "null", "?"]),
    quote_all=st.booleans(),
)
