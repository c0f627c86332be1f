"""From `features.json` to the columns that TFDS's own reader would give."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._codecs.images.decode import open_picture
from jax_dataloader._codecs.records.example import Examples, Parser, Shape, example_type, shaped
from jax_dataloader._columns.columns import Column, Ragged
from jax_dataloader._columns.dtypes import named_dtype
from jax_dataloader._columns.tree import dotted, leaves, tree_map

_MOST_BYTES = 2**31  # of one compressed tensor, once it is inflated


def _inflated(data: bytes) -> bytes:
    try:
        stream = zlib.decompressobj()
        inflated = stream.decompress(data, _MOST_BYTES)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if not stream.eof:
        raise ValueError("it is cut short, or larger than 2 GB")
    return inflated


def _float_image(png: bytes) -> Array:
    "TFDS keeps the four bytes of each float in the channels of a PNG."
    return np.array(open_picture(png, None, False).array).view(np.float32)


def _as_text(name: str, values: Array) -> Array:
    try:
        return np.fromiter((each.decode() for each in values), object)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"the feature {name!r} has text that isn't UTF-8: {error.object!r:.60}. Leave it out "
            "with columns=, or read its bytes with "
            f"jdl.FileDataset(dataset.files).map(jdl.ParseExample({{{name!r}: (-1,)}}))."
        ) from None


def _in_groups(items: list[Any], lengths: Array) -> list[Any]:
    ends = lengths.cumsum().tolist()
    return [items[start:end] for start, end in zip([0, *ends], ends)]


@dataclass(frozen=True)
class Leaf:
    "One stored tensor."

    path: tuple[str, ...]
    outer: Shape  # the lengths of the sequences that it is in, with -1 for any
    dtype: str  # NumPy's name, "string" or "text"
    shape: Shape = ()
    encoding: str = "none"  # or "bytes", "zlib" or "png"
    optional: bool = False
    classes: int | None = None  # if it is a label

    @property
    def key(self) -> str:
        return "/".join(self.path)

    def column(self, examples: Examples) -> Any:
        if len(self.outer) <= 1:
            return self._flat(examples, self.outer, "")
        flat = self._flat(examples, (-1,), "/ragged_flat_values")
        key = f"{self.key}/value" if self._shapes_lie_apart else self.key
        levels = [
            examples.values(f"{key}/ragged_row_lengths_{i}", "int64")
            for i in range(len(self.outer) - 1)
        ]
        return self._nested(flat, [levels[0][1], *(lengths for lengths, _ in levels)])

    def _nested(self, flat: Ragged | Column, lengths: list[Array]) -> Any:
        "Sequences in sequences, from all their items and the lengths at each level."
        if isinstance(flat, Column):
            items = [item for row in flat.values for item in row]
            for each in reversed(lengths):
                items = _in_groups(items, each)
            return flat.holding(items)
        values = flat.values
        for declared, each in reversed(list(zip(self.outer, lengths))):
            if declared >= 0 and isinstance(values, np.ndarray):
                values = values.reshape(len(each), declared, *values.shape[1:])
            else:
                values = Ragged(values, each)
        return values

    @property
    def _shapes_lie_apart(self) -> bool:
        return self.encoding in ("bytes", "zlib") and self.shape.count(-1) > 1

    def _flat(self, examples: Examples, outer: Shape, suffix: str) -> Any:
        if self.encoding != "none":
            return self._decoded(examples, outer, suffix)
        is_text = self.dtype in ("string", "text", "object")
        kind = "float32" if "float" in self.dtype else "int64"
        values, counts = examples.values(
            self.key + suffix, "bytes" if is_text else kind, self.optional
        )
        if self.dtype == "text":
            values = _as_text(self.key + suffix, values)
        elif not is_text:  # uint64 wraps, as it should
            values = values.astype(named_dtype(self.dtype), copy=False)
        shape = (*outer, *self.shape)
        if self.optional and -1 not in shape:
            values, counts = _with_defaults(values, counts, math.prod(shape))
        return shaped(self.key, values, counts, shape)

    def _array(self, blob: bytes, shape: Shape) -> Array:
        if self.encoding == "png":
            return _float_image(blob)
        raw = _inflated(blob) if self.encoding == "zlib" else blob
        return np.frombuffer(raw, named_dtype(self.dtype)).reshape(shape).copy()

    def _decoded(self, examples: Examples, outer: Shape, suffix: str) -> Any:
        "Tensors that are stored as their bytes."
        key = f"{self.key}/value" if self._shapes_lie_apart else self.key
        blobs, counts = examples.values(key + suffix, "bytes")
        shapes: list[Any] = [self.shape] * len(blobs)
        if self._shapes_lie_apart:
            numbers, _ = examples.values(f"{self.key}/shape{suffix}", "int64")
            shapes = numbers.reshape(len(blobs), len(self.shape)).tolist()
        try:
            arrays = list(map(self._array, blobs, shapes))
        except ValueError as error:
            raise ValueError(f"the feature {self.key!r} can't be decoded: {error}.") from None
        if -1 not in self.shape:
            values = np.array(arrays, named_dtype(self.dtype)).ravel()
            return shaped(self.key, values, counts * math.prod(self.shape), (*outer, *self.shape))
        column = cast(Column, shaped(self.key, np.fromiter(arrays, object), counts, outer))
        return Column(column.values, lists="apart")


def _with_defaults(values: Array, counts: Array, cells: int) -> tuple[Array, Array]:
    "Where an optional tensor is absent, TFDS gives the least value of its dtype."
    least: Any = b"" if values.dtype.kind == "O" else False
    if values.dtype.kind in "iu":
        least = np.iinfo(values.dtype).min
    elif values.dtype.kind == "f":
        least = np.finfo(values.dtype).min
    full = np.where(counts, counts, cells)
    filled = np.full(full.sum(), least, values.dtype)
    filled[(counts > 0).repeat(full)] = values
    return filled, full


def _shape(content: Mapping[str, Any]) -> Shape:
    return tuple(map(int, content.get("shape", {}).get("dimensions", ())))


def _tensor(content: Mapping[str, Any], path: tuple[str, ...], outer: Shape) -> Leaf:
    encoding = content.get("encoding", "").lower() or "none"
    return Leaf(
        path, outer, content["dtype"], _shape(content), encoding, bool(content.get("optional"))
    )


def _image(content: Mapping[str, Any], path: tuple[str, ...], outer: Shape) -> Leaf:
    "Encoded images stay bytes, except floats, which no transform could tell from colours."
    if content.get("dtype") == "float32":
        return Leaf(path, outer, "float32", _shape(content), "png")
    return Leaf(path, outer, "string")


def _leaves(kind: str, feature: Mapping[str, Any], path: tuple[str, ...], outer: Shape) -> Any:
    "Of a feature that holds no others; `None` if it isn't known."
    if kind in ("Tensor", "Scalar") and "tensor" in feature:
        return _tensor(feature["tensor"], path, outer)
    if kind == "Audio" and (audio := feature.get("audio")):
        return (
            Leaf(path, outer, "string") if audio.get("lazyDecode") else _tensor(audio, path, outer)
        )
    if kind == "ClassLabel" and "classLabel" in feature:
        return Leaf(path, outer, "int64", classes=int(feature["classLabel"].get("numClasses", 0)))
    if kind == "Text" and feature.get("text") == {}:
        return Leaf(path, outer, "text")
    if kind == "BBoxFeature":
        return Leaf(path, outer, "float32", (4,))
    if kind in ("Image", "LabeledImage") and "image" in feature:
        return _image(feature["image"], path, outer)
    if kind == "Video" and "video" in feature:
        frames = _shape(feature["video"])[:1] or (-1,)
        return Leaf(path, (*outer, *frames), "string")
    if kind == "Translation" and "translation" in feature:
        languages = sorted(feature["translation"]["languages"])
        return {name: Leaf((*path, name), outer, "text") for name in languages}
    if kind == "TranslationVariableLanguages":
        return {
            name: Leaf((*path, name), (*outer, -1), "text") for name in ("language", "translation")
        }
    return None


def _tree(feature: Mapping[str, Any], path: tuple[str, ...], outer: Shape) -> Any:
    "A `Leaf` for each tensor, and the name of its type for each feature that can't be read."
    module_and_class = feature["pythonClassName"].removeprefix("tensorflow_datasets.core.features.")
    kind = module_and_class.partition(".")[2]
    if kind == "FeaturesDict" and "featuresDict" in feature:
        fields = feature["featuresDict"].get("features", {})
        return {name: _tree(fields[name], (*path, name), outer) for name in sorted(fields)}
    if kind in ("Sequence", "Dataset") and (sequence := feature.get("sequence")):
        return _tree(sequence["feature"], path, (*outer, int(sequence.get("length", 0))))
    return _leaves(kind, feature, path, outer) or kind


def _is_leaf(node: object) -> bool:
    return isinstance(node, Leaf)


def _chosen(tree: Any, columns: list[str]) -> dict[str, Any]:
    "The features at these dotted paths, nested as they are."
    found = list(leaves(tree, is_leaf=lambda node: _is_leaf(node) or node == {}))
    chosen: dict[str, Any] = {}
    for name in columns:
        inside = [(leaf, path) for leaf, path in found if f"{dotted(path)}.".startswith(f"{name}.")]
        if not inside:
            known = [dotted(path) for _, path in found]
            raise ValueError(f"There is no feature {name!r}. The features are {known}.")
        for leaf, (*parents, key) in inside:
            node = chosen
            for parent in parents:
                node = node.setdefault(parent, {})
            node[key] = leaf
    return chosen


class ParseFeatures(Parser):
    def __init__(self, features: Mapping[str, Any], columns: list[str] | None) -> None:
        example_type()
        if "pythonClassName" not in features:
            raise ValueError(
                "features.json is in the form of an old TFDS. Renew it with a current one: "
                "tfds.builder_from_directory(path).info.write_to_directory(path)."
            )
        tree = _tree(features, (), ())
        self.tree = _chosen(tree, columns) if columns else tree
        self.leaves = {dotted(path): leaf for leaf, path in leaves(self.tree, is_leaf=_is_leaf)}
        if not self.leaves:
            raise ValueError("The features to read are all empty dicts. Name others in columns=.")
        for name, leaf in self.leaves.items():
            if not isinstance(leaf, Leaf):
                raise ValueError(
                    f"The feature {name!r}, of type {leaf}, can't be read in its form. Leave it out "
                    "with columns=."
                )

    def __repr__(self) -> str:
        return "TFDSDataset"

    def parse(self, examples: Examples) -> Any:
        return tree_map(lambda leaf, _: leaf.column(examples), self.tree, is_leaf=_is_leaf)
