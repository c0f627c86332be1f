"""Sound and video whose headers or times mislead, and damage that decoders pass over."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from jax_dataloader.audio import AudioFolder, Decode, RandomCrop
from jax_dataloader.video import CenterClip, EvenClips, RandomClip, VideoFolder
from tests.media.ffmpeg import Job, run
from tests.media.files import all_frames, panning, recording, sweep, video
from tests.support import assert_same_tree

SOUNDS = {  # options, and whether it is written to a pipe
    "mp3 from a pipe": ("-q:a 2 -f mp3", True),
    "mp3 of 16 kHz": ("-ar 16000 -f mp3", False),
    "mp3 of a low bit rate": ("-ar 24000 -ac 2 -b:a 8k -f mp3", False),
    "vorbis": ("-c:a libvorbis -f ogg", False),
    "flac from a pipe": ("-f flac", True),
    "flac in ogg": ("-c:a flac -f ogg", False),
    "wav from a pipe": ("-f wav", True),
    "aac": ("-aac_coder fast -f adts", False),
    "avi": ("-c:a libmp3lame -f avi", False),
    "m4a": ("-aac_coder fast -metadata title=TITLE -f ipod", False),
    "webm": ("-ar 8000 -c:a libopus -compression_level 0 -f webm", False),
    "ac3": ("-f ac3", False),
    "webm from a pipe": ("-ar 8000 -c:a libopus -compression_level 0 -f webm", True),
    "wma": ("-c:a wmav2 -f asf", False),
}


def with_latin_title(data):
    assert b"TITLE" in data
    return data.replace(b"TITLE", "Grüße".encode("latin-1"))


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    samples = sweep(10, 32_000)
    samples[:16_000] = np.random.default_rng(0).uniform(-0.5, 0.5, 16_000)  # a high first bit rate
    soundfile.write(folder / "source.wav", samples, 32_000)
    run(*[Job(folder / "source.wav", folder / n, o, piped=p) for n, (o, p) in SOUNDS.items()])
    (folder / "m4a").write_bytes(with_latin_title((folder / "m4a").read_bytes()))
    run(*[Job(folder / name, folder / f"{name}.au", "-c:a pcm_f32be") for name in SOUNDS])
    return folder


@pytest.mark.parametrize("name", SOUNDS)
def test_a_recording_and_its_crops(name, sounds):
    expected, rate = soundfile.read(sounds / f"{name}.au", dtype="float32", always_2d=True)
    assert len(expected) > 9.9 * rate
    found = Decode(rate, mono=False)(sounds / name)
    np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)
    for draw in (0.4, 0.95, 0.9999999):
        start = int(draw * (len(expected) - rate // 10 + 1))
        crop = RandomCrop(0.1, rate=rate, mono=False).one(sounds / name, np.array([draw]))
        np.testing.assert_allclose(crop, expected[start:][: rate // 10], atol=1e-3, strict=True)


@pytest.mark.parametrize(
    "name", ["vorbis", "flac from a pipe", "flac in ogg", "mp3 of 16 kHz", "webm"]
)
def test_damage_in_the_middle(name, sounds):
    data = bytearray((sounds / name).read_bytes())
    middle = len(data) // 2
    data[middle : middle + 2000] = bytes(2000)
    with pytest.raises(ValueError, match="damaged"):
        Decode(8000)(data)


@pytest.mark.parametrize(
    "name",
    [
        "flac from a pipe",
        "flac in ogg",
        "avi",
        "webm",
        "webm from a pipe",
        "aac",
        "ac3",
        "wma",
        "AIFF",
        "AU",
        "CAF",
        "W64",
    ],
)
def test_half_of_a_file_and_what_is_left_of_it(name, sounds, tmp_path):
    data = (sounds / name).read_bytes() if name in SOUNDS else recording(sweep(9, 8000), 8000, name)
    (tmp_path / "half").write_bytes(data[: len(data) // 2 + 21])
    with pytest.raises(ValueError, match="half: .*cut short"):
        Decode(8000)(tmp_path / "half")
    run(Job(tmp_path / "half", tmp_path / "left.wav"))
    assert len(Decode(8000)(tmp_path / "left.wav")) > 8000


@pytest.mark.parametrize(("kind", "chunk"), [("WAV", b"data"), ("AIFF", b"SSND")])
def test_a_header_that_gives_the_size_0(kind, chunk):
    samples = np.float32(np.arange(-500, 500) / 1024)
    data = bytearray(recording(np.int16(samples * 32768), 8000, kind))
    size = data.index(chunk) + 4
    data[4:8] = data[size : size + 4] = bytes(4)
    assert_same_tree(Decode(8000)(data), samples)


def crc(data, width, polynomial):
    value = 0
    for byte in data:
        value ^= byte << width - 8
        for _ in range(8):
            value = (value << 1 ^ (polynomial if value >> width - 1 else 0)) % 2**width
    return value.to_bytes(width // 8)


@pytest.mark.parametrize(("bits", "code"), [(12, 2), (20, 5)])
def test_flac_of_odd_depths(bits, code):
    """FFmpeg can't write it. This is one frame of 192 verbatim samples."""
    values = np.arange(-96, 96) * 21
    facts = 8000 << 44 | (bits - 1) << 36 | len(values)
    header = b"fLaC\x80\0\0\x22" + (192).to_bytes(2) * 2 + bytes(6) + facts.to_bytes(8) + bytes(16)
    frame = bytes([0xFF, 0xF8, 0x14, code << 1, 0])
    packed = int("".join(f"{value % 2**bits:0{bits}b}" for value in values), 2)
    frame += crc(frame, 8, 0x07) + b"\x02" + packed.to_bytes(24 * bits)
    found = Decode(8000)(header + frame + crc(frame, 16, 0x8005))
    assert_same_tree(found, np.float32(values / 2 ** (bits - 1)))


