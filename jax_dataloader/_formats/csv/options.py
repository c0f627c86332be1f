"""The user's `csv=`."""

from __future__ import annotations

import codecs
import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np

from jax_dataloader._base.checks import check_choice, check_flag, check_int, check_names


def _type_name(name: str, kind: object) -> str:
    if kind in ("text", "str", "string", str):
        return "text"
    with suppress(TypeError):
        if np.dtype(cast(Any, kind)).kind in "biuf":
            return str(np.dtype(cast(Any, kind)))
    raise ValueError(
        f"The dtype of {name!r} must be 'text' or a type of numbers, but got {kind!r}."
    )


def _spellings(missing: object) -> tuple[str, ...]:
    each = [missing] if isinstance(missing, str) else missing
    if not isinstance(each, list | tuple) or not all(isinstance(text, str) for text in each):
        raise ValueError(
            "csv's missing must be text as the file has it, or a list such as ['?', '-999'], but "
            f"got {missing!r:.200}."
        )
    return tuple(text.strip() for text in each)


@dataclass
class CsvOptions:
    delimiter: str | None = None
    quote: str | Literal[False] | None = None  # `False` for none; `None` if it wasn't given
    escape: str | None = None
    header: bool | None = None
    names: list[str] | None = None
    skip_rows: int = 0
    blank_rows: str | None = None  # "keep" or "skip" the lines that could be rows of gaps
    dtypes: dict[str, str] = dataclasses.field(default_factory=dict)
    missing: tuple[str, ...] = ()  # besides the usual spellings
    decimal: str = "."
    thousands: str | None = None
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
        options._check_characters()
        options._check_marks()
        if options.header is not None:
            options.header = check_flag("csv's header", options.header)
        if options.blank_rows is not None:
            check_choice("csv's blank_rows", options.blank_rows, ("keep", "skip"))
        options.names = check_names("csv's names", options.names)
        options.skip_rows = check_int("csv's skip_rows", options.skip_rows, 0)
        if not isinstance(options.dtypes, Mapping):
            raise ValueError(f"csv's dtypes must be a dict by column, but got {options.dtypes!r}.")
        options.dtypes = {name: _type_name(name, kind) for name, kind in options.dtypes.items()}
        options.missing = _spellings(options.missing)
        options.encoding = codecs.lookup(options.encoding).name.removesuffix("-sig")
        return options

    def _check_characters(self) -> None:
        for name in ("delimiter", "quote", "escape"):
            value = getattr(self, name)
            if value and not (isinstance(value, str) and len(value.encode()) == 1):
                raise ValueError(f"csv's {name} must be one ASCII character, but got {value!r}.")
        if self.escape and self.escape in (self.delimiter, self.quote or '"'):
            raise ValueError(
                "csv's escape must differ from its delimiter and its quote. Omit it: a doubled "
                "quote is always read as one."
            )

    def _check_marks(self) -> None:
        check_choice("csv's decimal", self.decimal, (".", ","))
        if self.thousands is None:
            return
        if not isinstance(self.thousands, str) or len(self.thousands) != 1:
            raise ValueError(f"csv's thousands must be one character, but got {self.thousands!r}.")
        if self.thousands == self.decimal or self.thousands.isalnum():
            raise ValueError(
                f"csv's thousands can't be {self.thousands!r}, which is part of a number. For "
                "1.200,5 pass csv={'thousands': '.', 'decimal': ','}."
            )

    @property
    def has_header(self) -> bool:
        return not self.names if self.header is None else self.header

    @property
    def has_usual_numbers(self) -> bool:
        "Whether pyarrow's parser reads the numbers with no help."
        return not (self.missing or self.thousands)
