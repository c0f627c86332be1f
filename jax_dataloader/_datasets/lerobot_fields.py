"""The fields of a LeRobot folder that are made as they are read: pictures, and language.

Until then such a column has each row's own number, so that windows of it cost nothing.
"""

from __future__ import annotations

import io
import json
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from jax_dataloader._base.checks import Array, require
from jax_dataloader._base.transform import Transform
from jax_dataloader._codecs.containers import as_damage_to
from jax_dataloader._codecs.images.picture import Picture
from jax_dataloader._codecs.images.transform import ImageTransform, check_crop
from jax_dataloader._codecs.video.frames import as_picture
from jax_dataloader._columns.columns import Column, stack, unstack
from jax_dataloader._datasets.lerobot import Frames
from jax_dataloader._datasets.lerobot_depth import (
    DepthOfFrame,
    depth_of_image,
    is_depth,
    millimetres_in_unit,
)
from jax_dataloader._datasets.lerobot_videos import OpenVideos
from jax_dataloader._formats.format import Format
from jax_dataloader._formats.parquet import Parquet
from jax_dataloader._formats.random import open_files
from jax_dataloader._sources.base import Want
from jax_dataloader._sources.views import Selected
from jax_dataloader._storage.storage import File, Handle

if TYPE_CHECKING:
    import pyarrow as pa


class Camera(Transform):
    "From the numbers of rows, or of windows of them, to their pictures."

    def __init__(self, name: str, crop: ImageTransform) -> None:
        self.name = name
        self.crop = crop
        self.draws = crop.draws

    def __repr__(self) -> str:
        return f"The camera {self.name!r}"

    def pictures(self, rows: Array) -> list[Any]:
        raise NotImplementedError

    def column(self, values: Any, draws: Array) -> Any:
        rows = np.asarray(stack(values))
        clips = [
            self.crop.of_frames(self.pictures(np.ravel(each)), numbers)
            for each, numbers in zip(rows, draws)
        ]
        return np.stack(clips) if rows.ndim > 1 else np.concatenate(clips)


class VideoCamera(Camera):
    def __init__(self, name: str, crop: ImageTransform, frames: Frames, videos: OpenVideos) -> None:
        super().__init__(name, crop)
        require("av", "video")
        folder = frames.folder
        paths = [folder.path_of(episode, name) for episode in frames.episodes]
        files = {path: folder.file(path) for path in dict.fromkeys(paths)}
        self.files = [files[path] for path in paths]  # by episode
        self.starts = [each.get(f"videos/{name}/from_timestamp", 0.0) for each in frames.episodes]
        self.bounds = frames.bounds
        self.timestamps = frames.arrays["timestamp"]
        self.tolerance = 0.25 / folder.info["fps"]  # times are float32, and coarse in long episodes
        self.videos = videos
        feature = folder.features[name]
        self.as_picture = DepthOfFrame(name, feature) if is_depth(feature) else as_picture

    def pictures(self, rows: Array) -> list[Picture]:
        "They are of one episode."
        episode = int(self.bounds.searchsorted(rows[0], "right")) - 1
        times = [self.starts[episode] + time for time in self.timestamps[rows].tolist()]
        return Format().explained(partial(self._decode, times), self.files[episode])

    def _decode(self, times: list[float], file: File) -> list[Picture]:
        file.check_unchanged()
        key = file.key, file.version
        with as_damage_to("video"), self.videos.using(key, partial(_opened, file)) as video:
            frames = video.frames_at(times, self.tolerance)
            found = {time: self.as_picture(frame) for time, frame in frames}
        return [found[time] for time in times]


def _opened(file: File) -> str | BinaryIO:
    return file.path if file.local else io.BufferedReader(Handle(file), 128 << 10)


class ImageCamera(Camera):
    "Its images lie in the tables, and are read from there as they are needed."

    def __init__(self, name: str, crop: ImageTransform, frames: Frames) -> None:
        super().__init__(name, crop)
        self.images = Selected(open_files(frames.files, Parquet([name])), frames.in_files)
        feature = frames.folder.features[name]
        self.depth_unit = millimetres_in_unit(name, feature) if is_depth(feature) else None

    def pictures(self, rows: Array) -> list[Any]:
        images = unstack(self.images.reader(Want("columns"))(rows, None)[self.name])
        if self.depth_unit is None:
            return images
        return [depth_of_image(image, self.depth_unit) for image in images]


class Language(Transform):
    "From the numbers of rows, or of windows of them, to a list of messages for each."

    def __init__(self, name: str, frames: Frames) -> None:
        self.name = name
        # Files stay apart, as a writer may have inferred another type for each.
        self.columns: list[pa.ChunkedArray] = frames.language[name]
        self.starts = np.cumsum([0, *map(len, self.columns)])
        self.in_files = frames.in_files

    def __repr__(self) -> str:
        return f"The language column {self.name!r}"

    def _of(self, rows: Array) -> Any:
        if rows.ndim:
            return [self._of(row) for row in rows]
        file = int(self.starts.searchsorted(rows, "right")) - 1
        messages = self.columns[file][int(rows - self.starts[file])].as_py()
        for message in messages or ():
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [json.loads(c) if isinstance(c, str) else c for c in calls]
        return messages

    def column(self, values: Any, draws: Array) -> Column:
        return Column(self._of(self.in_files[np.asarray(stack(values))]), as_list=True)


def cameras(
    names: list[str], crop: ImageTransform | None, frames: Frames, videos: OpenVideos
) -> list[Camera]:
    "Those among these features."
    found: list[Camera] = []
    for name in names:
        kind = frames.folder.features.get(name, {}).get("dtype")
        if kind == "video":
            found.append(VideoCamera(name, check_crop(crop), frames, videos))
        elif kind == "image":
            found.append(ImageCamera(name, check_crop(crop), frames))
    if crop is not None and not found:
        raise ValueError("crop has no effect, as no camera is read. Omit it.")
    return found
