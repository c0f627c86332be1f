"""Read a `datasets.IterableDataset` as its own iteration would, on a copy of it.

Such a stream is a tree of private iterables, one for each call of `map`, `shuffle` and the like.
This adapter looks at their classes to decide three things. `tests/streams/test_private_names.py` fails if
the names change.

- May the loader set the epoch? Not with `skip`, `take`, `add_column` or `with_indices`. A new epoch
  reshuffles what lies under them, so rows would cross between splits, or get another row's label.
- Is its own state whole? Only if every class is one whose source shows that. A shuffle buffer's
  rows, for one, are not saved.
- Can it be read in Arrow tables? Only where the tree makes them itself. Converting samples would
  encode images again.
"""

from __future__ import annotations

import copy
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import numpy as np

from jax_dataloader._adapters.base import (
    Adapter,
    Reading,
    chunked,
    shards_would_differ,
    splits_other_orders,
)
from jax_dataloader._base.checks import Array, reads_like
from jax_dataloader._base.permute import hash_key
from jax_dataloader._columns.columns import Column
from jax_dataloader._columns.tree import snapshot
from jax_dataloader._sources.arrow import Table
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.held import Items
from jax_dataloader._sources.huggingface import feature_decoders, recordings
from jax_dataloader._streams.base import Run

_WHOLE_STATE = {
    "ExamplesIterable",
    "ArrowExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "FormattedExamplesIterable",
    "SelectColumnsIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "SkipExamplesIterable",
    "TakeExamplesIterable",
}
_CUTS = {"SkipExamplesIterable", "TakeExamplesIterable"}
_BUFFER = "BufferShuffledExamplesIterable"
_TABLE_FORMATS = ("arrow", "pandas", "polars")
_BATCHING = ("_batch_fn", "_batch_arrow_table")  # the functions that `batch` maps
_SIDE_BY_SIDE = 8  # files that are read at once, each from its own part of the list of files


def _nodes(node: Any) -> list[Any]:
    if hasattr(node, "ex_iterable"):
        inner = [node.ex_iterable]
    else:
        inner = getattr(node, "ex_iterables", [])
    return [node, *(each for child in inner for each in _nodes(child))]


def _copy_nodes(node: Any) -> Any:
    "Iterating keeps its state in the nodes, which streams made from one another share."
    node = copy.copy(node)
    if hasattr(node, "ex_iterable"):
        node.ex_iterable = _copy_nodes(node.ex_iterable)
    if hasattr(node, "ex_iterables"):
        node.ex_iterables = list(map(_copy_nodes, node.ex_iterables))
    return node


def _is_unseeded(node: Any) -> bool:
    "NumPy seeds a generator that was given no seed with 128 bits from the system."
    bits = getattr(getattr(node, "generator", None), "bit_generator", None)
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", 0)
    if bits is None or not isinstance(entropy, int) or entropy < 2**96:
        return False
    # A copy of a generator that NumPy 1 has made has entropy that it doesn't use.
    return bool(type(bits)(entropy).state["state"].get("inc") == bits.state["state"].get("inc"))


def _numbers_moving_rows(node: Any) -> bool:
    "Whether it gives its function the numbers of rows that a new epoch would reorder."
    if not getattr(node, "with_indices", False):
        return False
    return any(each.num_shards > 1 or hasattr(each, "generator") for each in _nodes(node))


def _has_tail(node: Any) -> bool:
    "Whether it drops its last rows, or makes a short batch of them."
    function = getattr(getattr(node, "function", None), "__name__", None)
    return bool(getattr(node, "drop_last_batch", False)) or function in _BATCHING


def _in_turn(readers: list[Iterator[Source]]) -> Iterator[Source]:
    for sources in zip_longest(*readers):
        yield from filter(None, sources)


class _TypedItems(Items):
    "Samples whose batches take their dtypes from the stream's features."

    def __init__(self, items: list[Any], types: dict[str, Any]) -> None:
        super().__init__(items, stacked=True, lists="ragged")
        self.types = types

    def columns(self, rows: Array, want: Want) -> Any:
        import pyarrow as pa

        samples = self.samples(rows, want)
        columns = {}
        exact = {name.partition(".")[0] for name in want.exact} | want.exact
        for name in dict.fromkeys(key for sample in samples for key in sample):
            values = [sample.get(name) for sample in samples]
            kind = self.types.get(name)
            columns[name] = Column(values, lists="ragged")
            if kind is not None and name not in exact and not _has_other_keys(values, kind):
                with suppress(pa.ArrowException, OverflowError):  # then the values stay as they are
                    columns[name] = _as_typed(values, kind)
        return columns


