"""Random videos, against the FFmpeg program decoding them from the start."""

import random
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from jax_dataloader.video import CenterClip, EvenClips, RandomClip
from tests.media.ffmpeg import Job, run
from tests.media.pictures import photograph
from tests.support import examples

AT_ONCE = 10
HEIGHT, WIDTH = 48, 64
X264 = "libx264 -preset veryfast -x264-params scenecut=0:b-adapt=0"
X265 = "libx265 -preset ultrafast -x265-params log-level=none:pools=none:frame-threads=1"
ENCODERS = [  # options, and containers
    (f"{X264}:bframes=0", ["mp4", "matroska", "mpegts", "avi", "flv"]),
    (f"{X264}:bframes=3", ["mp4", "mov", "matroska", "mpegts", "avi", "flv"]),
    (f"{X264}:bframes=3", ["mp4", "avi"]),
    (f"{X264}:bframes=2:open-gop=1", ["mp4", "matroska", "mpegts", "avi"]),
    (f"{X265}:open-gop=1", ["mp4", "matroska", "mpegts"]),
    (f"{X265}:open-gop=0", ["mp4", "matroska"]),
    ("libaom-av1 -cpu-used 8 -usage realtime", ["mp4", "webm"]),
    ("libvpx-vp9 -cpu-used 5", ["webm", "mp4"]),
    ("libvpx -cpu-used 5", ["webm"]),
    ("mpeg4 -q:v 3 -bf 2", ["avi", "mp4", "matroska"]),
    ("mpeg2video -q:v 3 -bf 2", ["mpeg", "mpegts", "matroska"]),
    ("mjpeg -q:v 3 -pix_fmt yuvj420p", ["avi", "mov"]),
    ("wmv2 -q:v 3", ["asf", "avi"]),
]


@cache
def panning():
    pixels = np.asarray(photograph())
    return np.stack([pixels[180 : 180 + HEIGHT, 4 * i : 4 * i + WIDTH] for i in range(80)])


def written_as(rng, containers):
    container = rng.choice(containers)
    piped = rng.random() < 0.25
    if piped and container in ("mov", "mp4"):
        container += " -movflags frag_keyframe+empty_moov"
    return f"-f {container}", piped


