"""Segments of long recordings and videos, and their durations."""

import os
from functools import cache

import numpy as np
import pytest
import soundfile
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jax_dataloader as jdl
from jax_dataloader.audio import AudioFolder, Decode, RandomCrop
from jax_dataloader.video import CenterClip, RandomClip, VideoFolder
from tests.media.ffmpeg import Job, run
from tests.media.files import all_frames, panning, recording, sweep, video
from tests.media.pictures import photograph
from tests.stores.web import web_server
from tests.support import assert_same_tree, examples, whole

SEGMENTS = {"segments": ("start", "end")}
LONG = {  # options, and how far a segment may be from that part of the whole
    "a.wav": ("", 0),
    "a.flac": ("", 0),
    "a.mp3": ("-b:a 64k -compression_level 9", 1e-3),
    "a.opus": ("-b:a 64k -compression_level 0", 0.02),
    "a.webm": ("-c:a libopus -b:a 64k -compression_level 0", 0.02),
    "a.ogg": ("-c:a libvorbis -q:a 8", 1e-3),
    "a.m4a": ("-aac_coder fast -aac_pns 0 -b:a 48k", 1e-3),
}


def table(name, *segments):
    starts, ends = np.array(segments, float).T
    return {"file_name": np.array([name] * len(starts)), "start": starts, "end": ends}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """100 seconds of sound, and of video."""
    folder = tmp_path_factory.mktemp("long")
    noise = np.random.default_rng(0).normal(0, 0.1, 100 * 8000)
    soundfile.write(folder / "source.au", noise, 8000)
    (folder / "short.mp4").write_bytes(video(panning(60)))
    run(
        *[Job(folder / "source.au", folder / name, how[0]) for name, how in LONG.items()],
        Job(folder / "short.mp4", folder / "v.mp4", "-c copy", "-stream_loop 49"),
        Job(folder / "short.mp4", folder / "v.mkv", "-c copy", "-stream_loop 49"),
    )
    return folder


@pytest.fixture
def server(long):
    with web_server(long) as server:
        yield server


@pytest.mark.parametrize("name", LONG)
def test_a_segment_from_a_store_fetches_little_more_than_itself(name, long, server):
    rate = 48_000 if "opus" in name + LONG[name][0] else 8000
    everything = Decode(rate)(long / name)
    rows = AudioFolder(server.url, metadata=table(name, (70.25, 75.25)), **SEGMENTS)
    in_folder = rows.map(Decode(rate), field="audio")
    by_url = jdl.as_dataset(
        [{"audio": {"path": f"{server.url}/{name}", "start": 70.25, "end": 75.25}}]
    )
    for sounds in (in_folder, by_url.map(Decode(rate), field="audio")):
        server.sent = 0
        found = whole(sounds)["audio"][0]
        expected = everything[round(70.25 * rate) :][: 5 * rate]
        np.testing.assert_allclose(found, expected, atol=LONG[name][1], strict=True)
        searching = 200_000 if name in ("a.opus", "a.ogg", "a.webm") else 100_000
        assert 0 < server.sent < os.path.getsize(long / name) / 20 + searching


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
def test_a_clip_from_a_store_fetches_little_more_than_itself(name, long, server):
    frames = all_frames((long / "short.mp4").read_bytes())
    rows = VideoFolder(server.url, metadata=table(name, (80.5, 81)), **SEGMENTS)
    clip = whole(rows.map(CenterClip(15, times=True), field="video"))["video"]
    assert_same_tree(clip["frames"][0], frames[15:30])
    np.testing.assert_allclose(clip["times"][0], 80.5 + np.arange(15) / 30, atol=1e-3)
    assert server.sent < os.path.getsize(long / name) / 3


def test_a_long_mp4_file_is_read_by_its_index(long, server):
    frames = all_frames((long / "short.mp4").read_bytes())
    found = RandomClip(4, stride=7).one(f"{server.url}/v.mp4", np.array([0.8]))
    start = int(0.8 * (3000 - 21))
    assert_same_tree(found, frames[(start + 7 * np.arange(4)) % 60])
    assert server.sent < os.path.getsize(long / "v.mp4") / 3


