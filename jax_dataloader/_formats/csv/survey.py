"""Read a file's cells as text, to learn what each column holds."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from jax_dataloader._formats.csv.blocks import Block, Text
from jax_dataloader._formats.csv.columns import Content, examine, is_value, kind_of
from jax_dataloader._formats.format import Entry

if TYPE_CHECKING:
    import pyarrow as pa

_WIDE = 64  # columns


def checked_strings(block: Block) -> list[pa.Array]:
    "Its columns as text. Files that were joined end to end repeat their header, which is no row."
    compute = import_module("pyarrow.compute")
    columns = block.strings()
    if len(columns) == 1 or block.text.options.header is False:
        return columns
    repeats = True
    for name, column in zip(block.text.names, columns):
        repeats = compute.and_(repeats, compute.equal(column, name))
        if not compute.any(repeats).as_py():
            return columns
    line = block.line_of(compute.index(repeats, True).as_py())
    raise ValueError(
        f"line {line} repeats the names of the columns. Remove it, or if it is the header, pass "
        "csv={'header': True}."
    )


def first_cell(
    block: Block, column: pa.Array, fails: Callable[[pa.Array], bool]
) -> tuple[int, str]:
    "The line and the text of the cell with which a column starts to fail."
    row = bisect_left(range(len(column) - 1), True, key=lambda last: fails(column[: last + 1]))
    return block.line_of(row), column[row].as_py()[:60]


class Survey:
    def __init__(self, text: Text) -> None:
        self.text = text
        self.contents: list[set[Content]] = [set() for _ in text.names]
        self.marks: dict[str, tuple[int, str]] = {}  # by place, the first cell that has them
        self.is_empty = True

    def add(self, block: Block) -> None:
        options = self.text.options
        columns = checked_strings(block)
        if self.is_empty and options.names and options.header is None:
            self._refuse_names_as_row(block, columns)
        self.is_empty = False
        if len(columns) > _WIDE and self._are_all_integers(columns):
            for contents in self.contents:
                contents.add("int")
            return
        for place, (contents, column) in enumerate(zip(self.contents, columns)):
            if "text" in contents:
                continue
            contents |= examine(column, options)[0]
            if "marks" in contents and str(place) not in self.marks:
                self.marks[str(place)] = first_cell(block, column, self._has_marks)

    def _are_all_integers(self, columns: list[pa.Array]) -> bool:
        "As pixels and counts are. One look at all the cells is quicker than one at each column."
        import pyarrow as pa

        for cells in ([column[:1] for column in columns], columns):
            if examine(pa.concat_arrays(cells), self.text.options)[0] != {"int"}:
                return False
        return True

    def _has_marks(self, column: pa.Array) -> bool:
        return "marks" in examine(column, self.text.options)[0]

    def _refuse_names_as_row(self, block: Block, columns: list[pa.Array]) -> None:
        "With `names`, the first line is a row. But it may be a header that they are to replace."
        if block.size == 1:
            return
        options = self.text.options
        over_numbers = []
        for column in columns:
            below = examine(column[1:], options)[0]
            if below - {"gap"} and kind_of(below) != "text":
                if "text" not in examine(column[:1], options)[0] and column[0].as_py():
                    return
                over_numbers.append(column[0].as_py())
        if any(over_numbers):
            raise ValueError(
                f"line {block.line_of(0)} has {max(over_numbers)!r:.60} over a column of numbers. If "
                "that line is a header, add 'header': True to csv=; if it is a row, 'header': False."
            )

    def _refuse_row_as_names(self) -> None:
        options = self.text.options
        if options.names or options.header is not None:
            return
        for name, contents in zip(self.text.names, self.contents):
            if "text" not in contents and is_value(name):
                raise ValueError(
                    f"its header, line {self.text.first_line - 1}, holds numbers or truth values, "
                    f"such as {name!r}, so the file may have none. If that line is a row, pass "
                    "csv={'header': False}, or the 'names'; if it is the header, csv={'header': True}."
                )

    def entry(self) -> Entry:
        self._refuse_row_as_names()
        contents = [" ".join(sorted(each)) for each in self.contents]
        return {**self.text.layout(), "contents": contents, "marks": self.marks}
