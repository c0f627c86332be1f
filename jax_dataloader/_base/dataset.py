"""The base classes of datasets, which the layers below `datasets` must recognise."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jax_dataloader._base.describing import Described

_MOST_SHOWN = 6  # lengths, in an error


class OwnDataset(Described):
    "A dataset of this package's, which the opener asks for its source or stream."

    _is_stream = False  # it has no row numbers

    def _opens_itself(self) -> bool:
        "False for a user's subclass whose own methods must be called for the rows."
        return True

    def _open(self, opener: Any) -> Any:
        raise NotImplementedError

    def _inherits(self, parent: type, *methods: str) -> bool:
        "Whether its class has left these methods as `parent` has them."
        return all(getattr(type(self), m, None) is getattr(parent, m, None) for m in methods)


class Indexable:
    "`jdl.Dataset` without the methods of chains."

    batched: bool = False  # Set to True if `__getitem__` takes an array of rows and returns a batch

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")


def count_rows(column: Any) -> int:
    "The length of a column. Zarr and SciPy arrays have no `len`."
    shape: Any = getattr(column, "shape", ())
    return int(shape[0]) if len(shape) else len(column)


def _advice_on_groups(names: Iterable[object]) -> str:
    "Groups can be episodes only if they have members in common."
    paths = [str(name).split(".", 1) for name in names if "." in str(name)]
    if not paths:
        return ""
    if len({member for _, member in paths}) < len(paths):
        return (
            " If each group is an episode, pass jdl.ConcatDataset([groups[name] for name in groups]); "
            "by='__part__' then keeps windows and splits within episodes."
        )
    groups = list(dict.fromkeys(group for group, _ in paths))[:_MOST_SHOWN]
    return f" If one of the groups {groups} holds the rows, pass it alone, as groups[name]."


def common_length(lengths: dict[Any, int]) -> int:
    "The one length that all columns have."
    if len(set(lengths.values())) == 1:
        return next(iter(lengths.values()))
    shown = lengths
    if len(lengths) > _MOST_SHOWN:
        names = {length: name for name, length in reversed(lengths.items())}
        shown = {name: length for length, name in sorted(names.items())[:_MOST_SHOWN]}
    message = f"A dataset needs one or more arrays of the same length, but the lengths are {shown}"
    message += "." if shown is lengths else f", among {len(lengths):,} arrays."
    raise ValueError(message + _advice_on_groups(lengths))
