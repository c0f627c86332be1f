"""What the folders of recordings and videos have beyond those of images: segments and durations."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array, check_flag
from jax_dataloader._codecs.encoded import SMALL_FILE, Local, Unread, check_segment
from jax_dataloader._columns.columns import unstack
from jax_dataloader._datasets.classes import without_split
from jax_dataloader._datasets.folder import MediaFolder
from jax_dataloader._formats.format import Entry, Format
from jax_dataloader._formats.media import Media, MediaFiles, read_files, read_remote
from jax_dataloader._sources.base import Want
from jax_dataloader._storage.index import Index
from jax_dataloader._storage.storage import File

SOUNDS = tuple(
    """.wav .flac .mp3 .ogg .oga .opus .m4a .m4b .aac .aif .aiff .aifc .ac3 .amr .ape .au .caf .mka
    .mp2 .sph .spx .w64 .weba .wma .wv""".split()  # noqa: SIM905
)
VIDEOS = tuple(
    """.mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .3gp .asf .flv .h264 .h265 .hevc .m2ts .mts .mxf
    .ogv .ts .wmv .y4m""".split()  # noqa: SIM905
)


def without_sources(files: Media) -> Media:
    "Without the videos beside which lies a recording of the same name, as they would come twice."
    split = [os.path.splitext(getattr(file, "path", cast(str, file))) for file in files]
    sounds = {stem for stem, suffix in split if suffix.lower() in SOUNDS}
    keep = [suffix.lower() in SOUNDS or stem not in sounds for stem, suffix in split]
    return cast(Media, list(compress(files, keep)))


def _unread(file: str | File) -> Local | Unread:
    if isinstance(file, str):
        return Local(file)
    key = (file.key, file.size, file.version) if file.version else None
    return Unread(partial(read_remote, file), file.size, key)


class TimedFiles(MediaFiles):
    "A transform gets a file unread, and reads what it needs. All others get its bytes."

    segments: Array | None = None  # each row's start and end

    def _values(self, field: str, rows: Array, want: Want) -> list[Any]:
        if self.by_field[field] is not self.media:
            return super()._values(field, rows, want)
        files = [self.media[row] for row in rows.tolist()]
        whole = list(dict.fromkeys(files))  # several rows may be segments of one file
        if field in want.raw:
            whole = [] if self.local else [file for file in whole if file.size <= SMALL_FILE]
        read = dict(zip(whole, read_files(whole, self.local)))
        values = [read[file] if file in read else _unread(file) for file in files]
        if self.segments is None:
            return values
        return [
            {"bytes": value, "start": start, "end": end}
            for value, (start, end) in zip(values, self.segments[rows].tolist())
        ]


class _Durations(Format):
    "Puts a file's duration into the index."

    def __init__(self, kind: str, seconds_of: Callable[[object], float]) -> None:
        self.identity = f"{kind} duration"
        self.seconds_of = seconds_of

    def count(self, file: File) -> Entry:
        seconds = self.seconds_of(_unread(file.path if file.local else file))
        return {"counts": [1], "duration": seconds}


def _check_segments(segments: Any, metadata: object) -> None:
    is_pair = isinstance(segments, tuple | list) and len(segments) == 2
    if not (is_pair and all(isinstance(name, str) for name in segments)):
        raise ValueError(
            f"segments must name two columns, as in ('start', 'end'), but got {segments!r:.60}."
        )
    if metadata is None:
        raise ValueError("segments has no effect without metadata. Pass that too, or omit it.")


def _seconds(columns: Mapping[str, Any], name: str) -> Array:
    "A gap becomes NaN, which is an error of its row alone."
    if name not in columns:
        raise ValueError(
            f"metadata has no column {name!r} for segments. Its columns are {list(columns)}."
        )
    column = columns[name]
    if not isinstance(column, np.ndarray):
        column = np.array([np.nan if each is None else each for each in unstack(column)])
    if column.ndim != 1 or column.dtype.kind not in "iuf":
        raise ValueError(
            f"The column {name!r} of metadata must hold seconds as numbers, but starts with "
            f"{column[:3].tolist()!r:.80}. Convert it."
        )
    return np.asarray(column, np.float64)


class TimedFolder(MediaFolder):
    _source: TimedFiles
    _source_type = TimedFiles
    _seconds_of: Callable[[object], float]
    # Where a file may outlast what is decoded of it, as a video does its sound.
    _file_seconds_of: Callable[[object], float] | None = None

    @without_split
    def __init__(
        self,
        root: str | os.PathLike[str],  # A folder, local or any fsspec URL
        *,
        classes: Sequence[str] | None = None,  # As for `ImageFolder`
        others: str = "raise",  # As for `ImageFolder`
        metadata: Any = None,  # As for `ImageFolder`
        path_column: str = "file_name",  # As for `ImageFolder`
        paths: str | Sequence[str] | None = None,  # As for `ImageFolder`
        csv: Mapping[str, Any] | None = None,  # As for `ImageFolder`
        # Two columns of `metadata`, with the seconds at which each row starts and ends in its file
        segments: tuple[str, str] | None = None,
        durations: bool = False,  # Add `duration`: the seconds of each file or segment
        storage_options: Mapping[str, Any] | None = None,  # As for `FileDataset`
        cache: str | os.PathLike[str] | None = None,  # As for `FileDataset`
        cache_bytes: int | None = None,  # As for `FileDataset`
        retry_for: float = 120,  # As for `FileDataset`
    ) -> None:
        check_flag("durations", durations)
        if segments is not None:
            _check_segments(segments, metadata)
        super().__init__(
            root,
            classes=classes,
            others=others,
            metadata=metadata,
            path_column=path_column,
            paths=paths,
            csv=csv,
            storage_options=storage_options,
            cache=cache,
            cache_bytes=cache_bytes,
            retry_for=retry_for,
        )
        source = self._source
        if segments is not None:
            source.segments = np.stack([_seconds(source.others, name) for name in segments], 1)
        self.durations: Array | None = None
        if durations:
            if "duration" in source.others:
                raise ValueError("metadata has a column 'duration' already. Omit durations=True.")
            self.durations = self._durations()
            source.others["duration"] = self.durations.copy()

    def _measured(self, rows: Array, reader: _Durations) -> Array:
        source = self._source
        of_rows = [source.media[row] for row in rows.tolist()]
        media = list(dict.fromkeys(of_rows))
        files = [source.store.file(path) for path in media] if source.local else media
        entries = dict(zip(media, Index.default(files).entries(files, reader)))
        return np.array([entries[each]["duration"] for each in of_rows], np.float64)

    def _durations(self) -> Array:
        source = self._source
        rows = np.arange(len(source.media))
        whole = self._measured(rows, _Durations(self._field, type(self)._seconds_of))
        if source.segments is None:
            return whole
        starts, ends = source.segments.T
        beyond = rows[ends > whole]
        if len(beyond) and (of_file := type(self)._file_seconds_of):
            whole[beyond] = self._measured(beyond, _Durations(f"{self._field} file", of_file))
        for row, (segment, seconds) in enumerate(zip(source.segments.tolist(), whole.tolist())):
            try:
                check_segment(*segment).check_within(seconds)
            except ValueError as error:
                raise ValueError(
                    f"Row {row} of metadata names {source.where(row)[0]}, but {error} Correct the "
                    "row, or remove it."
                ) from None
        return np.asarray(np.round(np.minimum(ends, whole) - starts, 6))  # 2.2 - 1.2 is over 1