def test_joined_files_of_different_rates(sounds, tmp_path):
    parts = [(sounds / name).read_bytes() for name in ("mp3 of 16 kHz", "mp3 of a low bit rate")]
    (tmp_path / "both.mp3").write_bytes(b"".join(parts))
    run(Job(tmp_path / "both.mp3", tmp_path / "both.au", "-c:a pcm_f32be"))
    expected, rate = soundfile.read(tmp_path / "both.au", dtype="float32")
    found = Decode(rate)(tmp_path / "both.mp3")
    assert len(found) == len(expected) > 19.9 * rate
    np.testing.assert_allclose(found[: 9 * rate], expected[: 9 * rate], atol=1e-4)


@pytest.mark.parametrize("count", [2, 60])
def test_flac_files_that_were_joined_by_copying(count, tmp_path):
    samples = np.int16(np.random.default_rng(0).integers(-99, 99, 40_000))
    soundfile.write(tmp_path / "one.flac", samples, 8000)
    (tmp_path / "list").write_text("file one.flac\n" * count)
    run(Job(tmp_path / "list", tmp_path / "all.flac", "-c copy", "-f concat"))
    expected = np.float32(np.tile(samples, count) / 32768)
    assert_same_tree(Decode(8000)(tmp_path / "all.flac"), expected)
    last = {"path": tmp_path / "all.flac", "start": 5 * count - 1, "end": 5 * count}
    assert_same_tree(Decode(8000)(last), expected[-8000:])


def test_folders_take_all_that_they_can_decode(tmp_path):
    (tmp_path / "class").mkdir()
    for name in ["a.wav", "a.mp4", "b.webm", "c.wma", "d.ts", "e.WMV", "notes.txt"]:
        (tmp_path / "class" / name).touch()
    sounds, videos = (
        [Path(p).name for p in kind(tmp_path).files] for kind in (AudioFolder, VideoFolder)
    )
    assert sounds == ["a.wav", "b.webm", "c.wma", "d.ts", "e.WMV"]
    assert videos == ["a.mp4", "b.webm", "d.ts", "e.WMV"]


