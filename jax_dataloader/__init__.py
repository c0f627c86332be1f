"""One data loader for JAX training loops, on a JAX, PyTorch or TensorFlow backend."""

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
from .subsets import ConcatDataset, Subset, random_split
from .text import CausalLMCollate, PackedDataset, sequence_lengths
from .utils import asnumpy
from .windows import WindowDataset

if TYPE_CHECKING:
    from . import vision
    from .files import FileDataset
    from .records import ParseExample, TFDSDataset
    from .tokens import TokenDataset

# These load the whole file layer, so they wait for their first use.
_LATER = {
    "FileDataset": "files",
    "ParseExample": "records",
    "TFDSDataset": "records",
    "TokenDataset": "tokens",
}

__all__ = [
    "ArrayDataset",
    "Batch",
    "BucketBatchSampler",
    "BudgetBatchSampler",
    "Cast",
    "CausalLMCollate",
    "Compose",
    "ConcatDataset",
    "Config",
    "DataLoader",
    "Dataset",
    "FieldCollate",
    "FileDataset",
    "Generator",
    "JAXDataset",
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
    "utils",
    "vision",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    if name in _LATER:
        return getattr(import_module(f".{_LATER[name]}", __name__), name)
    if name in ("vision", *_LATER.values()):
        return import_module(f".{name}", __name__)
    if name == "__version__":
        from importlib.metadata import version

        return version("jax-dataloader")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
