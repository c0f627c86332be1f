"""A batch between reading and collating.

A source hands over *columns*: a tree whose leaves are stacked arrays, `Ragged` values or a `Column`
of Python values. Stacking and padding are written once, for that tree.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.naming import FileRows, Rows, name_rows
from jax_dataloader._columns.dtypes import exact_array
from jax_dataloader._columns.tree import (
    COMMON_LEAVES,
    Path,
    attributes,
    children,
    dotted,
    field_name,
    is_array,
    is_array_like,
    is_list,
    is_number_type,
    is_numbers,
    leaves,
    rebuild,
    to_numpy,
    tree_map,
)

# How a list inside a value is stacked. As "structure", it is like a tuple unless it holds numbers.
# As "values", it is never taken apart. As "ragged", the rows also stay apart if their lengths agree.
# As "apart", so do rows that are arrays. "fields" is "structure", but a field's list that holds no
# arrays is a value. With "all fields", so is one that holds arrays.
ListRule: TypeAlias = Literal["structure", "fields", "all fields", "values", "ragged", "apart"]
Form: TypeAlias = Literal["samples", "columns", "batch"]
PAD_ADVICE = "Pass collate_fn=jdl.PadCollate() to pad it."
STRUCTURE_ADVICE = "Give all samples one structure, or collate them with jdl.on_samples(fn)."
_MOST_CHANNELS = 8


class Column:
    "One Python value for each row. The values may be whole samples."

    __slots__ = ("values", "rows", "as_list", "lists")

    def __init__(
        self,
        values: list[Any],
        rows: Rows | None = None,  # The rows' numbers in the dataset, for errors
        as_list: bool = False,  # Stay a list in every batch, whatever this one holds
        lists: ListRule = "structure",
    ) -> None:
        self.values = values
        self.rows = rows
        self.as_list = as_list
        self.lists = lists

    def holding(self, values: list[Any]) -> Column:
        "A column of the same rows, with other values."
        return Column(values, self.rows, self.as_list, self.lists)

    def __len__(self) -> int:
        return len(self.values)

    def row(self, i: int) -> str:
        rows = None if self.rows is None else self.rows[i : i + 1]
        return name_rows(rows, self.values[i], f"row {i}")


class Texts(Column):
    "Text in an Arrow array. Python's strings are made only when `values` is asked for."

    __slots__ = ("array", "_values")

    def __init__(self, array: Any, rows: Rows | None = None) -> None:
        self.array = array
        self._values: list[Any] | None = None
        self.rows = rows
        self.as_list = True
        self.lists = "structure"

    @property
    def values(self) -> list[Any]:  # type: ignore[override]
        if self._values is None:
            self._values = self.array.to_numpy(zero_copy_only=False).tolist()
        return self._values

    def __len__(self) -> int:
        return len(self.array)

    def __reduce__(self) -> tuple[object, ...]:
        "Pickling a slice of an Arrow array would send all of its buffers."
        return Column, (self.values, self.rows, True)


class Ragged:
    "Rows of unequal length, laid end to end. `values` is itself `Ragged` where inner axes vary."

    __slots__ = ("values", "lengths")

    def __init__(self, values: Array | Ragged, lengths: Array) -> None:
        self.values = values
        self.lengths = lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def tolist(self) -> list[Any]:
        values = self.values.tolist() if isinstance(self.values, Ragged) else self.values
        ends = np.cumsum(self.lengths).tolist()
        return [values[start:end] for start, end in zip([0, *ends], ends)]


def split(node: Any, path: Path = ()) -> tuple[Any, Mapping[Any, Any] | None]:
    "One level of a tree of columns: a node to `rebuild` from, and its fields (`None` for a leaf)."
    if not isinstance(node, Column):
        return node, children(node)
    if node.as_list:
        return node, None
    kinds = set(map(type, node.values))
    if type(None) in kinds or kinds <= COMMON_LEAVES:
        return node, None
    if list in kinds and _keeps_lists_whole(node, path):
        return node, None
    if kinds == {tuple} and len(set(map(len, node.values))) == 1:
        return node.values[0], {i: node.holding(list(v)) for i, v in enumerate(zip(*node.values))}
    return _split_values(node, path)


def _keeps_lists_whole(column: Column, path: Path) -> bool:
    if column.lists == "all fields":
        return bool(path) or any(map(_is_chat, column.values))
    if column.lists not in ("structure", "fields") or any(map(_is_chat, column.values)):
        return True
    return column.lists == "fields" and bool(path) and not any(map(_has_arrays, column.values))


def with_lists_whole(columns: object) -> Any:
    "The columns with the rule of a table's rows after a function, where they had that of torch."

    def kept(leaf: object, _: Path) -> object:
        if isinstance(leaf, Column) and leaf.lists == "structure" and not leaf.as_list:
            return Column(leaf.values, leaf.rows, lists="fields")
        return leaf

    return tree_map(kept, columns)


def _has_arrays(value: object) -> bool:
    return any(is_array_like(leaf) and not is_number_type(type(leaf)) for leaf, _ in leaves(value))


def _split_values(node: Column, path: Path) -> tuple[Any, Mapping[Any, Any] | None]:
    "`split` for values of any types, which must all have the same fields or none."
    each = [children(value) for value in node.values]
    first = each[0]
    keys = None if first is None else set(first)
    for i, fields in enumerate(each):
        if (None if fields is None else set(fields)) != keys:
            raise _other_structure(node, path, i, fields, first)
    if first is None:
        return node, None
    columns = {key: node.holding([f[key] for f in each if f]) for key in first}
    return _template(node.values, first), columns


def _other_structure(
    column: Column, path: Path, row: int, fields: Iterable[Any] | None, first: Iterable[Any] | None
) -> ValueError:
    def described(keys: Iterable[Any] | None) -> str:
        return "no fields" if keys is None else f"the fields {list(keys)}"

    message = (
        f"Cannot stack {field_name(path)}: {column.row(row)} has {described(fields)} but "
        f"{column.row(0)} has {described(first)}. {STRUCTURE_ADVICE}"
    )
    if is_list(column.values[row]):
        message += " A list is one array only if it holds numbers."
    if isinstance(column.rows, FileRows):
        message += " For JSON or tar, pass FileDataset the columns= to keep."
    return ValueError(message)


def _template(samples: list[Any], fields: Mapping[Any, object]) -> Any:
    "The first sample, with a list in place of each attribute that differs between the samples."
    template = samples[0]
    if names := attributes(template):
        template = rebuild(template, dict(fields))
        for name in names:
            values = [attributes(sample).get(name) for sample in samples]
            if any(value is not values[0] for value in values):
                vars(template)[name] = values
    return template


def _is_chat(value: Any) -> bool:
    "A list of dicts with text and no arrays is one value, such as a conversation."
    if not (is_list(value) and value and all(isinstance(item, dict) for item in value)):
        return False
    found = [leaf for leaf, _ in leaves(value)]
    return any(isinstance(leaf, str) for leaf in found) and not any(map(is_array, found))


def _is_words(value: Any) -> bool:
    return is_list(value) and bool(value) and all(isinstance(item, str | bytes) for item in value)


def transpose(
    node: Any, path: Path = (), leaf_for: Callable[[Column, Path], Ragged | None] | None = None
) -> Any:
    """Columns in which no `Column` holds structure any more. A list of strings is not structure, nor
    is a column that `leaf_for` converts."""
    if isinstance(node, Column) and any(map(_is_words, node.values)):
        return Column(node.values, node.rows, as_list=True)
    if leaf_for and isinstance(node, Column) and (leaf := leaf_for(node, path)) is not None:
        return leaf
    template, fields = split(node, path)
    if fields is None:
        return node
    return rebuild(template, {k: transpose(v, (*path, k), leaf_for) for k, v in fields.items()})


def is_numeric(values: list[Any]) -> bool:
    "Whether every value is a number, or an array or list of numbers."
    for kind in set(map(type, values)):
        if is_number_type(kind):
            continue
        alike: list[Any] = [value for value in values if type(value) is kind]
        if issubclass(kind, list):
            numeric = all(map(is_numbers, alike))
        else:
            numeric = is_array_like(alike[0]) and all(
                to_numpy(v).dtype.kind not in "OSUT" for v in alike
            )
        if not numeric:
            return False
    return True


def holds_numbers(column: Column, path: Path) -> bool:
    "`is_numeric`, whose error for a value that NumPy can't take names the row."
    try:
        return is_numeric(column.values)
    except TypeError:
        for row, value in enumerate(column.values):
            try:
                is_numeric([value])
            except TypeError as error:
                field = f" of {field_name(path)}" if path else ""
                raise TypeError(f"In {column.row(row)}{field}: {error}") from error
        raise


def _stack_leaf(leaf: object, path: Path) -> Any:
    if isinstance(leaf, Ragged):
        return leaf.tolist()
    if not isinstance(leaf, Column):
        return leaf
    if leaf.lists == "ragged" and any(map(is_list, leaf.values)):
        return _rows_as_arrays(leaf.values)
    if leaf.as_list or leaf.lists == "apart" or not leaf.values or not holds_numbers(leaf, path):
        return list(leaf.values)
    values = [
        v if isinstance(v, (int, float, list, np.generic)) else to_numpy(v) for v in leaf.values
    ]
    try:
        return exact_array(values, path)
    except ValueError:
        if (cause := _other_shape(leaf, values)) is None:
            raise
    raise ValueError(f"Cannot stack {field_name(path)}: {cause}. {_channels(values)}{PAD_ADVICE}")


def _channels(values: list[Any]) -> str:
    "Advice for arrays that differ in a short last axis, as mono and stereo do."
    shapes = [shape for shape in map(_shape, values) if shape and len(shape) > 1]
    counts = sorted({shape[-1] for shape in shapes})
    if len(counts) < 2 or counts[-1] > _MOST_CHANNELS:
        return ""
    return (
        f"If the last axis holds channels, rows have {' or '.join(map(str, counts))}, and padding "
        "would add blank ones. Make them equal, as mono=True does for audio. Is it a length? "
    )


def _rows_as_arrays(rows: list[Any]) -> list[Any]:
    "The rows, with an array in place of each flat list of numbers."
    numbers = {int, float, bool}
    return [np.array(r) if is_list(r) and set(map(type, r)) <= numbers else r for r in rows]


def _other_shape(column: Column, values: list[Any]) -> str | None:
    "Describe the first value whose shape keeps it from being stacked, if there is one."
    first = _shape(values[0])
    for row, shape in enumerate(map(_shape, values)):
        if shape is None:
            return f"{column.row(row)} holds lists of unequal length"
        if shape != first:
            return f"{column.row(row)} has shape {shape} but {column.row(0)} has {first}"
    return None


def _shape(value: Any) -> tuple[int, ...] | None:
    try:
        return tuple(np.shape(value))
    except ValueError:
        return None


def stack(columns: Any, path: Path = ()) -> Any:
    "Columns as a batch: arrays where the values are numbers, lists elsewhere."
    template, fields = split(columns, path)
    if fields is None:
        return _stack_leaf(columns, path)
    return rebuild(template, {key: stack(field, (*path, key)) for key, field in fields.items()})


def nested_lists(row: Any) -> list[Any]:
    """A row that is ragged inside, as nested lists of NumPy scalars: a list of arrays would be
    structure."""
    return [nested_lists(item) if isinstance(item, list | np.ndarray) else item for item in row]


def unstack(columns: Any) -> list[Any]:
    "Columns as a list of samples."
    if isinstance(columns, Column):
        return columns.values
    if isinstance(columns, Ragged):
        if isinstance(columns.values, Ragged):
            return nested_lists(columns.tolist())
        return columns.tolist()
    if (fields := children(columns)) is None:
        return list(columns)
    each = [unstack(field) for field in fields.values()]
    count = max(map(len, each), default=0)
    for i, field in enumerate(fields.values()):
        if count and not each[i] and not list(leaves(field)):  # such as an empty dict
            each[i] = [copy.deepcopy(field) for _ in range(count)]
    return [rebuild(columns, dict(zip(fields, row))) for row in zip(*each, strict=True)]


def convert(columns: Any, form: Form, path: Path = ()) -> Any:
    "Columns in the form that a collate takes."
    if form == "columns":
        return columns
    return stack(columns, path) if form == "batch" else unstack(columns)


def as_columns(batch: object) -> Any:
    "A batch, or a list of samples, as columns."
    return tree_map(lambda leaf, _: Column(leaf) if is_list(leaf) else leaf, batch, is_leaf=is_list)


def _field_names(node: object) -> list[str]:
    "A list of texts, such as a batch has, counts as one field."
    paths = (
        path[:-1] if isinstance(leaf, str | bytes) and isinstance(path[-1], int) else path
        for leaf, path in leaves(transpose(node))
        if path
    )
    return list(dict.fromkeys(map(dotted, paths)))


def focus(node: object, name: str | None) -> tuple[Any, Callable[[Any], Any]]:
    """The field at a dotted path of a sample or of columns, or with no name the whole; and a function
    that gives the node with another value there."""
    if name is None:
        return node, lambda value: value
    trail = []
    found = node
    rest = name
    while True:
        template, fields = split(found)
        keys = {str(key): key for key in fields or ()}
        head, _, tail = (rest, "", "") if rest in keys else rest.partition(".")
        if fields is None or head not in keys:
            raise ValueError(
                f"The samples have no field {name!r}. Their fields are {_field_names(node)}."
            )
        trail.append((template, fields, keys[head]))
        if head == rest:
            break
        found = fields[keys[head]]
        rest = tail

    def put(value: Any) -> Any:
        for template, fields, key in reversed(trail):
            value = rebuild(template, {**fields, key: value})
        return value

    return fields[keys[head]], put


def with_root(name: str) -> frozenset[str]:
    "A dotted path and its first key. Either may be the top-level field that holds it."
    return frozenset({name, name.partition(".")[0]})


def find_field(columns: object, name: str) -> Any:
    "The columns at a dotted path."
    return columns[name] if type(columns) is dict and name in columns else focus(columns, name)[0]