@pytest.mark.parametrize("name", ["a.wav", "a.opus"])
def test_an_outage_within_a_decoder_is_no_damage(name, server, monkeypatch):
    rows = AudioFolder(server.url, metadata=table(name, (70, 75)), retry_for=0, **SEGMENTS)

    def refuse_once_the_header_is_read(self, *_):
        server.forbidden = server.sent > 10_000
        return True

    monkeypatch.setattr(type(server), "verify_request", refuse_once_the_header_is_read)
    with pytest.raises(OSError, match="403"):
        whole(rows.map(Decode(8000), field="audio"), on_error="skip")


def test_a_server_that_ignores_ranges(long):
    with web_server(long, ranges=False) as server:
        found = Decode(8000)({"path": f"{server.url}/a.flac", "start": 50, "end": 51})
    assert_same_tree(found, soundfile.read(long / "a.flac", 8000, 400_000, dtype="float32")[0])


@cache
def three_seconds(kind):
    data = recording(sweep(3, 16_000), 16_000, kind)
    return data, Decode(16_000)(data)


@settings(max_examples=examples(40))
@given(
    st.sampled_from(["WAV", "FLAC", "MP3", "OGG VORBIS", "M4A", "array"]),
    st.integers(0, 47_999),
    st.integers(1, 20_000),
    st.sampled_from([8000, 16_000, 22_050]),
    st.integers(0, 99),
)
def test_a_transform_works_within_a_segment(kind, start, length, rate, seed):
    data, samples = three_seconds("WAV" if kind == "array" else kind)
    stop = min(start + length, 48_000)
    value = {"array": samples, "sampling_rate": 16_000} if kind == "array" else {"bytes": data}
    segment = {**value, "start": start / 16_000, "end": stop / 16_000}
    everything = Decode(rate)({"array": samples, "sampling_rate": 16_000})
    length = round((segment["end"] - segment["start"]) * rate)
    assume(length)
    cut = {"array": everything[round(segment["start"] * rate) :][:length], "sampling_rate": rate}
    for transform in (Decode(rate), RandomCrop(0.25, rate=rate)):
        found, expected = (transform(each, np.random.default_rng(seed)) for each in (segment, cut))
        np.testing.assert_allclose(found, expected, atol=1e-3, strict=True)


def test_segments_on_every_backend(backend, long):
    samples = soundfile.read(long / "a.wav", dtype="float32")[0]
    rows = AudioFolder(long, metadata=table("a.flac", (1, 2), (80, 81), (99, 100)), **SEGMENTS)
    batch = whole(rows.map(Decode(8000), field="audio"), backend, num_workers=2)
    assert_same_tree(batch["audio"], samples.reshape(100, 8000)[[1, 80, 99]])


def test_segments_in_a_worker_process(long, server):
    rows = VideoFolder(server.url, metadata=table("v.mp4", (1, 2), (80, 81)), **SEGMENTS)
    clips = rows.map(RandomClip(2), field="video")
    assert_same_tree(whole(clips, num_workers=1, worker_type="process"), whole(clips))


def test_a_function_of_the_user_gets_the_bytes(long):
    data = (long / "a.mp3").read_bytes()
    plain = AudioFolder(long, metadata=table("a.mp3", (1, 2)))
    assert whole(plain.map(lambda audio: audio == data, field="audio"))["audio"].tolist() == [True]
    rows = AudioFolder(long, metadata=table("a.mp3", (1, 2)), **SEGMENTS)
    assert rows[0]["audio"] == {"bytes": data, "start": 1.0, "end": 2.0}
    # The segment isn't lost on the way through the function.
    passed_on = rows.map(dict).filter(lambda row: row["audio"]["bytes"] == data)
    assert whole(passed_on.map(Decode(8000), field="audio"))["audio"].shape == (1, 8000)


