"""Random folders that LeRobot writes, against the rows that it reads from them.

LeRobot needs a newer Python and torchvision, so it gets an environment of its own. To keep one
between runs, name its folder in JDL_LEROBOT.
"""

import json
import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from tests.support import examples, python, whole

pytestmark = pytest.mark.slow

FROM_CONDA = ["python 3.12.*", "pytorch 2.13.* cpu*", "torchvision * cpu*", "pip"]
FROM_PYPI = ["datasets", "av>=15,<16", "draccus", "einops", "jsonlines", "termcolor", "safetensors"]


@pytest.fixture(scope="module")
def lerobot(tmp_path_factory):
    """A function from the description of a folder to the folder, its rows and its stats."""
    scratch = tmp_path_factory.mktemp("lerobot")
    home = Path(os.environ.get("JDL_LEROBOT") or scratch / "env")
    environment = {**os.environ, "PYTHONPATH": "", "HF_HOME": str(scratch / "hf")}
    if not home.exists():
        python("-m", "tests.conda", home, *FROM_CONDA, timeout=900)
        install = [home / "bin/python", "-m", "pip", "install", "-q", "--no-compile"]
        subprocess.run([*install, *FROM_PYPI], check=True, env=environment)
        subprocess.run([*install, "--no-deps", "lerobot==0.7.1"], check=True, env=environment)
    command = [home / "bin/python", Path(__file__).with_name("lerobot_job.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    log = scratch / "log"

    def make(spec):
        root = tmp_path_factory.mktemp("folder") / "robot"
        print(json.dumps(spec | {"root": str(root)}), file=job.stdin, flush=True)
        assert job.stdout.readline() == "done\n", log.read_text()[-3000:]
        return root, *pickle.loads(root.with_name("rows.pickle").read_bytes())

    with (
        log.open("w") as errors,
        subprocess.Popen(command, stderr=errors, env=environment, **pipes) as job,
    ):
        yield make


def record(**fields):
    return st.fixed_dictionaries({name: st.sampled_from(each) for name, each in fields.items()})


FEATURES = st.one_of(
    record(kind=["depth"], unit=["mm", "m"], **{"as": ["video", "image"]}),
    record(kind=["colour"], **{"as": ["video", "image"]}),
    record(
        kind=["numbers"],
        dtype=["float32", "float64", "int64", "int32", "uint8", "bool"],
        shape=[[1], [3], [2, 3], [1, 2], [2, 1, 2]],
    ),
    record(kind=["string"], dtype=["string"], shape=[[1]]),
)
SETTINGS = record(
    fps=[30, 10, 50, 7],
    codec=["h264", "libsvtav1"],
    key_frames=[2, 5],
    depth=[{}, {"use_log": False}, {"depth_min": 0.2, "depth_max": 4.0, "shift": 0.5}],
    megabytes=[100, 0.001],  # one file, or one for each episode
    language=["inferred", "declared", None],
)


@st.composite
def folders(draw):
    features = draw(st.lists(FEATURES, min_size=2, max_size=4))
    features = {f"observation.{i}": feature for i, feature in enumerate(features)}
    # x265 gives a video of two frames invalid times, and LeRobot then fails to write it.
    lengths = draw(st.lists(st.integers(4, 14), min_size=1, max_size=3))
    steps = st.lists(st.integers(-4, 4), min_size=2, max_size=3)
    offsets = {name: draw(steps) for name in features if draw(st.booleans())}
    episodes = st.lists(st.integers(0, len(lengths) - 1), min_size=1, unique=True)
    return draw(SETTINGS) | {
        "seed": draw(st.integers(0, 2**16)),
        "features": features,
        "lengths": lengths,
        "offsets": {name: x for name, x in offsets.items() if features[name]["kind"] != "string"},
        "episodes": draw(st.none() | episodes),
    }


def check_value(ours, theirs, feature):
    kind = feature.get("kind")
    if kind in ("depth", "colour"):
        theirs = np.moveaxis(theirs, -3, -1)
    if kind == "colour" and theirs.dtype != np.uint8:
        theirs = np.uint8((theirs * 255).round())
    if kind == "numbers":  # torch narrows a list of floats, and widens one of integers
        assert ours.dtype == feature["dtype"]
        ours = ours.astype(theirs.dtype)
    if not isinstance(theirs, np.ndarray):
        assert ours == theirs
    elif kind == "depth":  # two libraries' exp may round a distance to different millimetres
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1, strict=True)
        assert (ours == theirs).mean() > 0.95
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_rows_and_stats_are_lerobots(lerobot):
    counts = []

    @settings(max_examples=examples(8), phases=[Phase.generate])
    @given(folders())
    def check(spec):
        root, rows, stats = lerobot(spec)
        steps = jdl.LeRobotDataset(root, offsets=spec["offsets"] or None, episodes=spec["episodes"])
        batch = whole(steps)
        assert len(steps) == len(rows) and batch.keys() == rows[0].keys()
        for i, row in enumerate(rows):
            for name, value in row.items():
                check_value(batch[name][i], value, spec["features"].get(name, {}))
        assert steps.stats.keys() == stats.keys()
        for name, each in stats.items():
            for key, value in each.items():
                np.testing.assert_allclose(steps.stats[name][key], value)
        counts.append(len(rows))

    check()
    print(f"{sum(counts)} rows of {len(counts)} folders agree")
