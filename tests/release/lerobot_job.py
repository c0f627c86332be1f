"""Write folders with LeRobot's own code, and read their rows with it. It runs in LeRobot's Python.

Each line of the input is the JSON of a folder to make. Its rows go into `rows.pickle` beside it,
and then a line on the output says `done`.
"""

import json
import os
import pickle
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from lerobot.configs import DepthEncoderConfig, RGBEncoderConfig
from lerobot.datasets import language
from lerobot.datasets.lerobot_dataset import LeRobotDataset

SIZE = 64, 80
NAME = "tests/robot"


def declared(feature):
    if feature["kind"] in ("numbers", "string"):
        return {"dtype": feature["dtype"], "shape": tuple(feature["shape"]), "names": None}
    depth = feature["kind"] == "depth"
    names = ["height", "width", "channels"]
    shape = (*SIZE, 1 if depth else 3)
    return {"dtype": feature["as"], "shape": shape, "names": names, "info": {"is_depth_map": depth}}


def value_of(feature, rng):
    if feature["kind"] == "numbers":
        values = rng.uniform(0, 100, feature["shape"])
        return values > 50 if feature["dtype"] == "bool" else values.astype(feature["dtype"])
    if feature["kind"] == "string":
        return f"café {rng.integers(100)}"
    if feature["kind"] == "colour":
        return rng.integers(256, size=(4, 5, 3), dtype="uint8").repeat(16, 0).repeat(16, 1)
    millimetres = rng.integers(12_000, size=(8, 10, 1), dtype="uint16").repeat(8, 0).repeat(8, 1)
    return millimetres if feature["unit"] == "mm" else np.float32(millimetres / 1000)


def messages(rng, timed):
    found = []
    for _ in range(rng.integers(3)):
        message = {"role": "assistant", "content": f"step {rng.integers(9)}", "style": None}
        message |= {"timestamp": rng.integers(8) / 4} if timed else {}
        say = {"type": "function", "function": {"name": "say", "arguments": {"text": "Done."}}}
        found.append(message | {"camera": None, "tool_calls": [say] if rng.integers(2) else None})
    return found


def annotate(root, form, rng):
    "With the types that pyarrow infers, as its annotator writes them, or with the declared ones."
    features = {
        "language_persistent": language.language_persistent_column_feature(),
        "language_events": language.language_events_column_feature(),
    }
    for path in sorted(root.glob("data/*/*.parquet")):
        table = pq.read_table(path)
        for name, feature in features.items():
            rows = [messages(rng, name == "language_persistent") for _ in range(len(table))]
            column = pa.array(rows)
            if form == "declared":
                typed = datasets.Features({name: feature})
                column = datasets.Dataset.from_dict({name: rows}, typed).data[name]
            table = table.append_column(name, column)
        pq.write_table(table, path)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] |= language.language_feature_info()
    (root / "meta/info.json").write_text(json.dumps(info))


def write(root, spec):
    rng = np.random.default_rng(spec["seed"])
    writer = LeRobotDataset.create(
        NAME,
        spec["fps"],
        {name: declared(feature) for name, feature in spec["features"].items()},
        root,
        rgb_encoder=RGBEncoderConfig(vcodec=spec["codec"], g=spec["key_frames"]),
        depth_encoder=DepthEncoderConfig(**spec["depth"]),
        encoder_threads=1,
        **dict.fromkeys(("video_files_size_in_mb", "data_files_size_in_mb"), spec["megabytes"]),
    )
    for length in spec["lengths"]:
        for _ in range(length):
            frame = {name: value_of(feature, rng) for name, feature in spec["features"].items()}
            writer.add_frame(frame | {"task": f"Task {rng.integers(3)}."})
        writer.save_episode(parallel_encoding=False)
    writer.finalize()
    if spec["language"]:
        annotate(root, spec["language"], rng)


def read(root, spec):
    deltas = {name: [n / spec["fps"] for n in steps] for name, steps in spec["offsets"].items()}
    options = {"delta_timestamps": deltas or None, "video_backend": "pyav", "return_uint8": True}
    reader = LeRobotDataset(NAME, root, spec["episodes"], **options)
    rows = [
        {name: x.numpy() if torch.is_tensor(x) else x for name, x in reader[i].items()}
        for i in range(len(reader))
    ]
    return rows, reader.meta.stats


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)  # the encoders print too
    datasets.disable_progress_bars()
    for line in sys.stdin:
        spec = json.loads(line)
        root = Path(spec["root"])
        write(root, spec)
        root.with_name("rows.pickle").write_bytes(pickle.dumps(read(root, spec)))
        print("done", file=answers)
