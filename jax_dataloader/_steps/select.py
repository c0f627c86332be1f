"""Keep, order and rename the fields of rows, without reading the others."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._columns.columns import Column, convert, find_field, split, unstack, with_root
from jax_dataloader._columns.joining import distinct_layouts
from jax_dataloader._columns.tree import Path, dotted, leaves, snapshot, tree_map
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.arrow import Table
from jax_dataloader._sources.base import Chunks, Reader, Source, Want
from jax_dataloader._sources.traits import Traits
from jax_dataloader._steps.map import Mapped, Step

# Where each field goes, and the dotted paths that it may come from.
Choices: TypeAlias = dict[Path, tuple[str, ...]]


def _has(row: object, name: str) -> bool:
    try:
        return find_field(row, name) is not None
    except ValueError:
        return False


def _as_keyed(row: object, path: Path) -> Path:
    "A key that has dots of its own, as LeRobot's do, stays one key."
    for depth in range(len(path) - 1):
        fields = split(row)[1] or {}
        if (rest := dotted(path[depth:])) in fields:
            return (*path[:depth], rest)
        row = fields.get(path[depth])
    return path


def _nested(fields: Mapping[Path, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*parents, key), value in fields.items():
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = value
    return tree


class Selection(Step):
    "It runs none of the user's code and draws nothing, so it takes no place among the steps."

    runs_code = False

    def __init__(self, choices: Choices) -> None:
        super().__init__(self.of_row, True, "select_columns", -1)
        self.replaces_rows = False
        self.choices = choices
        self.needed = frozenset(
            n for names in choices.values() for name in names for n in with_root(name)
        )
        self.top_level = all(len(path) == len(names) == 1 for path, names in choices.items())
        self.renamed_nulls: dict[frozenset[Path], frozenset[Path]] = {}

    def traits(self, before: Traits) -> Traits:
        return before

    def layouts(self, before: list[Any]) -> list[Any]:
        after = []
        for layout in before:
            with suppress(ValueError):  # reading a row tells of a missing field
                after.append(self.of_columns(layout))
        return distinct_layouts(after)

    def of_row(self, row: object) -> dict[str, Any]:
        "Also of columns, if each field has one path."
        fields = {}
        for path, names in self.choices.items():
            name = names[0]
            if len(names) > 1:
                name = next((each for each in names if _has(row, each)), name)
            fields[_as_keyed(row, path)] = find_field(row, name)
        return _nested(fields)

    def of_columns(self, columns: Any) -> Any:
        has_alternatives = any(len(names) > 1 for names in self.choices.values())
        if isinstance(columns, Column):
            return columns.holding([snapshot(self.of_row(row)) for row in columns.values])
        if has_alternatives and any(_has_nulls(leaf) for leaf, _ in leaves(columns)):
            return Column(list(map(self.of_row, unstack(columns))), lists="values")
        return self.of_row(columns)

    def _of_table(self, source: Table) -> Source:
        old = {names[0]: path[0] for path, names in self.choices.items()}
        if list(old) == list(old.values()) == source.names:
            return source
        if source.known is not None and source.known not in self.renamed_nulls:
            kept = frozenset((old[top], *rest) for top, *rest in source.known if top in old)
            self.renamed_nulls[source.known] = kept  # tables merge if they share this object
        table = source.table.select(list(old)).rename_columns(list(old.values()))
        return Table(table, None, self.renamed_nulls.get(source.known))

    def __call__(self, source: Source) -> Source:
        "Arrays and decoded tables stay what they are, and so keep their fast paths."
        if isinstance(source, ArraySource) and source.traits.pure:
            return ArraySource(self.of_row(source.given), source.traits.stacked)
        if type(source) is Table and self.top_level and not source.decoders:
            wanted = [names[0] for names in self.choices.values()]
            if len(set(wanted) & set(source.names)) == len(wanted):
                return self._of_table(source)
        return _SelectedColumns(source.narrowed(self.needed), self)

    def sources_of(self, wanted: frozenset[str]) -> frozenset[str]:
        "From dotted paths in the result to those that they come from."
        found = set()
        for path, names in self.choices.items():
            out = dotted(path)
            for each in wanted:
                if f"{each}.".startswith(f"{out}."):
                    found |= {name + each[len(out) :] for name in names}
                elif out.startswith(f"{each}."):
                    found |= set(names)
        return frozenset(found)


def _has_nulls(leaf: object) -> bool:
    return isinstance(leaf, Column) and any(value is None for value in leaf.values)


class _SelectedColumns(Mapped):
    step: Selection

    def layouts(self) -> list[Any]:
        return list(map(self.step.of_columns, self.inner.layouts()))

    def lengths(self, field: str, rows: Array) -> Array | None:
        names = self.step.sources_of(frozenset({field}))
        return self.inner.lengths(min(names), rows) if len(names) == 1 else None

    def narrowed(self, names: frozenset[str]) -> Source:
        return self

    def chunks(self) -> Chunks | None:
        chunks = super().chunks()
        inner = self.inner.chunks()
        if not (chunks and inner):
            return None
        return chunks._replace(conform=lambda: list(map(self.step.of_columns, inner.conform())))

    def reader(self, want: Want) -> Reader:
        step = self.step
        if want.only:
            kept = {
                p: names for p, names in step.choices.items() if with_root(dotted(p)) & want.only
            }
            step = Selection(kept) if kept else step
        inner_want = want.unstacked()._replace(
            only=step.needed, exact=step.sources_of(want.exact), raw=step.sources_of(want.raw)
        )
        read = self.inner.reader(inner_want._replace(unconverted=want.as_given))

        def reader(rows: Array, visit: Visit | None) -> Any:
            data = read(rows, visit)
            try:
                if want.form == "samples":
                    return [snapshot(step.of_row(sample)) for sample in data]
                return convert(tree_map(_own, step.of_columns(data)), want.form)
            except ValueError:
                # An error about a missing field should list all that there are.
                step.of_columns(self.inner.reader(Want("columns"))(rows, visit))
                raise

        return reader


def _own(leaf: Any, _: Path) -> Any:
    "Fields that are read with `only` may still be the source's own objects."
    if isinstance(leaf, Column) and not set(map(type, leaf.values)) <= {str, bytes, int, float}:
        return leaf.holding(list(map(snapshot, leaf.values)))
    return leaf
