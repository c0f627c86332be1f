"""CSV, TSV and partitions are read as the table that was written."""

import ast
import gzip
import re
from urllib.parse import quote

import numpy as np
from hypothesis import event, given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.files.written_tables import STYLES, WRITERS, tables
from tests.support import assert_same_tree, examples

PARTS = [None, [2023, 2024], [-1, 0], ["02134", "2134"], ["a b", "c/d"]]


def read(folder, options, count):
    dataset = jdl.FileDataset(folder, csv=options, count=count)
    (batch,) = jdl.DataLoader(dataset, batch_size=10_000)
    return batch


def advice(error):
    """The options that an error offers."""
    found = re.findall(r"csv=(\{'\w+': [^{}]+\})", str(error))
    return [ast.literal_eval(each) for each in found]


def read_with_advice(folder, options, count, truth):
    """A refusal must offer an option that is true of the file, and that hasn't been passed."""
    try:
        return read(folder, options, count)
    except ValueError as error:
        true = [each for each in advice(error) if each.items() <= truth.items()]
        true = [each for each in true if not each.keys() & options.keys()]
        assert true, error
        event(f"refused until it has {list(true[0])}")
        return read_with_advice(folder, options | true[0], count, truth)


def needed_options(table, style):
    """Those without which the file would be a sound one of another table."""
    options = {"missing": "?"} if style.gap == "?" else {}
    if any(set(row) == {None} for row in table.rows):
        options["blank_rows"] = "keep"
    if not style.header:
        options |= {"names": list(table.kinds), "header": False}
    if not style.header or len(table.kinds) == 1:
        options["delimiter"] = style.delimiter
    if not style.header and style.delimiter == "\t":
        options["quote"] = '"'
    return options


def starts_with_spaces(table, style):
    """A first line with a space after each delimiter says that those belong to no value."""
    cells = table.rows[0][1:]
    return not style.header and cells and all(str(cell).startswith(" ") for cell in cells)


@settings(max_examples=examples(100), deadline=None)
@given(
    table=tables(),
    writer=st.sampled_from(WRITERS),
    style=STYLES,
    parts=st.sampled_from([None, *PARTS]),
    compressed=st.sampled_from([False, False, True]),
    count=st.booleans(),
)
def test_a_table_is_read_as_it_was_written(
    tmp_path_factory, table, writer, style, parts, compressed, count
):
    if starts_with_spaces(table, style):
        style.header = True
    folder = tmp_path_factory.mktemp("table")
    data = writer(table, style).encode()
    name = "a.tsv" if style.delimiter == "\t" else "a.csv"
    for place in [f"part={quote(str(value), '')}" for value in parts] if parts else ["."]:
        (folder / place).mkdir(exist_ok=True)
        path = folder / place / (f"{name}.gz" if compressed else name)
        path.write_bytes(gzip.compress(data) if compressed else data)

    options = needed_options(table, style)
    if b"\\\\" in data and "escape" in style.options:  # two backslashes are sound without it too
        options["escape"] = "\\"
    truth = {"delimiter": style.delimiter, "quote": '"', **style.options}
    found = read_with_advice(folder, options, count, truth)

    size = len(table.rows)
    if parts:
        table.columns = {name: values * 2 for name, values in table.columns.items()}
    expected = table.batch()
    if parts:
        values = [value for value in parts for _ in range(size)]
        expected["part"] = values if isinstance(parts[0], str) else np.int32(values)
    assert_same_tree(found, expected)
