"""Read the folders of LeRobot, in the layouts 2.1 and 3.0.

The tables of numbers are held in memory. In them, a camera's column has each row's own number, so
that windows of it cost nothing. `Camera` then turns those numbers into pictures.
"""

from __future__ import annotations

import io
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import numpy as np

from jax_dataloader._base.checks import Array, check_ints, require
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._base.threads import in_threads
from jax_dataloader._base.transform import Transform
from jax_dataloader._codecs.images.picture import Picture
from jax_dataloader._codecs.images.transform import ImageTransform
from jax_dataloader._codecs.video.seeking import pictures_at
from jax_dataloader._columns.columns import stack, unstack
from jax_dataloader._formats.format import Format
from jax_dataloader._formats.parquet import Parquet
from jax_dataloader._formats.random import open_files
from jax_dataloader._formats.source import files_digest
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.base import Want
from jax_dataloader._sources.traits import Files
from jax_dataloader._sources.views import Selected
from jax_dataloader._storage.listing import walk
from jax_dataloader._storage.storage import File, Handle, Store, threads_for

if TYPE_CHECKING:
    import pyarrow as pa

CAMERAS = ("video", "image")  # as a feature's dtype


def _read_table(file: File, columns: list[str] | None = None) -> pa.Table:
    parquet = import_module("pyarrow.parquet")

    def read(file: File) -> pa.Table:
        reader = parquet.ParquetFile(Handle(file))
        names = reader.schema_arrow.names
        if missing := [name for name in columns or () if name not in names]:
            raise ValueError(f"it has no column {missing[0]!r}, which meta/info.json lists.")
        return reader.read(
            columns or [n for n in names if not n.startswith("stats/")], use_threads=False
        )

    return Format().explained(read, file)


def _joint_stats(each: list[dict[str, Any]]) -> dict[str, Any]:
    "Of all episodes, from those of each."
    of = {
        key: np.array([stats[key] for stats in each])
        for key in ("min", "max", "mean", "std", "count")
    }
    weights = of["count"].ravel()
    mean = np.average(of["mean"], 0, weights)
    variance = np.average(of["std"] ** 2 + (of["mean"] - mean) ** 2, 0, weights)
    ends = {"min": of["min"].min(0), "max": of["max"].max(0)}
    return {**ends, "mean": mean, "std": np.sqrt(variance), "count": of["count"].sum(0)}


class RobotFolder:
    def __init__(self, store: Store) -> None:
        self.store = store
        if not store.info(f"{store.root.rstrip('/')}/meta/info.json"):
            url = without_secrets(store.address(store.root))
            raise FileNotFoundError(f"{url} holds no meta/info.json, so it is no LeRobot folder.")
        self.root = store.root.rstrip("/")
        self.listed = dict(walk(store, self.root, (".",)))
        self.info = self._json("meta/info.json")
        version = self.info["codebase_version"]
        if version not in ("v2.0", "v2.1", "v3.0"):
            raise ValueError(
                f"The folder has LeRobot's layout {version}, but only v2.1 and v3.0 are read."
            )
        self.packed = version == "v3.0"  # many episodes share a file
        self.features: dict[str, Any] = self.info["features"]

    def file(self, name: str) -> File:
        path = f"{self.root}/{name}"
        if path not in self.listed:
            url = without_secrets(self.store.address(path))
            raise FileNotFoundError(
                f"The LeRobot folder lacks {url}. Copy it there, or pass episodes= or columns=."
            )
        return self.store.file(path, self.listed[path])

    def _json(self, name: str) -> Any:
        def read(file: File) -> Any:
            text = file.read(0, file.size)
            if name.endswith(".jsonl"):
                return [json.loads(line) for line in text.splitlines() if line.strip()]
            return json.loads(text)

        return Format().explained(read, self.file(name))

    def episodes(self, wanted: Iterable[int] | None) -> list[dict[str, Any]]:
        if self.packed:
            start = f"{self.root}/meta/episodes/"
            names = [path[len(self.root) + 1 :] for path in self.listed if path.startswith(start)]
            found = [row for name in names for row in _read_table(self.file(name)).to_pylist()]
        else:
            found = self._json("meta/episodes.jsonl")
        by_number = {episode["episode_index"]: episode for episode in found}
        numbers = sorted(by_number if wanted is None else check_ints("episodes", wanted).tolist())
        if not numbers or len(set(numbers) & by_number.keys()) < len(numbers):
            raise ValueError(
                f"episodes must name some of the folder's {len(by_number):,} episodes, each once."
            )
        return [by_number[number] for number in numbers]

    def path_of(self, episode: Mapping[str, Any], camera: str | None = None) -> str:
        "Of an episode's table, or of its video from a camera."
        template: str = self.info["video_path" if camera else "data_path"]
        if not self.packed:
            number = episode["episode_index"]
            chunk = number // self.info["chunks_size"]
            return template.format(episode_chunk=chunk, episode_index=number, video_key=camera)
        part = f"videos/{camera}" if camera else "data"
        places = {key: episode[f"{part}/{key}"] for key in ("chunk_index", "file_index")}
        return template.format(video_key=camera, **places)

    def tasks(self) -> dict[int, str]:
        if not self.packed:
            return {each["task_index"]: each["task"] for each in self._json("meta/tasks.jsonl")}
        table = _read_table(self.file("meta/tasks.parquet"))
        text = next(name for name in table.column_names if name != "task_index")  # pandas' index
        return dict(zip(table["task_index"].to_pylist(), table[text].to_pylist()))

    def stats(self, episodes: list[dict[str, Any]]) -> dict[str, dict[str, Array]]:
        if f"{self.root}/meta/episodes_stats.jsonl" in self.listed and not self.packed:
            numbers = {episode["episode_index"] for episode in episodes}
            each = [
                e["stats"]
                for e in self._json("meta/episodes_stats.jsonl")
                if e["episode_index"] in numbers
            ]
            return {name: _joint_stats([stats[name] for stats in each]) for name in each[0]}
        found = (
            self._json("meta/stats.json") if f"{self.root}/meta/stats.json" in self.listed else {}
        )
        return {
            name: {key: np.array(value) for key, value in stats.items()}
            for name, stats in found.items()
        }


