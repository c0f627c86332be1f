"""Refuse to join datasets that give one class different numbers.

The names are those of a Hugging Face `ClassLabel`, or the `classes` of a folder of ours. A part with
a function that may have renumbered or dropped its labels isn't compared.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from jax_dataloader._base.checks import is_a
from jax_dataloader._loader.registry import Registry
from jax_dataloader._steps.map import Step
from jax_dataloader._steps.select import Selection


def _class_labels(feature: Any, field: str) -> Iterator[tuple[str, Sequence[str]]]:
    if isinstance(feature, Mapping):
        for key, inner in feature.items():
            yield from _class_labels(inner, f"{field}.{key}" if field else key)
    elif is_a(feature, "datasets", "ClassLabel"):
        yield field, feature.names
    elif hasattr(feature, "feature"):  # a list, such as a tag for each word
        yield from _class_labels(feature.feature, field)


def _classes(dataset: Any) -> Iterator[tuple[str, Sequence[str]]]:
    "Each field of labels, with its classes in the order of their numbers."
    if is_a(dataset, "datasets", "Dataset") and dataset.format["type"] != "custom":
        features, form = dataset.features, dataset.format
        shown = features if form["output_all_columns"] else form["columns"]
        yield from _class_labels({name: features[name] for name in features if name in shown}, "")
    elif is_a(dataset, "datasets", "IterableDataset"):
        yield from _class_labels(dataset.features, "")
    elif (
        is_a(dataset, "jax_dataloader._datasets.folder", "MediaFolder") and dataset._opens_itself()
    ):
        yield "label", dataset.classes


def _may_change(step: object, field: str) -> bool:
    if isinstance(step, Selection):
        return field.partition(".")[0] not in {
            path[0] for path, names in step.choices.items() if path[0] == names[0].partition(".")[0]
        }
    if not isinstance(step, Step) or step.purpose[0] == "filter":
        return False
    return step.replaces_rows or f"{field}.".startswith(f"{step.field}.")


class ClassNumbers:
    "The numbers that the parts of one concatenation or mixture have given to classes."

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.known: dict[tuple[str, str], tuple[int, str]] = {}  # by field and class; with the part

    @contextmanager
    def opening(self, part: str) -> Iterator[None]:
        "Compare the datasets that are opened within this block with those of earlier parts."
        registry = self.registry
        lists: list[list[Any]] = [
            registry.sources,
            registry.streams,
            registry.steps,
            registry.shared,
        ]
        before = list(map(len, lists))
        yield
        sources, streams, steps, shared = (each[n:] for each, n in zip(lists, before))
        datasets = [dataset for dataset, _ in sources] + [s.adapter.iterable for s in streams]
        found = [each for dataset in datasets for each in _classes(dataset)]
        for field, classes in found:
            if not any(_may_change(step, field) for step in steps + shared):
                self._add(part, field, classes)

    def _add(self, part: str, field: str, classes: Sequence[str]) -> None:
        for number, name in enumerate(classes):
            first, other = self.known.setdefault((field, name), (number, part))
            if first != number and other != part and classes[first : first + 1] != [name]:
                raise ValueError(
                    f"In field {field!r}, the class {name!r} is {first} in {other} but {number} in "
                    f"{part}. Renumber one with jdl.as_dataset(part).map(fn, field={field!r}), or "
                    "give folders the same classes=. If the dataset's own map has renumbered it, "
                    "pass that map the new names as features=. If you don't need the field, drop it before "
                    "joining, with jdl.as_dataset(part).select_columns(...)."
                )
