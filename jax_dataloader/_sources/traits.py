"""What the rest of the loader needs to know about a source, as one value."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from jax_dataloader._columns.columns import ListRule

T = TypeVar("T")
# The user's code that a read runs: for each "row", for a list of "rows", for a whole "batch", or in
# "steps" of several kinds.
Code: TypeAlias = Literal["row", "rows", "batch", "steps"] | None


@dataclass(frozen=True)
class Files:
    "The files that a source reads. It is false if there are none."

    digest: str = ""  # of their names and row counts
    sequential: bool = False  # some are fast to read only in chunk order
    distant: bool = False  # some could be read at random, but each row would cost a request

    def __bool__(self) -> bool:
        return bool(self.digest)

    def __add__(self, other: Files) -> Files:
        return Files(
            self.digest + other.digest,
            self.sequential or other.sequential,
            self.distant or other.distant,
        )


@dataclass(frozen=True)
class Traits:
    "A wrapper has the traits of what it wraps, except for those that it replaces."

    stacked: bool = True  # a plain collate_fn gets its batches stacked, where the backend allows
    columnar: bool = True  # it reads a batch in one go, and not sample by sample
    pure: bool = False  # reads are plain copies: they need no visit, and can't fail
    rereadable: bool = False  # though it isn't pure, reading a row twice is better than keeping it
    code: Code = None
    lists: ListRule = "structure"  # how its samples are stacked
    files: Files = Files()
    filler: Any = None  # if its rows are packed, the source of a row that is all padding

    @property
    def keeps_lists(self) -> bool:
        "Whether a field's list is one value in its batches, as in a table."
        return self.lists != "structure" or self.stacked or (self.columnar and self.code is None)

    @property
    def lists_after_a_function(self) -> ListRule:
        "So that a list that the function passes on is stacked as before."
        if self.lists == "all fields":
            return self.lists
        return "fields" if self.keeps_lists else "structure"


PURE = Traits(pure=True)


def first_given(values: Iterable[T | None]) -> T | None:
    return next((value for value in values if value is not None), None)


def joint_lists(parts: Sequence[Traits]) -> ListRule:
    "If one part keeps its lists whole, all do, so that every batch has one layout."
    rules = {part.lists_after_a_function for part in parts}
    if rules == {"structure"}:
        return "structure"
    return "all fields" if "all fields" in rules and "structure" not in rules else "fields"


def joint_traits(parts: Sequence[Traits]) -> Traits:
    "Of several sources that are read together."
    codes = {part.code for part in parts} - {None}
    code: Code = None
    if codes:
        code = "row" if codes == {"row"} else "steps"
    return Traits(
        stacked=all(part.stacked for part in parts),
        columnar=all(part.columnar for part in parts),
        pure=all(part.pure for part in parts),
        code=code,
        lists=joint_lists(parts),
        files=sum((part.files for part in parts if part.files), Files()),
        filler=first_given(part.filler for part in parts),
    )
