"""Records of `tf.train.Example`, as a column for each feature.

The protobuf runtime parses. Its message type is declared here, in a pool of our own, so it can't
clash with TensorFlow's.
"""

from __future__ import annotations

import itertools
import math
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array, require
from jax_dataloader._base.transform import Transform
from jax_dataloader._columns.columns import Column, Ragged, unstack

_DECLARATION = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type: TYPE_MESSAGE type_name: ".Bytes" oneof_index: 0 }
  field { name: "float32" number: 2 type: TYPE_MESSAGE type_name: ".Floats" oneof_index: 0 }
  field { name: "int64" number: 3 type: TYPE_MESSAGE type_name: ".Ints" oneof_index: 0 }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Features.FeatureEntry" }
  nested_type {
    name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" }
  }
}
message_type {
  name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" }
  field { name: "feature_lists" number: 2 type: TYPE_BYTES }
}
"""
Shape: TypeAlias = "tuple[int, ...]"  # with at most one -1


@cache
def example_type() -> Any:
    descriptors, pools, factory, text = (
        require(f"google.protobuf.{name}", "records")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory", "text_format")
    )
    pool = pools.DescriptorPool()
    pool.Add(text.Parse(_DECLARATION, descriptors.FileDescriptorProto()))
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


class Examples:
    "Some parsed records."

    def __init__(self, records: list[Any]) -> None:
        parse = example_type().FromString
        self.maps = []
        self.sequences = False
        for record in records:
            if not isinstance(record, bytes):
                raise TypeError(
                    f"An Example is bytes, but got {record!r:.60}. For a field of a row, pass field=."
                )
            try:
                example = parse(record)
            except Exception as error:
                raise ValueError("the record is not a tf.train.Example.") from error
            if record and not example.HasField("features"):
                raise ValueError("the record is not a tf.train.Example.")
            self.maps.append(example.features.feature)
            self.sequences |= bool(example.feature_lists)

    def names(self) -> list[str]:
        if self.sequences:
            raise ValueError(
                "the record is a SequenceExample, of which only the context can be read, by name."
            )
        return sorted({name for each in self.maps for name in each})

    def values(
        self, name: str, kind: str | None = None, optional: bool = False
    ) -> tuple[Array, Array]:
        """A feature's values in all records, end to end, and how many each has. Bytes are objects.
        A record that lacks an `optional` feature has none."""
        features = [each.get(name) for each in self.maps]
        for i, each in enumerate(self.maps):
            if features[i] is None and optional:
                features[i] = example_type()().features.feature[name]
            elif features[i] is None:
                raise ValueError(
                    f"the record has no feature {name!r}. Its features are {sorted(each)}."
                )
        kinds = set(filter(None, {kind, *(feature.WhichOneof("kind") for feature in features)}))
        if len(kinds) > 1:
            raise ValueError(
                f"the feature {name!r} should have one type, but has {' and '.join(sorted(kinds))}."
            )
        kind = kinds.pop() if kinds else "int64"
        lists = [getattr(feature, kind).value for feature in features]
        counts = np.fromiter(map(len, lists), np.int64)
        dtype = object if kind == "bytes" else kind
        if kind != "bytes" and counts.sum() > 16 * len(counts):
            return np.concatenate([np.asarray(values, dtype) for values in lists]), counts
        return np.fromiter(itertools.chain.from_iterable(lists), dtype), counts


def shaped(name: str, values: Array, counts: Array, shape: Shape) -> Array | Ragged | Column:
    "A column whose rows have that shape. With a -1 in it, the column is a list in every batch."
    cells = abs(math.prod(shape))
    free = -1 in shape
    if (wrong := counts % max(cells, 1) != 0 if free else counts != cells).any():
        raise ValueError(
            f"the feature {name!r} has {counts[wrong][0]} values, which don't fit the shape {shape}."
        )
    objects = values.dtype.kind == "O"
    if not free:
        stacked = values.reshape(len(counts), *shape)
        return Column(stacked.tolist(), as_list=True) if objects else stacked
    if shape[0] == -1 and not objects:
        return Ragged(values.reshape(-1, *shape[1:]), counts // cells)
    rows = [row.reshape(shape) for row in np.split(values, counts.cumsum()[:-1])]
    if objects:
        return Column([row.tolist() for row in rows], as_list=True)
    return Column(rows, lists="apart")


class Parser(Transform):
    "From records to dicts."

    def parse(self, examples: Examples) -> Any:
        raise NotImplementedError

    def column(self, values: Any, draws: Array) -> Any:
        return self.parse(Examples(unstack(values)))

    def __call__(self, record: bytes) -> Any:
        return unstack(self.parse(Examples([record])))[0]