class Case:
    def __init__(self, rng, stem):
        self.rng = rng
        encoder, containers = rng.choice(ENCODERS)
        panning()[: rng.randint(50, 80)].tofile(f"{stem}.rgb")
        rate = rng.choice(["25", "30", "30000/1001"])
        raw = f"-f rawvideo -pix_fmt rgb24 -s {WIDTH}x{HEIGHT} -r {rate}"
        container, piped = written_as(rng, containers)
        piped &= "libaom" not in encoder  # its header is complete only after the first frame
        options = f"-pix_fmt yuv420p -c:v {encoder} -g {rng.choice([6, 12, 30])} {container}"
        if rng.random() < 0.25:  # a variable rate
            options += " -vf select='gt(mod(n*n,7),1)+lt(n,2)' -fps_mode passthrough"
        self.jobs = [Job(f"{stem}.rgb", f"{stem}.first", options, raw, piped)]
        if rng.random() < 0.6:
            self.jobs.append(self.copied(stem, containers))
        self.path = Path(self.jobs[-1].target)
        as_stored = "-fps_mode passthrough -enc_time_base 1/90000 -pix_fmt rgb24"
        self.references = [
            Job(self.path, f"{stem}.frames", f"{as_stored} -f rawvideo"),
            Job(self.path, f"{stem}.times", f"{as_stored} -c:v rawvideo -f framecrc"),
        ]

    def copied(self, stem, containers):
        rng = self.rng
        if "-f avi" in self.jobs[0].options or "-f mpeg" in self.jobs[0].options:
            # Its packets may have no times, which only some containers put up with.
            containers = [each for each in containers if each in ("mp4", "avi", "mpeg", "mov")]
        else:
            containers = [
                each for each in containers if each != "avi"
            ]  # it can't take MP4's packets
        container, piped = written_as(rng, containers or ["matroska"])
        before = rng.choice(["", "", "-ss 0.3", "-ss 0.55"])
        if "-f mpeg" in self.jobs[0].options or self.jobs[0].piped:
            before = ""
        if container.startswith(("-f mp4", "-f mov")):
            before += f" -display_rotation {rng.choice([0, 0, 90, 180, 270])}"
            before += rng.choice(["", "", " -display_hflip", " -display_vflip"])
        options = f"-c copy {rng.choice(['', '', '-t 1'])} {container}"
        return Job(f"{stem}.first", f"{stem}.second", options, before, piped)

    def __repr__(self):
        return repr([(job.before, job.options, job.piped) for job in self.jobs])

    def value(self):
        return self.rng.choice([self.path, self.path.read_bytes()])

    def expected(self):
        """FFmpeg's frames, and their times."""
        lines = Path(self.references[1].target).read_text().splitlines()
        size = next(line for line in lines if line.startswith("#dimensions")).split()[-1]
        width, height = map(int, size.split("x"))
        frames = np.fromfile(self.references[0].target, np.uint8).reshape(-1, height, width, 3)
        times = [int(line.split(",")[2]) / 90_000 for line in lines if not line.startswith("#")]
        return frames, np.array(times)

    def check_numbers(self, frames, times):
        rng, count = self.rng, len(frames)
        whole = CenterClip(count + 1, times=True)(self.value())
        assert_same_frames(whole["frames"], frames[[*range(count), -1]])
        assert (np.diff(whole["times"])[:-1] > 0).all()
        if "avi" not in self.jobs[0].options + self.jobs[-1].options:  # it has no times of its own
            assert np.abs(whole["times"][:-1] - times).max() < 0.002
        for _ in range(3):
            stride, draw = rng.choice([1, 2, 5]), rng.random()
            start = int(draw * max(count - 2 * stride, 1))
            found = RandomClip(3, stride=stride).one(self.value(), np.array([draw]))
            assert_same_frames(found, frames.take(start + stride * np.arange(3), 0, mode="clip"))
        starts = np.linspace(0, count - 3, 4).round().astype(int)
        assert_same_frames(
            EvenClips(4, 2, stride=2)(self.value()), frames[starts[:, None] + [0, 2]]
        )
        parts = [range(count * i // 5, count * (i + 1) // 5) for i in range(5)]
        draws = [rng.random() for _ in parts]
        found = RandomClip(5, stride=None).one(self.value(), np.array(draws))
        numbers = [part[int(draw * len(part))] for part, draw in zip(parts, draws)]
        assert_same_frames(found, frames[numbers])
        return whole["times"][:-1]

    def check_times(self, frames, times):
        rng = self.rng
        first = rng.randrange(len(frames) - 3)
        stop = rng.randint(first + 2, len(frames) - 1)
        segment = {"path": self.path, "start": max(times[first], 0), "end": times[stop]}
        numbers = [*range(first, stop), stop - 1]
        assert_same_frames(CenterClip(len(numbers))(segment), frames[numbers])
        fps = rng.choice([4, 8, 12.5, 50])
        for value, last in [(self.value(), len(frames) - 1), (segment, stop - 1)]:
            clip = RandomClip(4, fps=fps, times=True)(value, np.random.default_rng(first))
            numbers = np.abs(times - clip["times"][:, None]).argmin(1)
            assert_same_frames(clip["frames"], frames[numbers])
            # There is a start from which each is the frame that is shown at its time.
            ends = np.append(times[1 : last + 1], np.inf)
            offsets = np.arange(4) / fps
            assert (times[numbers] - offsets).max() < (ends[numbers] - offsets).min() + 0.002

    def check_damage(self, times):
        """Whatever is still read must have all the frames."""
        last = self.jobs[-1]
        container = last.options.split("-f ")[-1].split()[0]
        data = self.path.read_bytes()
        place = self.rng.randrange(len(data) * 2 // 3, len(data) * 9 // 10) | 1
        damaged = []
        if container in ("matroska", "webm", "mpegts"):
            damaged.append((data[:place] + bytes(600) + data[place + 600 :])[: len(data)])
        if container == "mpegts" or not (last.piped or container in ("mpeg", "flv")):
            damaged.append(data[:place])
        for each in damaged:
            with suppress(ValueError):
                assert len(set(CenterClip(80, times=True)(each)["times"])) == len(times)

    def check(self):
        frames, times = self.expected()
        self.check_times(frames, self.check_numbers(frames, times))
        self.check_damage(times)
        with (  # as in a long file
            patch("jax_dataloader._codecs.video.timeline.LONG", 10),
            patch("jax_dataloader._codecs.video.reader.MOST_HELD", 0),
            patch("jax_dataloader._codecs.video.clips._FAR", 0.2),
        ):
            self.check_numbers(frames, times)


def assert_same_frames(found, expected):
    """Neighbours differ by a mean of over 10, and decoders may round differently."""
    assert found.shape == expected.shape
    worst = np.abs(found.astype(int) - expected).mean((-3, -2, -1))
    assert worst.max() < 1, worst.round()


def written(seed, folder):
    cases = [Case(random.Random(f"{seed} {i}"), f"{folder}/{i}") for i in range(AT_ONCE)]
    run(*[case.jobs[0] for case in cases])
    run(*[job for case in cases for job in case.jobs[1:]])
    run(*[job for case in cases for job in case.references])
    return cases


@settings(max_examples=max(examples(20) // AT_ONCE, 1), phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_clips_are_ffmpegs_frames(seed):
    with tempfile.TemporaryDirectory() as folder:
        for case in written(seed, folder):
            try:
                case.check()
            except Exception as error:
                error.add_note(repr(case))
                raise