@pytest.mark.parametrize(
    ("segment", "message"),
    [
        ((300, 301), "lies outside the file, which lasts 100.0"),
        ((99.5, 100.5), "lies outside the file, which lasts 100.0"),
        ((-1, 1), "lies outside"),
        ((1, np.nan), "has no end"),
        ((2, 2), "is empty"),
        ((3, 2), "is empty"),
    ],
)
@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.opus", "v.mp4", "v.mkv"])
def test_a_bad_segment_names_its_row_and_can_be_skipped(name, segment, message, long):
    metadata = table(name, (99.5, 100.005), segment)
    if name.startswith("v"):
        rows = VideoFolder(long, metadata=metadata, **SEGMENTS).map(CenterClip(1), field="video")
    else:
        crop = RandomCrop(0.1, rate=8000)
        rows = AudioFolder(long, metadata=metadata, **SEGMENTS).map(crop, field="audio")
    with pytest.raises(ValueError, match=f"(?s)row 1.*{name}.*{message}"):
        whole(rows)
    with pytest.warns(UserWarning):
        assert whole(rows, on_error="skip")["start"].tolist() == [99.5]


def test_mistakes(long):
    metadata = table("a.wav", (1, 2))
    for options, message in [
        ({"segments": ("start", "end")}, "no effect without metadata"),
        ({"metadata": metadata, "segments": "start"}, "must name two columns"),
        ({"metadata": metadata, "segments": ("start", "stop")}, "no column 'stop'"),
        ({"metadata": {**metadata, "end": np.array(["0:02"])}, **SEGMENTS}, "seconds as numbers"),
        ({"metadata": {**metadata, "duration": np.ones(1)}, "durations": True}, "already"),
    ]:
        with pytest.raises(ValueError, match=message):
            AudioFolder(long, **options)
    with pytest.raises(ValueError, match="both 'start' and 'end'"):
        Decode(8000)({"path": long / "a.wav", "start": 1})
    with pytest.raises(TypeError, match="a dict of their own"):
        Decode(8000)({"path": long / "a.wav", "start": 1, "end": 2, "text": "hello"})


def test_durations_are_exact_and_kept_in_the_index(long, server):
    names = ["a.wav", "a.flac", "a.mp3", "a.opus", "a.ogg", "a.webm"]
    for root in (long, server.url):
        sounds = AudioFolder(root, metadata={"file_name": np.array(names)}, durations=True)
        assert sounds.durations.tolist() == [100.0] * 6
        videos = VideoFolder(
            root, metadata={"file_name": np.array(["v.mp4", "v.mkv"])}, durations=True
        )
        assert whole(videos.select_columns("duration"))["duration"].tolist() == [100, 100]
    assert 0 < server.sent < 2_000_000
    server.sent = 0
    again = AudioFolder(server.url, metadata={"file_name": np.array(names)}, durations=True)
    assert again.durations.tolist() == [100.0] * 6 and server.sent == 0


def test_buckets_of_durations(tmp_path):
    for number, seconds in enumerate([0.5, 1.25, 0.25, 1]):
        (tmp_path / f"{number}.flac").write_bytes(recording(sweep(seconds, 8000), 8000))
    sounds = AudioFolder(tmp_path, durations=True).map(Decode(8000), field="audio")
    sampler = jdl.BucketBatchSampler("duration", batch_size=2, boundaries=[0.5, 1.25])
    loader = jdl.DataLoader(sounds, batch_sampler=sampler, collate_fn=jdl.PadCollate())
    found = {batch["audio"].shape[1]: sorted(batch["duration"].tolist()) for batch in loader}
    assert found == {4000: [0.25, 0.5], 10_000: [1, 1.25]}

    (tmp_path / "0.flac").write_bytes(recording(sweep(2, 8000), 8000))
    assert AudioFolder(tmp_path, durations=True).durations.tolist() == [2, 1.25, 0.25, 1]
    parts = AudioFolder(tmp_path, metadata=table("0.flac", (0.35, 1.1)), durations=True, **SEGMENTS)
    assert parts[0]["duration"] == 0.75
    with pytest.raises(ValueError, match="Row 1 of metadata names .*0.flac, but .* outside"):
        AudioFolder(tmp_path, metadata=table("0.flac", (0, 1), (1, 3)), durations=True, **SEGMENTS)
    (tmp_path / "1.flac").write_bytes(b"<html>")
    with pytest.raises(ValueError, match="1.flac"):
        AudioFolder(tmp_path, durations=True)


