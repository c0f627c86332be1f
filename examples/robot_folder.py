"""Write a small folder in LeRobot's layout 3.0, for the examples that need one."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS = 30
TEMPLATES = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


def made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_video(path: Path, frames: Iterable[np.ndarray], codec: str = "libx264") -> None:
    """With a key frame every two frames, as LeRobot writes them."""
    with av.open(made(path), "w") as file:
        stream = file.add_stream(codec, FPS, {"g": "2", "crf": "30"})
        for number, pixels in enumerate(frames):
            if not number:
                stream.height, stream.width = pixels.shape[:2]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())


def write_folder(
    root: str | Path,
    lengths: list[int],
    numbers: dict[str, np.ndarray],
    cameras: dict[str, Iterable[np.ndarray]],
    codec: str = "libx264",
) -> Path:
    """All episodes go into one file for the table, and one for each camera."""
    root, ends = Path(root), np.cumsum(lengths)
    frame = np.concatenate([np.arange(length) for length in lengths])
    numbers = {
        **numbers,
        "timestamp": np.float32(frame / FPS),
        "frame_index": frame,
        "episode_index": np.arange(len(lengths)).repeat(lengths),
        "index": np.arange(ends[-1]),
        "task_index": np.zeros_like(frame),
    }
    table = {name: list(values) if values.ndim > 1 else values for name, values in numbers.items()}
    pq.write_table(pa.table(table), made(root / "data/chunk-000/file-000.parquet"))
    features: dict[str, Any] = {
        name: {"dtype": str(values.dtype), "shape": values.shape[1:] or [1]}
        for name, values in numbers.items()
    }
    episodes = {"episode_index": range(len(lengths)), "length": lengths}
    episodes |= {"dataset_from_index": ends - lengths, "dataset_to_index": ends}
    for part in ["data", *(f"videos/{name}" for name in cameras)]:
        episodes |= {f"{part}/{key}": [0] * len(lengths) for key in ("chunk_index", "file_index")}
    for name, frames in cameras.items():
        write_video(root / f"videos/{name}/chunk-000/file-000.mp4", frames, codec)
        episodes[f"videos/{name}/from_timestamp"] = (ends - lengths) / FPS
        features[name] = {"dtype": "video"}
    pq.write_table(pa.table(episodes), made(root / "meta/episodes/chunk-000/file-000.parquet"))
    tasks = {"task_index": [0], "__index_level_0__": ["Reach the square."]}
    pq.write_table(pa.table(tasks), root / "meta/tasks.parquet")
    stats = {
        name: {"mean": x.mean(0).tolist(), "std": x.std(0).tolist()} for name, x in numbers.items()
    }
    (root / "meta/stats.json").write_text(json.dumps(stats))
    info = {"codebase_version": "v3.0", "fps": FPS, "features": features, **TEMPLATES}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def write_reaching(root: str | Path, episodes: int) -> Path:
    """A square drifts across the picture, and the action is its place."""
    ends = np.random.default_rng(0).uniform(8, 56, (episodes, 2, 2))
    places = np.concatenate([np.linspace(start, stop, 20) for start, stop in ends])

    def picture(place: np.ndarray) -> np.ndarray:
        pixels, (y, x) = np.full((64, 64, 3), 60, np.uint8), place.astype(int)
        pixels[y - 6 : y + 6, x - 6 : x + 6] = 250, 160, 40
        return pixels

    cameras = {"observation.images.top": map(picture, places)}
    return write_folder(root, [20] * episodes, {"action": np.float32(places)}, cameras)
