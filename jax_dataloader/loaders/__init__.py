"""The three backends. Each imports its library only when it is built."""

from jax_dataloader._loader.base import BaseDataLoader
from .jax import DataLoaderJAX
from .tensorflow import DataLoaderTensorflow
from .torch import DataLoaderPytorch

__all__ = ["BaseDataLoader", "DataLoaderJAX", "DataLoaderPytorch", "DataLoaderTensorflow"]
