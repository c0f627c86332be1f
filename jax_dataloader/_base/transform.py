"""Built-in functions for `map`, which do a whole column in one call."""

from __future__ import annotations

import inspect
from typing import Any

from jax_dataloader._base.checks import Array


class Transform:
    "It is safe on any thread, and gets its random numbers as an argument, so it counts as no user's code."

    draws = 0  # uniform numbers that it needs for each row

    fields: tuple[str, ...] = ()  # of a transform of whole rows: those that it decodes by itself

    def __repr__(self) -> str:
        "Its arguments are attributes of the same names."
        given = [
            f"{name}={getattr(self, name)!r}"
            for name, parameter in inspect.signature(type(self)).parameters.items()
            if getattr(self, name, parameter.default) != parameter.default
        ]
        return f"{type(self).__name__}({', '.join(given)})"

    def check_follows(self, earlier: Transform, field: str | None) -> None:
        "Refuse to be mapped over `field` of rows that have been through an `earlier` transform."

    def __call__(self, value: Any) -> Any:
        raise NotImplementedError

    def column(self, values: Any, draws: Array) -> Any:
        "From the columns of a field to those of the result. Bad data is a `ValueError`."
        raise NotImplementedError