def _as_declared(column: pa.ChunkedArray, name: str, feature: Mapping[str, Any]) -> Array:
    if feature["dtype"] == "string":
        return np.array(column.to_pylist(), object)
    values = column.combine_chunks()
    values = getattr(values, "storage", values)
    while hasattr(values, "flatten"):
        values = values.flatten()
    shape = () if list(feature["shape"]) == [1] else tuple(feature["shape"])
    if len(values) != len(column) * math.prod(shape):
        raise ValueError(
            f"The feature {name!r} doesn't have the shape {feature['shape']} that meta/info.json gives it."
        )
    return cast(
        Array, values.to_numpy(False).astype(feature["dtype"], copy=False).reshape(-1, *shape)
    )


class Frames:
    "The rows of some episodes."

    def __init__(
        self, folder: RobotFolder, episodes: list[dict[str, Any]], names: list[str]
    ) -> None:
        features = folder.features
        stored = [
            name for name in names if name in features and features[name]["dtype"] not in CAMERAS
        ]
        needed = list(dict.fromkeys([*stored, "episode_index", "timestamp", "task_index"]))
        self.files = [folder.file(path) for path in dict.fromkeys(map(folder.path_of, episodes))]

        def read(file: File) -> dict[str, Array]:
            table = _read_table(file, needed)
            return Format().explained(
                lambda _: {n: _as_declared(table[n], n, features[n]) for n in needed}, file
            )

        parts = list(in_threads(read, self.files, threads_for(self.files), "jdl-count"))
        numbers = [episode["episode_index"] for episode in episodes]
        found = np.concatenate([part["episode_index"] for part in parts])
        self.in_files = np.flatnonzero(
            np.isin(found, numbers)
        )  # each row's number among the files'
        self.lengths = np.array([episode["length"] for episode in episodes])
        if not np.array_equal(found[self.in_files], np.repeat(numbers, self.lengths)):
            raise ValueError(
                f"The tables under {folder.root} don't have the episodes' rows that meta/ lists."
            )
        self.bounds = np.append(0, self.lengths.cumsum())
        self.arrays = {
            name: np.concatenate([part.pop(name) for part in parts])[self.in_files]
            for name in needed
        }

        tasks = folder.tasks()
        used, places = np.unique(self.arrays["task_index"], return_inverse=True)
        own = {"task": np.array([tasks[number] for number in used.tolist()], object)[places]}
        columns = {name: (own | self.arrays).get(name, np.arange(len(places))) for name in names}
        self.source = ArraySource(columns)
        digest = files_digest(self.files, [numbers, self.lengths.tolist()])
        self.source.traits = replace(self.source.traits, files=Files(digest))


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
    def __init__(
        self,
        name: str,
        crop: ImageTransform,
        folder: RobotFolder,
        episodes: list[dict[str, Any]],
        frames: Frames,
    ) -> None:
        super().__init__(name, crop)
        require("av", "video")
        paths = [folder.path_of(episode, name) for episode in episodes]
        files = {path: folder.file(path) for path in dict.fromkeys(paths)}
        self.files = [files[path] for path in paths]  # by episode
        self.starts = [episode.get(f"videos/{name}/from_timestamp", 0.0) for episode in episodes]
        self.bounds = frames.bounds
        self.timestamps = frames.arrays["timestamp"]

    def pictures(self, rows: Array) -> list[Picture]:
        "They are of one episode."
        episode = int(self.bounds.searchsorted(rows[0], "right")) - 1
        times = [self.starts[episode] + time for time in self.timestamps[rows].tolist()]

        def decode(file: File) -> list[Picture]:
            file.check_unchanged()
            return pictures_at((file.key, file.version), partial(_opened, file), times)

        return Format().explained(decode, self.files[episode])


def _opened(file: File) -> str | BinaryIO:
    return file.path if file.local else io.BufferedReader(Handle(file), 128 << 10)


class ImageCamera(Camera):
    "Its images lie in the tables, and are read from there as they are needed."

    def __init__(self, name: str, crop: ImageTransform, frames: Frames) -> None:
        super().__init__(name, crop)
        self.images = Selected(open_files(frames.files, Parquet([name])), frames.in_files)

    def pictures(self, rows: Array) -> list[Any]:
        return unstack(self.images.reader(Want("columns"))(rows, None)[self.name])
