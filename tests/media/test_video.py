import io
from functools import cache

import av
import numpy as np
import pytest

import jax_dataloader as jdl
from jax_dataloader.video import CenterClip, RandomClip, VideoFolder
from tests.media.files import CODECS, all_frames, panning, recording, sweep, video, write_tar
from tests.media.pictures import encoded
from tests.support import assert_same_tree, python, whole

TIMES = {
    "even": None,
    "variable": np.cumsum([0, *[1, 1, 4, 2, 7] * 10])[:50].tolist(),
    "late": list(range(90, 140)),
}


@cache
def sample(codec="h264", times="even"):
    data = video(panning(50), codec, TIMES[times])
    return data, all_frames(data)


def numbers_of(clip, frames):
    return [next(i for i, each in enumerate(frames) if (each == one).all()) for one in clip]


@pytest.mark.parametrize("times", TIMES)
@pytest.mark.parametrize("codec", CODECS)
def test_frames_are_those_of_a_full_decode(codec, times):
    data, frames = sample(codec, times)
    assert len(frames) == 50
    rng = np.random.default_rng(0)
    starts = set()
    for stride in [1, 3, 14] * 8:
        found = numbers_of(RandomClip(3, stride=stride)(data, rng), frames)
        assert np.diff(found).tolist() == [stride] * 2
        starts.add(found[0])
    assert len(starts) > 12
    assert_same_tree(CenterClip(50)(data), frames)
    assert_same_tree(CenterClip(4, stride=3)(data), frames[20:30:3])
    assert_same_tree(CenterClip(8, stride=None)(data), frames[::7])
    assert_same_tree(CenterClip(4, stride=20)(data), frames[[0, 20, 40, 49]])


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "code"), [("ITU601", 6), ("ITU709", 1)])
def test_colours(matrix, code, full_range):
    def prepare(stream):
        stream.codec_context.colorspace = code
        stream.codec_context.color_range = 1 + full_range
        options = {"dst_colorspace": matrix, "dst_color_range": 1 + full_range}
        return lambda frame: frame.reformat(format="yuv420p", **options)

    colour = np.full((64, 96, 3), (220, 30, 60), np.uint8)
    data = video([colour] * 2, prepare=prepare)
    for crop in (None, jdl.vision.Resize((16, 24)), jdl.vision.CenterCrop(33)):
        clip = CenterClip(1, crop=crop)(data)
        assert np.abs(clip.astype(int) - colour[0, 0]).max() <= 3


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_rotation(turns):
    data = video(panning(2), prepare=lambda stream: stream.set_display_rotation(90 * turns))
    upright = np.rot90(all_frames(data), turns, (1, 2))
    assert_same_tree(CenterClip(2)(data), upright)
    crop = jdl.vision.CenterCrop((20, 30))
    assert_same_tree(CenterClip(2, crop=crop)(data), crop(upright))


