"""Read the folders of LeRobot, in the layouts 2.1 and 3.0.

The tables are held in memory, without their images. `lerobot_fields` makes the pictures and the
messages of a row when it is read.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from jax_dataloader._base.checks import Array, check_ints
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._base.threads import in_threads
from jax_dataloader._datasets.lerobot_depth import is_depth, millimetres_in_unit
from jax_dataloader._formats.format import Format
from jax_dataloader._formats.source import files_digest
from jax_dataloader._sources.arrays import ArraySource
from jax_dataloader._sources.traits import Files
from jax_dataloader._storage.listing import walk
from jax_dataloader._storage.storage import File, Handle, Store, threads_for

if TYPE_CHECKING:
    import pyarrow as pa

CAMERAS = ("video", "image")  # as a feature's dtype


def _is_stored_as_array(name: str, dtype: object) -> bool:
    if dtype in (*CAMERAS, "language"):
        return False
    if dtype == "string":
        return True
    if isinstance(dtype, str) and dtype in np.sctypeDict and np.dtype(dtype).kind in "biuf":
        return True
    raise ValueError(
        f"The feature {name!r} is of the kind {dtype!r}, which can't be read. Leave it out with "
        "columns=."
    )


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
        if (storage := self.info.get("storage_format") or "lerobot") != "lerobot":
            raise ValueError(
                f"The folder's storage_format is {storage!r}, but only LeRobot's default one, of "
                "Parquet and MP4, is read."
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

    def _stored_stats(self) -> dict[str, dict[str, Any]]:
        if f"{self.root}/meta/episodes_stats.jsonl" in self.listed and not self.packed:
            each = [line["stats"] for line in self._json("meta/episodes_stats.jsonl")]
            return {name: _joint_stats([stats[name] for stats in each]) for name in each[0]}
        return (
            self._json("meta/stats.json") if f"{self.root}/meta/stats.json" in self.listed else {}
        )

    def stats(self) -> dict[str, dict[str, Array]]:
        "Of the whole folder, with depth in millimetres."
        found = {}
        for name, stats in self._stored_stats().items():
            found[name] = {key: np.array(value) for key, value in stats.items()}
            if is_depth(feature := self.features.get(name, {})):
                for key in stats.keys() - {"count"}:
                    found[name][key] = found[name][key] * millimetres_in_unit(name, feature)
        return found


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
    if values.null_count and np.dtype(feature["dtype"]).kind != "f":
        raise ValueError(f"the feature {name!r} has gaps, which {feature['dtype']} can't hold.")
    return cast(
        Array, values.to_numpy(False).astype(feature["dtype"], copy=False).reshape(-1, *shape)
    )


def _read_columns(
    features: Mapping[str, Any], arrays: list[str], language: list[str], file: File
) -> dict[str, Any]:
    table = _read_table(file, arrays + language)
    found = Format().explained(
        lambda _: {name: _as_declared(table[name], name, features[name]) for name in arrays}, file
    )
    return found | {name: table[name] for name in language}


def _by_kind(features: Mapping[str, Any], names: list[str]) -> tuple[list[str], list[str]]:
    "The features to read as arrays, with those that every row needs; and those of language."
    kinds = {name: features[name]["dtype"] for name in names if name in features}
    stored = [name for name, kind in kinds.items() if _is_stored_as_array(name, kind)]
    arrays = list(dict.fromkeys([*stored, "episode_index", "timestamp", "task_index"]))
    return arrays, [name for name, kind in kinds.items() if kind == "language"]


class Frames:
    "The rows of some episodes."

    def __init__(
        self, folder: RobotFolder, episodes: list[dict[str, Any]], names: list[str]
    ) -> None:
        self.folder = folder
        self.episodes = episodes
        needed, language = _by_kind(folder.features, names)
        self.files = [folder.file(path) for path in dict.fromkeys(map(folder.path_of, episodes))]
        read = partial(_read_columns, folder.features, needed, language)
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
        self.language = {name: [part[name] for part in parts] for name in language}  # by file

        tasks = folder.tasks()
        used, places = np.unique(self.arrays["task_index"], return_inverse=True)
        own = {"task": np.array([tasks[number] for number in used.tolist()], object)[places]}
        columns = {name: (own | self.arrays).get(name, np.arange(len(places))) for name in names}
        self.source = ArraySource(columns)
        digest = files_digest(self.files, [numbers, self.lengths.tolist()])
        self.source.traits = replace(self.source.traits, files=Files(digest))