@pytest.mark.parametrize("quality", ["-q:a 9", "-b:a 16k"])
@pytest.mark.parametrize("rate", [24_000, 32_000])
def test_crops_of_mp3_print_nothing(quality, rate, sounds, tmp_path, capfd):
    path = tmp_path / "long.mp3"
    options = f"-ar {rate} {quality} -compression_level 9"
    run(Job(sounds / "source.wav", path, options, "-stream_loop 3"))
    everything = Decode(rate)(path)
    for draw in np.linspace(0.3, 0.99, 25):
        start = int(draw * (len(everything) - rate // 10 + 1))
        crop = RandomCrop(0.1, rate=rate).one(path, np.array([draw]))
        np.testing.assert_allclose(crop, everything[start:][: rate // 10], atol=1e-3)
    assert capfd.readouterr().err == ""


def test_an_array_may_have_its_channels_first():
    samples = np.stack([sweep(1, 48_000), -sweep(1, 48_000)])
    for array in (samples, samples.T):
        found = Decode(48_000, mono=False)({"array": array, "sampling_rate": 48_000})
        assert_same_tree(found, samples.T)


def test_a_playlist_opens_no_other_file(sounds):
    with pytest.raises(ValueError, match="no known format"):
        Decode(8000)(
            f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{sounds}/source.wav\n".encode()
        )


X264 = "-c:v libx264 -x264-params scenecut=0:b-adapt=0:bframes=3:keyint=12"
X265 = "-c:v libx265 -preset ultrafast -x265-params log-level=none:keyint=12:open-gop=1"
VIDEOS = {  # how it is written, and the options for the input and the output of its copy
    "from avi": (f"{X264} -f avi", "", "-f mp4"),
    "from avi, open groups": (f"{X264}:open-gop=1 -f avi", "", "-f mp4"),
    "cut hevc": (f"{X265} -f mp4", "-ss 0.55", "-f matroska"),
    "cut h264": (f"{X264}:open-gop=1 -f mp4", "-ss 0.55", "-f matroska"),
    "no key frame first": (f"{X264} -f mp4", "", "-ss 0.15 -copyinkf -f mpegts"),
    "mirrored": (f"{X264} -f mp4", "-display_hflip", "-f mp4"),
    "upside down": (f"{X264} -f mp4", "-display_vflip", "-f mp4"),
    "with a margin": (f"{X264} -f mp4", "", "-bsf:v h264_metadata=crop_left=2 -f mp4"),
    "ten bits": (f"{X264} -pix_fmt yuv420p10le -f mp4", "", "-f mp4"),
    "titled": (f"{X264} -f mp4", "", "-metadata title=TITLE -f mp4"),
}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    (folder / "source").write_bytes(video(panning(50)))
    run(*[Job(folder / "source", folder / f"{n}.first", how[0]) for n, how in VIDEOS.items()])
    run(
        *[
            Job(folder / f"{name}.first", folder / name, f"-c copy {after}", before)
            for name, (_, before, after) in VIDEOS.items()
        ]
    )
    (folder / "titled").write_bytes(with_latin_title((folder / "titled").read_bytes()))
    as_stored = "-fps_mode passthrough -pix_fmt rgb24 -f rawvideo"
    run(*[Job(folder / name, folder / f"{name}.rgb", as_stored) for name in VIDEOS])
    return folder


@pytest.mark.parametrize("name", VIDEOS)
def test_each_frame_is_ffmpegs(name, videos):
    width = 94 if name == "with a margin" else 96
    expected = np.fromfile(videos / f"{name}.rgb", np.uint8).reshape(-1, 64, width, 3)
    count = len(expected)
    draws = (np.arange(count) + 0.5) / count
    singly = np.concatenate([RandomClip(1).one(videos / name, draw[None]) for draw in draws])
    for found in (singly, CenterClip(count, stride=None)(videos / name)):
        assert found.shape == expected.shape
        assert np.abs(found.astype(int) - expected).mean((1, 2, 3)).max() < 1


def test_matroska_from_a_pipe_may_overstate_its_duration(videos, tmp_path):
    run(Job(videos / "source", tmp_path / "whole.mkv", "-c copy"))
    run(Job(tmp_path / "whole.mkv", tmp_path / "end", "-ss 0.8 -f matroska", piped=True))
    data = (tmp_path / "end").read_bytes()
    assert len(set(CenterClip(50, times=True)(data)["times"])) == 26
    with pytest.raises(ValueError, match="cut short"):
        CenterClip(1)(data[:-500])


def test_joined_transport_streams():
    data = video(panning(20), "h264 in MPEG-TS")
    assert_same_tree(CenterClip(40)(data * 2), np.concatenate([all_frames(data)] * 2))


def test_a_turn_that_is_no_right_angle_is_refused_with_a_way_out(videos, tmp_path):
    run(Job(videos / "source", tmp_path / "tilted.mp4", "-c copy", "-display_rotation 30"))
    with pytest.raises(ValueError, match="no right angle. Encode it again with FFmpeg"):
        CenterClip(1)(tmp_path / "tilted.mp4")
    run(Job(tmp_path / "tilted.mp4", tmp_path / "again.mp4"))
    assert CenterClip(1)(tmp_path / "again.mp4").shape == (1, 64, 96, 3)


def test_too_many_frames_are_refused_at_once():
    with pytest.raises(ValueError, match="65,536 frames, but 100,000,000"):
        CenterClip(10**8)
    with pytest.raises(ValueError, match="65,536 frames, but 1,000,000"):
        EvenClips(1000, 1000)
    with pytest.raises(ValueError, match="60,000 frames of 256 x 256 take 11 GiB"):
        CenterClip(60_000)(video([np.zeros((256, 256, 3), np.uint8)]))


@pytest.mark.parametrize("suffix", ["flv", "mxf", "m2ts", "y4m"])
def test_a_video_that_is_cut_short(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    sources = "testsrc2=s=96x64:d=4[out0]" + ("" if suffix == "y4m" else ";sine=d=4:r=48000[out1]")
    run(
        Job(sources, path, "-c:v libx264 -c:a aac" if suffix == "flv" else "", "-f lavfi"),
        stream="",
    )
    data = path.read_bytes()
    transforms = [CenterClip(4, stride=None)] + ([] if suffix == "y4m" else [Decode(8000)])
    for transform in transforms:
        transform(data)
        for share in (0.31, 0.52, 0.73):
            with pytest.raises(ValueError, match="cut short"):
                transform(data[: int(len(data) * share) | 1])


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("default", [0, 1])
def test_the_default_track_is_read(suffix, default, tmp_path):
    path = tmp_path / f"a.{suffix}"
    sources = "color=black:32x32:d=1[out0];color=white:32x32:d=1[out1];sine=300:d=2[out2];sine=900:d=2[out3]"
    marks = f"-disposition 0 -disposition:v:{default} default -disposition:a:{default} default"
    run(Job(sources, path, f"-c:a aac {marks}", "-f lavfi"), stream="")
    assert (CenterClip(1)(path) == [0, 255][default]).all()
    assert np.abs(np.fft.rfft(Decode(8000)(path)[:8000])).argmax() == [300, 900][default]