@pytest.mark.parametrize("crop", ["RandomResizedCrop", "RandomCrop"])
def test_a_crop_has_one_draw_for_the_clip(crop):
    data, frames = sample()
    crop = getattr(jdl.vision, crop)(33, flip=True)
    for seed in range(10):
        ours = CenterClip(4, crop=crop)(data, np.random.default_rng(seed))
        theirs = crop(frames[23:27], np.random.default_rng(seed))
        assert ours.shape == (4, 33, 33, 3) and np.abs(ours.astype(int) - theirs).mean() < 2


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 2}, {"num_workers": 1, "worker_type": "process"}],
    ids=["threads", "process"],
)
def test_a_folder_gives_the_same_clips_everywhere(backend, options, tmp_path):
    for name in ("a/0.mp4", "a/1.MP4", "b/0.mp4"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(sample()[0])
    clip = RandomClip(2, crop=jdl.vision.RandomResizedCrop(16))
    clips = VideoFolder(tmp_path).map(clip, field="video")
    batch = whole(clips, backend, **options)
    assert_same_tree(batch, whole(clips))
    assert batch["label"].tolist() == [0, 0, 1] and (batch["video"][0] != batch["video"][1]).any()


def test_hugging_face_tar_and_tfds(tmp_path):
    import datasets

    from tests.files.prepared import prepare, tfds

    data, frames = sample()
    table = datasets.Dataset.from_dict({"v": [{"bytes": data, "path": None}]})
    table = table.cast_column("v", datasets.Video(decode=False)).cast_column("v", datasets.Video())
    table.to_parquet(tmp_path / "a.parquet")
    pictures = [io.BytesIO(encoded(frame, "PNG")) for frame in frames]
    feature = tfds.features.Video((None, 64, 96, 3))
    prepare(tmp_path / "tfds", {"v": feature}, {"train": [{"v": pictures}]}, shards=1)
    for rows, field in [
        (jdl.as_dataset(table), "v"),
        (jdl.as_dataset(table.to_iterable_dataset()), "v"),
        (jdl.FileDataset(tmp_path / "a.parquet"), "v"),
        (jdl.FileDataset(write_tar(tmp_path / "a.tar", "mp4", [data])), "mp4"),
        (jdl.TFDSDataset(tmp_path / "tfds", "train"), "v"),
    ]:
        assert_same_tree(whole(rows.map(CenterClip(2), field=field))[field], frames[None, 24:26])


def scrambled(data):
    noise = np.random.default_rng(0).bytes(len(data) // 2)
    return data[: len(data) // 4] + noise + data[len(data) // 4 + len(noise) :]


def with_index_first(data, folder):
    with (
        av.open(io.BytesIO(data)) as source,
        av.open(folder / "first", "w", "mp4", {"movflags": "faststart"}) as file,
    ):
        stream = file.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                file.mux(packet)
    return (folder / "first").read_bytes()


DAMAGE = {
    "empty": lambda _: b"",
    "text": lambda _: b"<html>Not found</html>",
    "cut": lambda _: sample()[0][:-2000],
    "cut, with its index first": lambda at: with_index_first(sample()[0], at)[:-2000],
    "cut webm": lambda _: sample("vp9")[0][: len(sample("vp9")[0]) // 2],
    "scrambled": lambda _: scrambled(sample()[0]),
    "scrambled av1": lambda _: scrambled(sample("av1")[0]),
    "only sound": lambda _: recording(sweep(1, 8000), 8000, "M4A"),
    "too long": lambda _: video(panning(2), "h264 in Matroska", [0, 30 * 90_000]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_names_the_file_and_can_be_skipped(damage, tmp_path):
    (tmp_path / "bad.mp4").write_bytes(DAMAGE[damage](tmp_path))
    (tmp_path / "good.mp4").write_bytes(sample()[0])
    clips = VideoFolder(tmp_path).map(CenterClip(50), field="video")
    with pytest.raises(ValueError) as caught:
        whole(clips)
    assert "bad.mp4" in str(caught.value)
    with pytest.warns(UserWarning, match="bad.mp4"):
        assert_same_tree(whole(clips, on_error="skip")["video"], sample()[1][None])


def test_a_missing_file_is_never_skipped(tmp_path):
    clips = jdl.as_dataset([str(tmp_path / "gone.mp4")]).map(CenterClip(1))
    with pytest.raises(FileNotFoundError, match="gone.mp4"):
        whole(clips, on_error="skip")


def test_huge_frames_are_refused_from_the_header():
    header = b"YUV4MPEG2 W16000 H8000 F30:1 C420jpeg\nFRAME\n"
    with pytest.raises(ValueError, match="8,000 x 16,000 have over"):
        CenterClip(1)(header)


@pytest.mark.slow
def test_nothing_imports_torch(tmp_path):
    (tmp_path / "a.mp4").write_bytes(sample()[0])
    (tmp_path / "a.flac").write_bytes(recording(sweep(1, 8000), 8000))
    code = f"""import sys, jax_dataloader as jdl
jdl.video.CenterClip(1)('{tmp_path}/a.mp4'), jdl.audio.Decode(100)('{tmp_path}/a.flac')
print('torch' in sys.modules)"""
    assert python("-c", code) == "False\n"