@pytest.mark.parametrize("late", ["0:v", "1:a"])
def test_the_times_of_frames_find_their_sound(late, tmp_path):
    """Frame 30 is shown with a click, though one of the streams starts half a second late."""
    delays = {"0:v": 0, "1:a": 0} | {late: 0.5}
    click = np.zeros(24_000, np.float32)
    click[round((1 + delays["0:v"] - delays["1:a"]) * 8000)] = 0.5
    soundfile.write(tmp_path / "click.wav", click, 8000)
    (tmp_path / "silent.mp4").write_bytes(video(panning(60)))
    sound = f"-itsoffset {delays['1:a']} -i {tmp_path}/click.wav"
    both = Job(tmp_path / "silent.mp4", tmp_path / "both.mkv", "-map 1:v -c copy")
    both.before = f"{sound} -itsoffset {delays['0:v']}"
    run(both)
    time = CenterClip(60, times=True)(both.target)["times"][30]
    found = Decode(8000)({"path": both.target, "start": time - 0.75, "end": time + 0.25})
    assert (found.argmax(), len(found)) == (6000, 8000)


def with_sound(folder, name, seconds, options, more=""):
    """A video with so many seconds of noise, of which the samples are returned too."""
    samples = np.int16(np.random.default_rng(0).integers(-999, 999, round(seconds * 8000)))
    soundfile.write(folder / "noise.wav", samples, 8000)
    (folder / "silent.mp4").write_bytes(video(panning(60)))
    job = Job(folder / "silent.mp4", folder / name, f"-map 1:a -c:v copy {options}")
    job.before = f"{more} -i {folder}/silent.mp4 -i {folder}/noise.wav"
    run(job)
    return job.target, np.float32(samples / 32768)


def test_silence_follows_a_sound_that_ends_before_its_video(tmp_path):
    path, samples = with_sound(tmp_path, "a.mov", 1.5, "-c:a copy", "-stream_loop 34")
    expected = np.concatenate([samples, np.zeros(69 * 8000, np.float32)])
    for start, end in [(1, 2), (3, 4), (1, 70)]:
        segment = {"path": path, "start": start, "end": end}
        assert_same_tree(Decode(8000)(segment), expected[start * 8000 : end * 8000])
        last = RandomCrop(1, rate=8000).one(segment, np.array([0.9999999]))
        assert_same_tree(last, expected[(end - 1) * 8000 : end * 8000])
    assert Decode(16_000, mono=False)({"path": path, "start": 3, "end": 4}).shape == (16_000, 1)
    with pytest.raises(ValueError, match="lasts 70.0"):
        Decode(8000)({"path": path, "start": 69, "end": 71})
    parts = AudioFolder(tmp_path, metadata=table("a.mov", (1, 2)), durations=True, **SEGMENTS)
    assert parts.durations.tolist() == [1]
    sounds = AudioFolder(tmp_path, metadata={"file_name": np.array(["a.mov"])}, durations=True)
    assert sounds.durations.tolist() == [1.5]


def test_a_subtitle_may_outlast_sound_and_picture(tmp_path):
    (tmp_path / "a.srt").write_text("1\n00:00:30,000 --> 00:00:42,000\nhi\n")
    path, samples = with_sound(tmp_path, "plain.mkv", 40, "-c:a flac", "-stream_loop 19")
    job = Job(tmp_path / "a.srt", tmp_path / "a.mkv", "-map 0:a -map 1 -c copy", f"-i {path}")
    run(job)
    crop = RandomCrop(1, rate=8000).one(job.target, np.array([0.9999999]))
    assert_same_tree(crop, samples[-8000:])
    clip = CenterClip(30)({"path": job.target, "start": 39, "end": 40})
    assert_same_tree(clip, all_frames((tmp_path / "silent.mp4").read_bytes())[30:])
    with pytest.raises(ValueError, match="cut short"):
        RandomCrop(1, rate=8000).one(job.target.read_bytes()[:-9000], np.array([0.9999999]))


def test_cover_art_moves_no_segment(long, tmp_path):
    photograph().reduce(16).save(tmp_path / "cover.jpg")
    options = f"-t 2 -c:a libvorbis -attach {tmp_path}/cover.jpg -metadata:s:t mimetype=image/jpeg"
    run(Job(long / "source.au", path := tmp_path / "a.mka", options))
    found = Decode(8000)({"path": path, "start": 1, "end": 1.5})
    assert_same_tree(found, Decode(8000)(path)[8000:12_000])
