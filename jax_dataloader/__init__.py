"""One data loader for JAX training loops, on a JAX, PyTorch or TensorFlow backend

Modules:

- `jax_dataloader._adapters.detect`: Which adapter reads a dataset?
- `jax_dataloader._adapters.huggingface`: Read a `datasets.IterableDataset` as its own iteration would, on a copy of it.
- `jax_dataloader._adapters.passes`: Start passes over a user's iterable, and remember what they did to it.
- `jax_dataloader._adapters.presplit`: Let each worker process iterate its own copy of a stream, as torch does.
- `jax_dataloader._adapters.ray`: Read a Ray dataset through its own batch iterator.
- `jax_dataloader._adapters.repeating`: Refuse to skip rows of a user's stream that has another order in each pass.
- `jax_dataloader._adapters.replay`: Follow an order that the loader doesn't control: a user's stream or sampler.
- `jax_dataloader._adapters.steering`: The one place that decides when the loader may call a user's `set_epoch`, or trust its state.
- `jax_dataloader._adapters.tensorflow`: Read a `tf.data.Dataset`, in batches of its own where its shapes are fixed.
- `jax_dataloader._adapters.webdataset`: Refuse a pipeline that would give each shard another order.
- `jax_dataloader._base.draws`: What `get_rng()` depends on, wherever the user's code runs.
- `jax_dataloader._base.tasks`: One step's work, and all the arithmetic of shards and lanes.
- `jax_dataloader._base.threads`: A pool of daemon threads, for all the work that this package does in the background.
- `jax_dataloader._codecs.audio.ffmpeg`: Any recording, by PyAV.
- `jax_dataloader._codecs.framing`: Check the bytes between the packets that were read.
- `jax_dataloader._codecs.images.decode`: From anything that a transform takes to a `Picture`, by the quickest decoder that is right for it.
- `jax_dataloader._codecs.images.operations`: The operations of `RandAugment` and `ColorJitter`, as Pillow defines them, without the GIL.
- `jax_dataloader._codecs.images.resample`: Antialiased resizing from OpenCV's vectorised kernels, none of which holds the GIL.
- `jax_dataloader._codecs.images.turbo`: Decode one region of a JPEG, at a reduced scale, without the GIL.
- `jax_dataloader._codecs.murmur`: MurmurHash3 (x86, 32 bits, seed 0) of many short byte strings at once.
- `jax_dataloader._codecs.records.example`: Records of `tf.train.Example`, as a column for each feature.
- `jax_dataloader._codecs.text.best_fit`: Place documents in rows, the largest first.
- `jax_dataloader._codecs.text.chats`: Find the assistant's turns in the text that a chat template writes, without markers in it.
- `jax_dataloader._codecs.video.clips`: Decode chosen frames of a video, counted in the order in which they are shown.
- `jax_dataloader._columns.beside_tokens`: Which fields a padding token is for, and what the others are padded with.
- `jax_dataloader._columns.columns`: A batch between reading and collating.
- `jax_dataloader._columns.gather`: `array[rows]`, as fast as the memory allows.
- `jax_dataloader._columns.joining`: Pick rows from columns, and lay the columns of several datasets end to end.
- `jax_dataloader._columns.typed`: Lists that remember their column's type, which an empty list of Python's can't show.
- `jax_dataloader._datasets.lerobot`: Read the folders of LeRobot, in the layouts 2.1 and 3.0.
- `jax_dataloader._datasets.lerobot_depth`: LeRobot's depth cameras, in millimetres.
- `jax_dataloader._formats.csv.columns`: From a column's text to its type and its values.
- `jax_dataloader._formats.csv.dialect`: How one file writes its rows: where they end, and what their cells are.
- `jax_dataloader._formats.format`: The interface of a file format, and the format of a user's `read` function.
- `jax_dataloader._formats.ipc`: Read the record batches of Arrow's file format, and of its stream format, which Hugging Face saves.
- `jax_dataloader._formats.json_array`: Cut one long JSON array into its elements, without holding it.
- `jax_dataloader._formats.jsonl`: JSON Lines, and files that hold one JSON array.
- `jax_dataloader._formats.parquet`: Decode row groups, a few rows at a time.
- `jax_dataloader._formats.saves.folder`: Files appear whole, and a marker stands beside them until the last one has.
- `jax_dataloader._formats.saves.values`: Values that stay Python's, such as text and chats, as a column.
- `jax_dataloader._formats.tables`: What Parquet and Arrow files share: every batch has the same columns and types, whichever file it comes from.
- `jax_dataloader._formats.tar`: Samples that are stored as neighbouring members of a tar file, as in WebDataset.
- `jax_dataloader._formats.tar_headers`: Walk the headers of a local tar file without reading its large members.
- `jax_dataloader._formats.uncounted`: Files that are read as a stream, with no pass to count their rows.
- `jax_dataloader._loader.keras`: A loader as a `PyDataset`, for Keras 3's `fit`, `evaluate` and `predict`.
- `jax_dataloader._loader.labels`: Refuse to join datasets that give one class different numbers.
- `jax_dataloader._loader.lengths`: Restore a state whose packed rows had another length.
- `jax_dataloader._loader.opener`: From a dataset to the source or stream that reads it.
- `jax_dataloader._loader.options`: Check a loader's arguments once.
- `jax_dataloader._loader.restoring`: Fit a saved state and a loader's pipeline to each other. The loader doesn't change here.
- `jax_dataloader._loader.stages.base`: One thing that is done to every batch.
- `jax_dataloader._loader.stages.fill`: Give batches their static shape: filler rows, empty batches and microbatches.
- `jax_dataloader._loader.stages.fill_tokens`: Filler rows of tokens, from which nothing is learnt.
- `jax_dataloader._loader.stages.flatten`: Find the leaves of a batch that JAX can hold, and put others in their place.
- `jax_dataloader._loader.stages.place`: The last stage: from host arrays to `jax.Array`.
- `jax_dataloader._plans.base`: Which rows each step reads on this shard.
- `jax_dataloader._plans.position`: Where a loader stands.
- `jax_dataloader._plans.streamed`: Take each step's rows from cursors.
- `jax_dataloader._runners.auto`: Workers that start only when the loop has had to wait for them.
- `jax_dataloader._runners.base`: What runs a job's stages on each task, and hands the results back in order.
- `jax_dataloader._runners.closures`: Tell a closure that importing makes from one that the program has put in its place.
- `jax_dataloader._runners.desk`: Where the processes that work on one task leave things for each other.
- `jax_dataloader._runners.files`: Open files, for a worker to open again.
- `jax_dataloader._runners.generators`: Seed a worker process's random generators anew for each task.
- `jax_dataloader._runners.link`: What a loader's process shares with its worker processes.
- `jax_dataloader._runners.memory`: Memory that a loader's process shares with its workers.
- `jax_dataloader._runners.pieces`: Cut a batch, so that many workers can make it.
- `jax_dataloader._runners.processes`: Fresh interpreters that end with their loader, or with their parent.
- `jax_dataloader._runners.program`: What a program has set in its own modules and classes, for its worker processes.
- `jax_dataloader._runners.tensorflow`: Collate inside `tf.data.Dataset.map`.
- `jax_dataloader._runners.torch`: Read as the dataset, and collate as the `collate_fn`, of a `torch.utils.data.DataLoader`.
- `jax_dataloader._runners.transport`: How datasets and batches cross to a worker and back.
- `jax_dataloader._sources.base`: The interface between a kind of indexed data and the rest of the loader.
- `jax_dataloader._sources.buffers`: Gather rows of a chunked Arrow column straight from its value and offset buffers.
- `jax_dataloader._sources.detect`: Which source reads a dataset?
- `jax_dataloader._sources.episodes`: Find the episodes that windows stay within, and refuse rows that may not belong together.
- `jax_dataloader._sources.file_order`: Refuse episodes that depend on an order of files that nobody chose.
- `jax_dataloader._sources.filler`: The filler of packed rows: one row that is all padding.
- `jax_dataloader._sources.foreign`: Read pandas, polars, Arrow, h5py, Zarr, xarray and SciPy columns a batch at a time.
- `jax_dataloader._sources.held`: Sources for rows that a stream has given, or that were decoded ahead of use.
- `jax_dataloader._sources.offsets`: Each row, with some of its fields taken from the rows around it.
- `jax_dataloader._sources.origins`: Where the rows of a view are stored.
- `jax_dataloader._steps.buckets.windows`: Cut a stream of measured rows into batches, a window of about 2,000 rows at a time.
- `jax_dataloader._steps.filter`: Steps whose work on each block runs on the workers, and may drop rows.
- `jax_dataloader._steps.flat_map`: Any number of rows for each row.
- `jax_dataloader._steps.map`: The rows of a source, passed through a function.
- `jax_dataloader._steps.mix.dealing`: Which source each draw of a mixture goes to: evenly, and in constant time at any draw.
- `jax_dataloader._steps.mix.lists`: Stack lists in one way in all batches of a mixture of streams.
- `jax_dataloader._steps.mix.mixture`: Deal draws to sources that are read in order: files, streams, and filtered or packed data.
- `jax_dataloader._steps.mix.opening`: Repeat and mix indexed sources without reading them as streams.
- `jax_dataloader._steps.mix.remix`: Carry a lane's marks over from one mixture to another.
- `jax_dataloader._steps.packing.field_types`: Settle each packed field's dtype and inner axes once, for all windows, lanes and hosts.
- `jax_dataloader._steps.packing.fields`: Pack several fields at once, each along its first axis, and shift nothing.
- `jax_dataloader._steps.packing.passes`: Keep the passes of repeated data apart, in a window that holds more than one.
- `jax_dataloader._steps.packing.placing`: Lay a window's documents out in rows.
- `jax_dataloader._steps.packing.windows`: Pack a stream's documents, one window at a time.
- `jax_dataloader._storage.cache`: What was fetched, in a local folder that processes share.
- `jax_dataloader._storage.clients`: What differs between stores: their time-outs, and how a read is tied to a file's version.
- `jax_dataloader._storage.listing`: Find the files that a path, folder, glob or range of numbers names.
- `jax_dataloader._storage.splits`: Keep the files for training apart from those for validation and testing.
- `jax_dataloader._storage.storage`: Read the bytes of a file, locally or in an object store, through fsspec.
- `jax_dataloader._streams.base`: The interface of data that is read in order.
- `jax_dataloader._streams.block`: Some consecutive rows of a stream.
- `jax_dataloader._streams.chunked`: Shuffle data that is cheap to read only in runs.
- `jax_dataloader._streams.cursor`: Take any number of rows from a stream, and mark how far that has come.
- `jax_dataloader._streams.groups`: Keep the rows that `flat_map(together=True)` gives for one input next to each other.
- `jax_dataloader._streams.memory`: Measure a shuffle's memory as its buffer fills.
- `jax_dataloader._streams.passes`: Which pass over which source a row of a block belongs to, so that packing can keep passes apart.
- `jax_dataloader._streams.whole`: Shuffle data whose chunks are too few to mix, by decoding all of it."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import core, datasets, loaders, utils
from .batch import Batch
from .chains import as_dataset
from .collate import Cast, Compose, FieldCollate, default_collate, on_batch, on_samples, on_tensors
from .core import DataLoader, get_backend_compatibilities
from .datasets import ArrayDataset, Dataset, JAXDataset
from .diagnose import diagnose
from .mixing import MixedDataset
from .padding import PadCollate, Padded
from .random import Config, Generator, get_config, get_rng, manual_seed
from .samplers import BucketBatchSampler, BudgetBatchSampler, PoissonBatchSampler, WeightedSampler
from .showing import show
from .subsets import ConcatDataset, Subset, random_split
from .tables import Categories
from .text import CausalLMCollate, ChatTokens, PackedDataset, sequence_lengths
from .utils import asnumpy
from .windows import WindowDataset

if TYPE_CHECKING:
    from . import audio, video, vision
    from .files import FileDataset
    from .records import ParseExample, TFDSDataset
    from .robots import LeRobotDataset
    from .tokens import TokenDataset

# These load the whole file layer, so they wait for their first use.
_LATER = {
    "FileDataset": "files",
    "LeRobotDataset": "robots",
    "ParseExample": "records",
    "TFDSDataset": "records",
    "TokenDataset": "tokens",
}

# The exporter lists every module there, the private ones too.
__doc__ = (__doc__ or "").partition("\n\nModules:")[0]

__all__ = [
    "ArrayDataset",
    "Batch",
    "BucketBatchSampler",
    "BudgetBatchSampler",
    "Cast",
    "Categories",
    "CausalLMCollate",
    "ChatTokens",
    "Compose",
    "ConcatDataset",
    "Config",
    "DataLoader",
    "Dataset",
    "FieldCollate",
    "FileDataset",
    "Generator",
    "JAXDataset",
    "LeRobotDataset",
    "MixedDataset",
    "PackedDataset",
    "PadCollate",
    "Padded",
    "ParseExample",
    "PoissonBatchSampler",
    "Subset",
    "TFDSDataset",
    "TokenDataset",
    "WeightedSampler",
    "WindowDataset",
    "as_dataset",
    "asnumpy",
    "audio",
    "core",
    "datasets",
    "default_collate",
    "diagnose",
    "get_backend_compatibilities",
    "get_config",
    "get_rng",
    "loaders",
    "manual_seed",
    "on_batch",
    "on_samples",
    "on_tensors",
    "random_split",
    "sequence_lengths",
    "show",
    "utils",
    "video",
    "vision",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    if name in _LATER:
        return getattr(import_module(f".{_LATER[name]}", __name__), name)
    if name in ("audio", "video", "vision", *_LATER.values()):
        return import_module(f".{name}", __name__)
    if name == "__version__":
        from importlib.metadata import version

        return version("jax-dataloader")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
