"""What a loader's workers would have to run. That decides their kind, and whether to cut batches."""

from __future__ import annotations

from typing import NamedTuple

from jax_dataloader._codecs.media import MediaTransform
from jax_dataloader._formats.format import Custom
from jax_dataloader._loader.opener import Opener
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.samples import SampleSource
from jax_dataloader._sources.views import Wrapper
from jax_dataloader._steps.map import Step


class Workload(NamedTuple):
    own_class: bool  # reading calls the `__getitem__` of a class that we don't know
    by_row: bool  # the user's code is called for single rows
    by_batch: bool  # or for many at once
    elsewhere: bool  # or to choose, list or collate them
    transforms: bool  # this package's, or another library's decoders, work on the rows
    media: bool  # they decode images, sound or video, in data that no step can change in place
    fetches: bool  # reading a row may wait for a file

    @property
    def user_code(self) -> bool:
        return self.own_class or self.by_row or self.by_batch or self.elsewhere

    @property
    def can_be_cut(self) -> bool:
        return (self.by_row or self.transforms or self.fetches) and not self.by_batch


def _is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "jax_dataloader"


def _is_users(step: Step) -> bool:
    return step.runs_code and not (step.transform and _is_ours(step.transform))


def _is_of_media(step: Step) -> bool:
    "A robot's camera has a crop."
    return isinstance(step.transform, MediaTransform) or hasattr(step.transform, "crop")


def _bottom(source: Source) -> Source:
    while isinstance(source, Wrapper):
        source = source.inner
    return source


def _is_writable(source: Source) -> bool:
    "The user's lists and arrays. Workers read ahead, and would miss what a step writes to them."
    return isinstance(source, SampleSource | ArraySource) and not source.traits.files


def _calls_by_row_and_batch(
    sources: list[Source], steps: list[Step], own_class: bool
) -> tuple[bool, bool]:
    "A class of the user's that isn't read by the row is a column, and is given many indices."
    by_sample = {step.by_sample for step in filter(_is_users, steps)}
    own_rows = own_class and any(isinstance(source, SampleSource) for source in sources)
    own_batches = any(source.traits.code in ("rows", "batch") for source in sources)
    return own_rows or True in by_sample, own_batches or own_class != own_rows or False in by_sample


def _has_users_format(source: Source) -> bool:
    return isinstance(getattr(source, "format", None), Custom)


def _fetches(source: Source) -> bool:
    traits = source.traits
    return bool(traits.files) and not (traits.pure or traits.files.sequential)


def survey(opener: Opener, users_collate: bool, samplers: list[object]) -> Workload:
    registry = opener.registry
    steps = registry.steps
    sources = [_bottom(source) for _, source in registry.sources]
    own_class = opener.reads_own_class
    given_samplers = [sampler for sampler in samplers if sampler is not None]
    own_order = bool(registry.passes) or not all(map(_is_ours, given_samplers))
    decoders = any(getattr(source, "decoders", None) for source in sources)
    decodes = decoders or any(map(_is_of_media, steps))
    return Workload(
        own_class,
        *_calls_by_row_and_batch(sources, steps, own_class),
        elsewhere=users_collate or own_order or any(map(_has_users_format, sources)),
        transforms=decoders or any(step.transform for step in steps),
        media=decodes and not any(map(_is_writable, sources)),
        fetches=any(map(_fetches, sources)),
    )
