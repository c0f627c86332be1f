"""What the fields beside a tokenizer's `input_ids` are padded with, as transformers pads them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from jax_dataloader._columns.columns import Ragged
from jax_dataloader._columns.dtypes import holding
from jax_dataloader._columns.tree import Path

_TOKENS = "input_ids"
_NO_LABEL = -100


def _is_tokens(path: Path) -> bool:
    "It may have a prefix, as `chosen_input_ids` has."
    return bool(path) and str(path[-1]).endswith(_TOKENS)


def _value(name: str, field: Ragged, prefix: str, tokens: Ragged) -> int | None:
    if name == f"{prefix}labels":  # of another length, they are no tokens' labels
        return _NO_LABEL if np.array_equal(field.lengths, tokens.lengths) else None
    if name.endswith("special_tokens_mask"):  # padding is a special token
        return 1
    return 0 if name.endswith(("mask", "masks", "token_type_ids", "offset_mapping")) else None


def values_beside_tokens(fields: Mapping[Path, Ragged]) -> dict[Path, int]:
    "The padding of those of a batch's sequences that must not be padded with a token."
    values = {}
    for tokens in filter(_is_tokens, fields):
        prefix = str(tokens[-1]).removesuffix(_TOKENS)
        for path, field in fields.items():
            if path[:-1] != tokens[:-1]:
                continue
            if (value := _value(str(path[-1]), field, prefix, fields[tokens])) is not None:
                values[path] = value
    return values


def widened(field: Ragged, value: int) -> Ragged:
    "Unsigned labels in a dtype that also holds `value`."
    values = field.values
    if isinstance(values, Ragged):
        return Ragged(widened(values, value), field.lengths)
    if value >= 0 or values.dtype.kind not in "bu":
        return field
    numbers = values.astype(np.int8) if values.dtype == bool else holding(values, value)
    return Ragged(numbers, field.lengths)
