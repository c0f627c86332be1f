"""Rows with offsets, and LeRobot's folders."""

import json
import shutil

import av
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from examples.robot_folder import made, write_folder, write_video
from tests.media.files import all_frames, panning
from tests.media.pictures import encoded
from tests.support import assert_same_tree, first, saved, whole

LENGTHS = [7, 1, 12]
EPISODE = np.arange(3).repeat(LENGTHS)
ACTION = np.arange(40, dtype=np.float32).reshape(20, 2)
TOP = "observation.images.top"


def around(steps):
    """LeRobot's rule: each row's neighbours, clamped to its episode, and which were clamped."""
    spans = [np.flatnonzero(episode == EPISODE)[[0, -1]] for episode in EPISODE]
    wanted = np.arange(20)[:, None] + steps
    rows = np.array([np.clip(each, *span) for each, span in zip(wanted, spans)])
    return rows, rows != wanted


@pytest.mark.parametrize("kind", ["arrays", "rows", "parquet"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_offsets(kind, shuffle, backend, tmp_path):
    data = {"n": np.arange(20), "action": ACTION, "x": np.arange(20) / 2, "episode": EPISODE}
    rows = [{name: column[i] for name, column in data.items()} for i in range(20)]
    pq.write_table(pa.table({**data, "action": list(ACTION)}), tmp_path / "a.parquet", 3)
    source = {"arrays": data, "rows": rows, "parquet": jdl.FileDataset(tmp_path)}[kind]
    windows = jdl.WindowDataset(source, offsets={"action": range(5), "x": [-3, 0]}, by="episode")
    batch = whole(windows, backend, shuffle=shuffle)
    (ahead, ahead_pad), (back, back_pad) = around(range(5)), around([-3, 0])
    expected = data | {"action": ACTION[ahead], "x": back / 2}
    expected |= {"action_is_pad": ahead_pad, "x_is_pad": back_pad}
    assert sorted(batch["n"]) == list(range(20))
    assert_same_tree(batch, {name: column[batch["n"]] for name, column in expected.items()})


def test_only_the_rows_that_a_field_needs_are_mapped():
    seen = []
    data = jdl.as_dataset({"image": np.arange(100), "action": np.arange(100)})
    mapped = data.map(lambda image: seen.append(int(image)) or image, field="image")
    windows = jdl.WindowDataset(mapped, offsets={"action": range(50), "image": [-1, 0]})
    windows[0], seen.clear()
    assert windows[10]["action"].tolist() == list(range(10, 60)) and set(seen) <= {0, 9, 10}
    with pytest.raises(ValueError, match="offsets"):
        jdl.WindowDataset(data, 4, offsets={"action": [0]})


def layout_3(root, codec="libsvtav1"):
    write_folder(root, LENGTHS, {"action": ACTION}, {TOP: panning(20)}, codec)
    return all_frames((root / f"videos/{TOP}/chunk-000/file-000.mp4").read_bytes())


def layout_2(root, lengths=LENGTHS, as_images=False):
    """A file for each episode, in chunks of two episodes."""
    features = {"action": {"dtype": "float32", "shape": [2]}}
    features["timestamp"] = {"dtype": "float32", "shape": [1]}
    for name in ("frame_index", "episode_index", "index", "task_index"):
        features[name] = {"dtype": "int64", "shape": [1]}
    features[TOP] = {"dtype": "image" if as_images else "video", "shape": [64, 96, 3]}
    info = {"codebase_version": "v2.1", "fps": 30, "chunks_size": 2, "features": features}
    name = "episode_{episode_index:06d}"
    info["data_path"] = "data/chunk-{episode_chunk:03d}/" + name + ".parquet"
    info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/" + name + ".mp4"
    made(root / "meta/info.json").write_text(json.dumps(info))
    lines = {
        "episodes": [],
        "episodes_stats": [],
        "tasks": [{"task_index": 0, "task": "Reach the square."}],
    }
    frames = []
    for episode, (length, end) in enumerate(zip(lengths, np.cumsum(lengths))):
        place = {"episode_chunk": episode // 2, "episode_index": episode, "video_key": TOP}
        index = np.arange(end - length, end)
        action = ACTION[index % 20]
        pictures = [panning(20)[i % 20] for i in index]
        table = {"action": list(action), "timestamp": np.float32(np.arange(length) / 30)}
        table |= {"frame_index": np.arange(length), "episode_index": [episode] * length}
        table |= {"index": index, "task_index": [0] * length}
        if as_images:
            table[TOP] = [{"bytes": encoded(each, "PNG"), "path": "a.png"} for each in pictures]
        else:
            write_video(path := root / info["video_path"].format(**place), pictures)
            pictures = all_frames(path.read_bytes())
        frames += list(pictures)
        pq.write_table(pa.table(table), made(root / info["data_path"].format(**place)))
        stats = {key: getattr(action, key)(0).tolist() for key in ("min", "max", "mean", "std")}
        lines["episodes"].append({"episode_index": episode, "length": length})
        lines["episodes_stats"].append(
            {"episode_index": episode, "stats": {"action": stats | {"count": [length]}}}
        )
    for name, records in lines.items():
        (root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return np.stack(frames)


LAYOUTS = {"3.0": layout_3, "2.1": layout_2, "images": lambda at: layout_2(at, as_images=True)}


@pytest.fixture(scope="module", params=LAYOUTS)
def robot(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("robot")
    return root, LAYOUTS[request.param](root)


def test_rows(robot, backend):
    root, frames = robot
    steps = jdl.LeRobotDataset(root)
    batch = whole(steps, backend, shuffle=True, num_workers=2)
    index = batch["index"]
    frame = np.concatenate([np.arange(length) for length in LENGTHS])[index]
    expected = {"action": ACTION[index], "timestamp": np.float32(frame / 30), "frame_index": frame}
    expected |= {"episode_index": EPISODE[index], "index": index, "task_index": np.zeros(20, int)}
    assert_same_tree(batch, expected | {TOP: frames[index], "task": ["Reach the square."] * 20})
    assert sorted(index) == list(range(20)) != index.tolist() and steps.fps == 30
    np.testing.assert_allclose(steps.stats["action"]["std"], ACTION.std(0), rtol=1e-6)
    assert_same_tree(steps[8][TOP], frames[8])


def test_offsets_episodes_and_columns(robot, backend):
    root, frames = robot
    offsets = {"action": range(4), TOP: [-5, -1, 0]}
    steps = jdl.LeRobotDataset(root, offsets=offsets, episodes=[2, 1], columns=["action", TOP])
    (ahead, ahead_pad), (back, back_pad) = around(offsets["action"]), around(offsets[TOP])
    expected = {"action": ACTION[ahead], TOP: frames[back]}
    expected |= {"action_is_pad": ahead_pad, f"{TOP}_is_pad": back_pad}
    assert_same_tree(whole(steps, backend), {name: rows[7:] for name, rows in expected.items()})


def test_resume_on_another_number_of_hosts(robot):
    steps = jdl.LeRobotDataset(robot[0], crop=jdl.vision.RandomResizedCrop(8))
    steps = steps.select_columns([TOP, "index"])
    unbroken = list(jdl.DataLoader(steps, batch_size=4, shuffle=True))
    before = jdl.DataLoader(steps, batch_size=4, shuffle=True)
    first(before, 2)
    parts = []
    for host in range(2):
        after = jdl.DataLoader(steps, batch_size=2, shuffle=True, num_shards=2, shard_index=host)
        after.load_state_dict(saved(before))
        parts.append(list(after))
    joined = [{name: np.concatenate([a[name], b[name]]) for name in a} for a, b in zip(*parts)]
    assert_same_tree(joined, unbroken[2:])


def test_keys_with_dots_stay_whole(backend):
    state = "observation.state"
    rows = [{state: np.ones(n), "in": {"a.b": n, "c": 0}} for n in (1, 2)]
    selected = jdl.as_dataset(rows).select_columns(state, "in.a.b")
    expected = {state: np.array([[1.0, 0], [1, 1]]), "in": {"a.b": np.array([1, 2])}}
    for collate in (
        jdl.PadCollate(),
        jdl.PadCollate(shapes={state: (2,)}),
        jdl.FieldCollate({state: jdl.PadCollate()}),
    ):
        assert_same_tree(whole(selected, backend, collate_fn=collate), expected)


def test_split_and_save(robot, tmp_path):
    steps = jdl.LeRobotDataset(robot[0], crop=jdl.vision.Resize((16, 24)))
    train, test = jdl.random_split(steps, [0.5, 0.5], generator=1, by="episode_index")
    episodes = [set(whole(part)["episode_index"].tolist()) for part in (train, test)]
    assert episodes[0].isdisjoint(episodes[1]) and len(train) + len(test) == 20
    steps.save(tmp_path / "small")
    offsets = {"action": range(4)}
    again = jdl.WindowDataset(
        jdl.FileDataset(tmp_path / "small"), offsets=offsets, by="episode_index"
    )
    direct = jdl.LeRobotDataset(robot[0], crop=jdl.vision.Resize((16, 24)), offsets=offsets)
    assert_same_tree(whole(again), whole(direct))


@pytest.mark.slow
def test_from_an_object_store_with_a_cache(tmp_path):
    import s3fs

    from tests.stores.object_store import options_for, s3_server

    (tmp_path / "server").mkdir()
    with s3_server(tmp_path / "server") as port:
        for name, write in LAYOUTS.items():
            frames = write(tmp_path / name)
            s3fs.S3FileSystem(**options_for(port)).put(f"{tmp_path}/{name}/", f"data/{name}/", True)
            options = {"storage_options": options_for(port), "cache": tmp_path / "cache"}
            steps = jdl.LeRobotDataset(f"s3://data/{name}", **options)
            batch = whole(steps, shuffle=True, num_workers=2)
            assert_same_tree(batch[TOP], frames[batch["index"]])
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*")) > 20_000


def test_open_files_are_bounded(tmp_path):
    layout_2(tmp_path, [1] * 80)
    before = psutil.Process().num_fds()
    for _ in jdl.DataLoader(jdl.LeRobotDataset(tmp_path), batch_size=8, num_workers=0):
        assert psutil.Process().num_fds() <= before + 36


def test_faults(tmp_path):
    frames = layout_2(tmp_path)
    path = tmp_path / f"videos/chunk-001/{TOP}/episode_000002.mp4"
    shutil.copy(tmp_path / f"videos/chunk-000/{TOP}/episode_000000.mp4", path)
    with pytest.raises(ValueError, match="no frame within 0.0083 s of 0.2333") as caught:
        whole(jdl.LeRobotDataset(tmp_path))
    assert "episode_000002.mp4" in str(caught.value)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.warns(UserWarning, match="episode_000002.mp4"):
        assert_same_tree(whole(jdl.LeRobotDataset(tmp_path), on_error="skip")[TOP], frames[:8])
    path.unlink()
    with pytest.raises(FileNotFoundError, match="episode_000002.mp4"):
        jdl.LeRobotDataset(tmp_path)
    assert_same_tree(whole(jdl.LeRobotDataset(tmp_path, columns=["action"])), {"action": ACTION})
    with pytest.raises(ValueError, match="no feature 'actions'"):
        jdl.LeRobotDataset(tmp_path, columns=["actions"])
    with pytest.raises(FileNotFoundError, match="no meta/info.json"):
        jdl.LeRobotDataset(tmp_path / "data")


def edit_info(root, **features):
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] |= features
    (root / "meta/info.json").write_text(json.dumps(info))


def set_column(root, name, values):
    path = root / "data/chunk-000/file-000.parquet"
    pq.write_table(pa.table({**pq.read_table(path).to_pydict(), name: values}), path)


def depth_video(root, codes):
    """One episode of lossless HEVC in 12 bits, as LeRobot writes depth."""
    write_folder(root, [len(codes)], {}, {TOP: panning(len(codes))})
    with av.open(root / f"videos/{TOP}/chunk-000/file-000.mp4", "w") as file:
        stream = file.add_stream("hevc", 30, {"x265-params": "lossless=1:log-level=none"})
        stream.height, stream.width, stream.pix_fmt = 64, 64, "gray12le"
        for each in codes:
            pixels = np.ascontiguousarray(np.broadcast_to(each, (64, 64)), np.uint16)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray12le")))
        file.mux(stream.encode())
    edit_info(root, **{TOP: {"dtype": "video", "info": {"is_depth_map": True}}})


def test_depth_is_in_millimetres(tmp_path, backend):
    depth_video(tmp_path, [755, 780, 878])  # LeRobot's codes for these distances
    expected = np.float32([1000, 1037, 1185]).repeat(64 * 64).reshape(3, 64, 64, 1)
    assert_same_tree(whole(jdl.LeRobotDataset(tmp_path), backend)[TOP], expected)


def test_a_crop_invents_no_depth(tmp_path):
    depth_video(tmp_path, [np.where(np.arange(64) % 3, 755, 878)])
    depth = jdl.LeRobotDataset(tmp_path, crop=jdl.vision.Resize((25, 25)))[0][TOP]
    assert depth.shape == (25, 25, 1) and np.unique(depth).tolist() == [1000, 1185]


def test_language_is_a_list_of_messages_for_each_row(tmp_path, backend):
    write_folder(tmp_path, [1, 2], {}, {})
    say = {"role": "assistant", "tool_calls": [{"name": "say"}]}
    set_column(tmp_path, "language_events", [[say], [], [say, say]])
    edit_info(tmp_path, language_events={"dtype": "language", "shape": [1]})
    steps = jdl.LeRobotDataset(tmp_path, episodes=[1], columns=["language_events"])
    assert_same_tree(whole(steps, backend), {"language_events": [[], [say, say]]})


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ({"dtype": "audio", "shape": [1]}, f"'{TOP}' is of the kind 'audio'"),
        ({"dtype": "video", "info": {"video.is_depth_map": True}}, f"'{TOP}' is stored as yuv420p"),
    ],
)
def test_what_cannot_be_read_is_named(feature, message, tmp_path):
    layout_3(tmp_path, "libx264")
    edit_info(tmp_path, **{TOP: feature})
    with pytest.raises(ValueError, match=f"{message}.*columns="):
        whole(jdl.LeRobotDataset(tmp_path))
    assert_same_tree(whole(jdl.LeRobotDataset(tmp_path, columns=["action"])), {"action": ACTION})


def test_a_frame_is_accepted_within_a_quarter_of_its_time(tmp_path):
    frames = layout_3(tmp_path, "libx264")
    numbers = np.concatenate([np.arange(length) for length in LENGTHS])
    set_column(tmp_path, "timestamp", (numbers + np.resize([0.24, -0.24], 20)) / 30)
    windows = jdl.LeRobotDataset(tmp_path, offsets={TOP: [-1, 0]})
    assert_same_tree(whole(windows)[TOP], frames[around([-1, 0])[0]])
    set_column(tmp_path, "timestamp", (numbers + 0.26) / 30)
    with pytest.raises(ValueError, match="no frame within 0.0083 s"):
        whole(jdl.LeRobotDataset(tmp_path))


def test_late_in_a_long_episode(tmp_path):
    """At 5,000 s, float32 times lie half a millisecond apart. The video has only those frames."""
    write_folder(tmp_path, [6], {}, {TOP: panning(6)})
    numbers = 150_000 + np.arange(6)
    with av.open(path := tmp_path / f"videos/{TOP}/chunk-000/file-000.mp4", "w") as file:
        stream = file.add_stream("libx264", 30, {"g": "2"}, height=64, width=96)
        for number, pixels in zip(numbers.tolist(), panning(6)):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    set_column(tmp_path, "timestamp", np.float32(numbers / 30))
    assert_same_tree(whole(jdl.LeRobotDataset(tmp_path))[TOP], all_frames(path.read_bytes()))


def test_stats_are_of_the_whole_folder(robot):
    stats = jdl.LeRobotDataset(robot[0], episodes=[0]).stats["action"]
    np.testing.assert_allclose([stats["mean"], stats["std"]], [ACTION.mean(0), ACTION.std(0)], 1e-6)


def open_videos(root):
    paths = [file.path for file in psutil.Process().open_files()]
    return [path for path in paths if path.startswith(str(root))]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_closed_loader_leaves_no_video_open(num_workers, tmp_path):
    frames = layout_2(tmp_path)
    with jdl.DataLoader(
        jdl.LeRobotDataset(tmp_path), batch_size=20, num_workers=num_workers
    ) as loader:
        list(loader)
        assert num_workers or open_videos(tmp_path)
    assert not open_videos(tmp_path)
    assert_same_tree(next(loader)[TOP], frames)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_torchs_forked_processes_open_their_own_videos(tmp_path):
    import torch

    noise = np.random.default_rng(0).integers(256, size=(120, 96, 128, 3), dtype=np.uint8)
    write_folder(tmp_path, [120], {}, {TOP: noise}, "libsvtav1")  # too large for FFmpeg's buffer
    frames = all_frames((tmp_path / f"videos/{TOP}/chunk-000/file-000.mp4").read_bytes())
    steps = jdl.LeRobotDataset(tmp_path, columns=[TOP, "index"])
    steps[0]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    for batch in torch.utils.data.DataLoader(steps, 4, **options):
        assert_same_tree(batch[TOP].numpy(), frames[batch["index"].numpy()])
    for row in range(0, 120, 3):
        assert_same_tree(steps[row][TOP], frames[row])


def test_a_save_does_not_resume_after_a_video_was_replaced(tmp_path):
    layout_3(tmp_path / "robot", "libx264")
    jdl.LeRobotDataset(tmp_path / "robot", offsets={"action": [0, 1]}).save(tmp_path / "saved")
    write_video(tmp_path / f"robot/videos/{TOP}/chunk-000/file-000.mp4", panning(21))
    edited = jdl.LeRobotDataset(tmp_path / "robot", offsets={"action": [0, 1]})
    with pytest.raises(ValueError, match="has since been edited"):
        edited.save(tmp_path / "saved", resume=True)


def test_its_root_is_no_folder_of_tables(robot):
    root, _ = robot
    with pytest.raises(ValueError, match="LeRobotDataset.*/data"):
        jdl.FileDataset(root)
    assert len(jdl.FileDataset(root / "data")) == sum(LENGTHS)
