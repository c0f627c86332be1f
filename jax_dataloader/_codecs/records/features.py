"""From `features.json` to the columns that TFDS's own reader would give."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from jax_dataloader._codecs.records.example import Examples, Parser, Shape, example_type, shaped
from jax_dataloader._columns.columns import Column
from jax_dataloader._columns.dtypes import named_dtype
from jax_dataloader._columns.tree import tree_map

_MOST_BYTES = 2**31  # of one compressed tensor, once it is inflated


def _inflated(data: bytes) -> bytes:
    try:
        inflated = (stream := zlib.decompressobj()).decompress(data, _MOST_BYTES)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if not stream.eof:
        raise ValueError("it is cut short, or larger than 2 GB")
    return inflated


class Leaf:
    "One stored tensor."

    def __init__(
        self,
        path: tuple[str, ...],
        outer: Shape,  # The length of the sequence that it is in, if any
        dtype: str,  # NumPy's name, "string" or "text"
        shape: Shape = (),
        encoding: str = "none",
        classes: int | None = None,  # If it is a label
    ) -> None:
        self.path = path
        self.key = "/".join(path)
        self.outer = outer
        self.shape = shape
        self.dtype = dtype
        self.encoding = encoding
        self.classes = classes

    def column(self, examples: Examples) -> Any:
        if self.encoding != "none":
            return self._decoded(examples)
        if self.dtype in ("string", "text", "object"):
            values, counts = examples.values(self.key, "bytes")
            if self.dtype == "text":
                values = np.fromiter((each.decode() for each in values), object)
        else:
            values, counts = examples.values(
                self.key, "float32" if "float" in self.dtype else "int64"
            )
            values = values.astype(
                named_dtype(self.dtype), copy=False
            )  # uint64 wraps, as it should
        return shaped(self.key, values, counts, (*self.outer, *self.shape))

    def _decoded(self, examples: Examples) -> Any:
        "Tensors that are stored as their bytes. With two free axes or more, the shapes lie beside them."
        apart = self.shape.count(-1) > 1
        blobs, counts = examples.values(f"{self.key}/value" if apart else self.key, "bytes")
        shapes: list[Any] = [self.shape] * len(blobs)
        if apart:
            shapes = (
                examples.values(f"{self.key}/shape", "int64")[0]
                .reshape(len(blobs), len(self.shape))
                .tolist()
            )
        try:
            raw = map(_inflated, blobs) if self.encoding == "zlib" else blobs
            arrays = [
                np.frombuffer(b, named_dtype(self.dtype)).reshape(s).copy()
                for b, s in zip(raw, shapes)
            ]
        except ValueError as error:
            raise ValueError(f"the feature {self.key!r} can't be decoded: {error}.") from None
        if -1 not in self.shape:
            values = np.array(arrays, named_dtype(self.dtype)).ravel()
            return shaped(
                self.key, values, counts * math.prod(self.shape), (*self.outer, *self.shape)
            )
        column = cast(Column, shaped(self.key, np.fromiter(arrays, object), counts, self.outer))
        return column if self.outer else Column(column.values, lists="apart")


def _tree(feature: Mapping[str, Any], path: tuple[str, ...], outer: Shape) -> Any:
    kind = (
        feature["pythonClassName"]
        .removeprefix("tensorflow_datasets.core.features.")
        .partition(".")[2]
    )
    if kind == "FeaturesDict" and (fields := feature.get("featuresDict", {}).get("features")):
        return {name: _tree(fields[name], (*path, name), outer) for name in sorted(fields)}
    if kind in ("Sequence", "Dataset") and not outer and (sequence := feature.get("sequence")):
        return _tree(sequence["feature"], path, (int(sequence.get("length", 0)),))
    if (
        kind in ("Tensor", "Scalar")
        and (tensor := feature.get("tensor"))
        and not tensor.get("optional")
    ):
        shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ())))
        encoding = tensor.get("encoding") or "none"
        if encoding != "none" or (*outer, *shape).count(-1) <= 1:
            return Leaf(path, outer, tensor["dtype"], shape, encoding)
    if kind == "ClassLabel" and "classLabel" in feature:
        return Leaf(path, outer, "int64", classes=int(feature["classLabel"].get("numClasses", 0)))
    if kind == "Text" and feature.get("text") == {}:
        return Leaf(path, outer, "text")
    if kind == "BBoxFeature":
        return Leaf(path, outer, "float32", (4,))
    if kind == "Image" and feature.get("image", {}).get("dtype") in ("uint8", "uint16"):
        return Leaf(path, outer, "string")
    raise ValueError(
        f"The feature {'.'.join(path)!r}, of type {kind}{' in a sequence' * bool(outer)}, can't be read "
        f"in its form. Leave {path[0] if path else 'it'!r} out with columns=."
    )


class ParseFeatures(Parser):
    def __init__(self, features: Mapping[str, Any], columns: list[str] | None) -> None:
        example_type()
        if "pythonClassName" not in features:
            raise ValueError(
                "features.json is in the form of an old TFDS. Renew it with a current one: "
                "tfds.builder_from_directory(path).info.write_to_directory(path)."
            )
        fields = features.get("featuresDict", {}).get("features", {})
        for name in set(columns or ()) - fields.keys():
            raise ValueError(f"There is no feature {name!r}. The features are {sorted(fields)}.")
        if columns:
            self.tree = {name: _tree(fields[name], (name,), ()) for name in columns}
        else:
            self.tree = _tree(features, (), ())

    def __repr__(self) -> str:
        return "TFDSDataset"

    def parse(self, examples: Examples) -> Any:
        return tree_map(lambda leaf, _: leaf.column(examples), self.tree)