def _has_other_keys(values: list[Any], kind: Any) -> bool:
    "Whether a dict in `values` has a key that their Arrow type lacks, and so would drop."
    if "struct<" not in str(kind):
        return False
    if hasattr(kind, "value_type"):
        lists = (value for value in values if isinstance(value, list | np.ndarray))
        return _has_other_keys([item for items in lists for item in items], kind.value_type)
    dicts = [value for value in values if isinstance(value, dict)]
    fields = {kind.field(i).name: kind.field(i).type for i in range(kind.num_fields)}
    if any(each.keys() - fields.keys() for each in dicts):
        return True
    return any(_has_other_keys([each.get(k) for each in dicts], v) for k, v in fields.items())


def _as_typed(values: list[Any], kind: object) -> Any:
    import pyarrow as pa

    plain = [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
    if isinstance(kind, pa.ExtensionType):
        array = pa.ExtensionArray.from_storage(kind, pa.array(plain, kind.storage_type))
    else:  # a cast refuses to cut 0.5 to an integer, which building the array would do
        array = pa.array(plain, kind) if "int" not in str(kind) else pa.array(plain).cast(kind)
    return Table(pa.table({"values": array})).columns(np.arange(len(values)), Want())["values"]


class HuggingFaceStream(Adapter):
    stacked = on_a_copy = True
    format_1 = False  # read as the releases that saved format 1 did

    def __init__(self, dataset: Any) -> None:
        self.iterable = dataset
        self.user_sets_epoch = False
        self.kinds = {type(node).__name__ for node in _nodes(dataset._ex_iterable)}
        self.format = dataset._formatting and dataset._formatting.format_type
        features = dataset.features
        self.decoders = feature_decoders(features, dataset._token_per_repo_id)
        self.typed = features is not None and self.format in (None, "arrow")
        self.gives_tables = self.format in _TABLE_FORMATS
        self.numbered = any(map(_numbers_moving_rows, _nodes(dataset._ex_iterable)))
        self.has_tail = any(map(_has_tail, _nodes(dataset._ex_iterable)))

    def _epoch(self, epoch: int) -> int:
        self.user_sets_epoch |= self.iterable.epoch != 0
        steered = self.format_1 or not (self.kinds & _CUTS or self.numbered)
        return epoch if steered and not self.user_sets_epoch else int(self.iterable.epoch)

    def _copy(self, nodes: Any, formatting: Any) -> Any:
        from datasets import IterableDataset

        given = self.iterable
        nodes = _copy_nodes(nodes)
        info = given.info.copy()
        for name in recordings(info.features):
            info.features[name].decode = False
        return IterableDataset(
            nodes, info, given.split, formatting, given._distributed, given._token_per_repo_id
        )

    def _in_tables(self) -> bool:
        "A shuffle buffer mixes tables and samples differently, so it must get what it would alone."
        given = self.iterable
        nodes = self.iterable._ex_iterable
        torch = sys.modules.get("torch")
        if self.format_1:
            return self.typed
        if self.gives_tables:
            return True
        if not (self.typed and nodes.iter_arrow) or (torch and torch.utils.data.get_worker_info()):
            return False
        return bool(
            _BUFFER not in self.kinds or given._formatting or nodes.features != given.features
        )

    def with_files_shuffled(self) -> Adapter | None:
        given = self.iterable
        # A function that gets row numbers may choose a split by them, as `skip` and `take` do.
        numbered = any(getattr(node, "with_indices", False) for node in _nodes(given._ex_iterable))
        if self.kinds & {*_CUTS, _BUFFER} or numbered or given._starting_state_dict:
            return None
        if given._ex_iterable.num_shards < 2:
            return None
        other = copy.copy(self)
        other.shuffles_files = True
        return other

    def _shuffled_parts(self, run: Run) -> list[Any]:
        "Trees that give the stream's rows between them, each with its files in a new order."
        given = self.iterable
        nodes = given._ex_iterable
        torch = sys.modules.get("torch")
        if given._distributed or (torch and torch.utils.data.get_worker_info()):
            # The stream will split the files itself, so all hosts need one order at any seed.
            return [nodes.shuffle_data_sources(np.random.default_rng(0))]
        parts = [nodes]
        # One line of steps, with no other stream mixed in. Each part would have a tail of its own.
        if self.kinds <= _WHOLE_STATE and not self.has_tail:
            count = min(nodes.num_shards, _SIDE_BY_SIDE)
            parts = [nodes.shard_data_sources(count, i, contiguous=True) for i in range(count)]
        generators = np.random.default_rng(hash_key(run.seed, "files")).spawn(len(parts))
        return [part.shuffle_data_sources(each) for part, each in zip(parts, generators)]

    def read(self, iterable: Any, run: Run, size: int, state: Any) -> Reading:
        if not self.shuffles_files:
            return self._read(self.iterable._ex_iterable, run, size, state)
        parts = self._shuffled_parts(run)
        share = math.ceil(size / len(parts))
        return _in_turn([self._read(part, run, share, None)[0] for part in parts]), None

    def _loaded_state(self, epoch: int) -> Any:
        "The state that the user has loaded into the dataset, if it is of this epoch."
        loaded = self.iterable._starting_state_dict
        return None if loaded and loaded["epoch"] != epoch else loaded

    def _read(self, nodes: Any, run: Run, size: int, state: Any) -> Reading:
        from datasets.iterable_dataset import FormattingConfig

        given = self.iterable
        epoch = self._epoch(run.epoch)
        loaded = self._loaded_state(epoch if self.user_sets_epoch else run.epoch)
        tables = self._in_tables() and (not loaded or self.gives_tables)
        view = self._copy(nodes, FormattingConfig("arrow") if tables else given._formatting)
        view.set_epoch(epoch)
        view.load_state_dict(state or loaded)
        trusted = view if self.kinds <= _WHOLE_STATE and not given._distributed else None
        if tables:
            return (Table(table, self.decoders) for table in view.iter(size)), trusted
        schema = given.features.arrow_schema if self.typed else ()
        types = {field.name: field.type for field in schema if field.name not in self.decoders}
        return (_TypedItems(items, types) for items in chunked(map(snapshot, view), size)), trusted

    def for_format_1(self, epoch: int) -> Adapter:
        old = copy.copy(self)
        old.format_1 = True
        if old._epoch(epoch) != self._epoch(epoch):
            warnings.warn(
                "This state was saved by a release that reshuffled a Hugging Face stream under its "
                "skip or take, which moves rows between the splits, or under its row numbers. The "
                "rest of this epoch keeps that order; later epochs have only the stream's own rows.",
                stacklevel=2,
            )
        return old

    def in_earlier_order(self) -> Adapter | None:
        if not (self.numbered or self.has_tail or self.format == "pandas"):
            return None
        old = copy.copy(self)
        old.numbered = old.has_tail = False
        old.gives_tables = self.format == "arrow"
        return old

    def check_split(self, hosts: int) -> None:
        "`split_dataset_by_node` is applied last, even if it was called before a shuffle."
        split = self.iterable._distributed and self.iterable._distributed.world_size > 1
        if split and any(map(_is_unseeded, _nodes(self.iterable._ex_iterable))):
            raise splits_other_orders(
                "this Hugging Face stream shuffles or interleaves with no seed",
                "Pass that call seed=0, or leave the shuffling to the loader.",
            )

    def check_shards(self) -> None:
        if self.iterable._distributed and self.iterable._distributed.world_size > 1:
            raise ValueError(
                "The stream is already split by split_dataset_by_node, so slicing it again for "
                "num_shards would lose rows. Pass presplit='hosts', or the stream before its split."
            )
        if any(map(_is_unseeded, _nodes(self.iterable._ex_iterable))):
            raise shards_would_differ(
                "this Hugging Face stream shuffles or interleaves with no seed",
                "Pass that call seed=0, or leave the shuffling to the loader.",
            )


def open_hugging_face_stream(dataset: object) -> Adapter | None:
    own = reads_like(dataset, "datasets.iterable_dataset", "IterableDataset")
    return HuggingFaceStream(dataset) if own else None
