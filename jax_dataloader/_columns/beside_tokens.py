"""Which fields a padding token is for, and what the others are padded with.

Names and dtypes decide the values, never lengths. With the token 9:

    input_ids, attention_mask, labels, advantages    9, 0, -100 and 0.0
    prompt                                           9, as it is the only field
    prompt_ids, prompt_mask                          an error that offers a dict
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import Misuse
from jax_dataloader._columns.columns import Ragged
from jax_dataloader._columns.dtypes import holding
from jax_dataloader._columns.tree import Path, dotted

_TOKENS = "input_ids"
NO_LABEL = -100
_ZEROS = ("mask", "masks", "token_type_ids", "position_ids", "offset_mapping")
_NOT_TOKENS = ("mask", "weight", "segment", "position", "type")  # in names; only for advice


def _is_tokens(path: Path) -> bool:
    "It may have a prefix, as `chosen_input_ids` has."
    return bool(path) and str(path[-1]).endswith(_TOKENS)


def innermost(ragged: Array | Ragged) -> Array:
    return innermost(ragged.values) if isinstance(ragged, Ragged) else ragged


def _value(name: str, prefix: str) -> int | None:
    if name == f"{prefix}labels":
        return NO_LABEL
    if name.endswith("special_tokens_mask"):  # padding is a special token
        return 1
    return 0 if name.endswith(_ZEROS) else None


def values_beside_tokens(fields: Mapping[Path, Ragged]) -> dict[Path, int]:
    "The padding of the labels and masks beside `input_ids`, as transformers pads them."
    values = {}
    for tokens in filter(_is_tokens, fields):
        prefix = str(tokens[-1]).removesuffix(_TOKENS)
        for path in fields:
            if path[:-1] == tokens[:-1] and (value := _value(str(path[-1]), prefix)) is not None:
                values[path] = value
    return values


def may_be_token(value: object) -> bool:
    "Zero may be one too, but is what masks and floats are padded with anyway."
    return isinstance(value, int | np.integer) and bool(value > 0)


def _holds_integers(field: Ragged) -> bool:
    "Lists that are all empty may be of any type."
    values = innermost(field)
    return values.dtype.kind in "iu" and values.size > 0


def _suggested(path: Path, field: Ragged, token: int) -> int:
    name = dotted(path)
    if any(word in name for word in _NOT_TOKENS) or not _holds_integers(field):
        return 0
    return NO_LABEL if "label" in name or "tags" in name else token


def values_for_token(fields: Mapping[Path, Ragged], token: int) -> dict[Path, int]:
    "The padding of fields that were given one token between them, and have no value of their own."
    if len(fields) == 1:
        return dict.fromkeys(fields, token)
    tokens = list(filter(_is_tokens, fields))
    others = [path for path in fields if path not in tokens]
    unclear = [path for path in others if not tokens or _holds_integers(fields[path])]
    if unclear:
        offer = {dotted(path): _suggested(path, field, token) for path, field in fields.items()}
        raise ValueError(
            f"PadCollate can't tell which of {list(map(dotted, unclear))} to pad with {token}. Give "
            f"each field its value, with a dict as pad_value. Check this one, and pass it: {offer}"
        )
    return dict.fromkeys(tokens, token) | dict.fromkeys(others, 0)


def _aligned(field: Ragged, tokens: Ragged) -> bool:
    return np.array_equal(field.lengths, tokens.lengths)


def may_be_classes(path: Path, fields: Mapping[Path, Ragged]) -> bool:
    "Whether it has a boolean or a byte for each class, rather than for each token."
    field = fields[path]
    tokens = [fields[each] for each in fields if _is_tokens(each)]
    return innermost(field).dtype.itemsize == 1 and not any(_aligned(field, t) for t in tokens)


def check_all_aligned(fields: Mapping[Path, Ragged], allowed: Collection[Path]) -> None:
    "Refuse to cut or widen all fields where some, such as classes or frames, don't follow the tokens."
    tokens = [field for path, field in fields.items() if _is_tokens(path)]
    aligned = [path for path in fields if any(_aligned(fields[path], each) for each in tokens)]
    others = [path for path in fields if path not in aligned and path not in allowed]
    if tokens and others:
        raise ValueError(
            f"The length options would also cut or pad {list(map(dotted, others))}, whose lengths "
            f"aren't those of {_TOKENS}. Pass fields={list(map(dotted, aligned))}, and add any "
            "other that they are meant for, such as a translation's labels."
        )


def check_masks_follow(fields: Mapping[Path, Ragged], ruled: Collection[Path]) -> None:
    "Refuse to give tokens another width than their masks."
    usual = values_beside_tokens(fields)
    masks = [path for path in usual if usual[path] != NO_LABEL and path not in ruled]
    for tokens in filter(_is_tokens, ruled):
        prefix = dotted(tokens).removesuffix(_TOKENS)
        own = [path for path in masks if dotted(path).startswith(prefix)]
        if left := [dotted(path) for path in own if _aligned(fields[path], fields[tokens])]:
            raise ValueError(
                f"fields has {dotted(tokens)!r} but not {left}, which would get another width. Add "
                "all that have an entry for each token."
            )


def check_masks_shaped(
    fields: Mapping[Path, Ragged], widths: Mapping[Path, int], shaped: Collection[Path]
) -> None:
    "Refuse tokens and a mask that were padded to two widths, because `shapes` names only one."
    all_tokens = list(filter(_is_tokens, fields))
    for mask, value in values_beside_tokens(fields).items():
        owners = [t for t in all_tokens if dotted(mask).startswith(dotted(t).removesuffix(_TOKENS))]
        if value == NO_LABEL or not owners:
            continue
        tokens = max(owners, key=lambda path: len(dotted(path)))
        if (tokens in shaped) == (mask in shaped) or widths[tokens] == widths[mask]:
            continue
        if _aligned(fields[mask], fields[tokens]):
            named, left = (tokens, mask) if tokens in shaped else (mask, tokens)
            raise Misuse(
                f"shapes has {dotted(named)!r} but not {dotted(left)!r}, which would get another "
                "width. Give the same width to all that have an entry for each token."
            )


def widened(field: Ragged, value: int) -> Ragged:
    "Unsigned labels in a dtype that also holds `value`."
    values = field.values
    if isinstance(values, Ragged):
        return Ragged(widened(values, value), field.lengths)
    if value >= 0 or values.dtype.kind not in "bu":
        return field
    numbers = values.astype(np.int8) if values.dtype == bool else holding(values, value)
    return Ragged(numbers, field.lengths)
