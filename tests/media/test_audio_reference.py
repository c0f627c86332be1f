"""Random recordings, against the FFmpeg program decoding them from the start."""

import random
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import soundfile
import soxr
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from jax_dataloader.audio import Decode, RandomCrop
from tests.media.ffmpeg import Job, run
from tests.support import examples

AT_ONCE = 20
RATES = [8000, 11_025, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000]
CONTAINERS = {
    "pcm_s16le": ["wav", "wav -rf64 always", "w64", "avi", "matroska", "mov", "caf"],
    "pcm_s24le": ["wav", "matroska"],
    "pcm_f32le": ["wav"],
    "pcm_u8": ["wav"],
    "pcm_mulaw": ["wav", "au"],
    "pcm_s16be": ["aiff", "au"],
    "adpcm_ima_wav": ["wav"],
    "flac": ["flac", "flac", "ogg", "matroska", "mp4"],
    "alac": ["ipod"],
    "libmp3lame": ["mp3", "mp3", "mp3", "mp3 -write_xing 0", "avi", "matroska", "mp4", "wav"],
    "aac": ["ipod", "mp4", "adts", "matroska", "mpegts"],
    "libvorbis": ["ogg", "ogg", "webm"],
    "libopus": ["ogg", "ogg", "webm", "mp4"],
}
ENCODERS = [*CONTAINERS, *["flac", "libmp3lame", "libmp3lame", "aac", "libvorbis", "libopus"] * 2]
# After a seek, AAC draws other noise where it stores none, and Opus never quite forgets its past.
AFTER_A_SEEK = {"aac": 0.2, "libopus": 0.02}


def quality(rng, encoder):
    if encoder == "libmp3lame":
        return rng.choice(["-q:a 2", "-q:a 9", "-b:a 8k", "-b:a 32k", "-b:a 64k", "-b:a 128k"])
    if encoder == "libopus":
        return f"-b:a {rng.choice([12, 24, 96])}k -frame_duration {rng.choice([10, 20, 60])}"
    if encoder == "flac":
        return rng.choice(["-sample_fmt s16", "-sample_fmt s32"])
    if encoder == "aac":
        return f"-b:a {rng.choice([16, 48, 128])}k -aac_coder fast"
    return f"-q:a {rng.choice([0, 4])}" if encoder == "libvorbis" else ""


def written_as(rng, encoder):
    container = rng.choice(CONTAINERS[encoder])
    piped = rng.random() < 0.3 and container not in ("aiff", "caf", "w64", "wav -rf64 always")
    if piped and container in ("mov", "mp4", "ipod"):
        container += " -movflags empty_moov -frag_duration 500000"
    return f"-strict unofficial -f {container}", piped


class Case:
    def __init__(self, rng, stem):
        self.rng = rng
        self.encoder = encoder = rng.choice(ENCODERS)
        self.rate = rng.choice([8000, 16_000, 48_000] if encoder == "libopus" else RATES)
        channels = rng.choice([1, 1, 2, 2, 6 if encoder in ("flac", "pcm_s16le", "aac") else 1])
        seconds = rng.uniform(1.5, 6 if encoder == "libmp3lame" else 3)
        time = np.arange(int(seconds * self.rate))[:, None] / self.rate
        noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 0.03, (len(time), channels))
        # Its bursts make encoders change the length of their blocks, and their bit rate.
        samples = (np.sin((900 + 400 * time) * time) / 3 + noise) * (np.sin(7 * time * time) > -0.5)
        soundfile.write(f"{stem}.wav", samples, self.rate)
        container, piped = written_as(rng, encoder)
        options = f"-c:a {encoder} {quality(rng, encoder)} {container}"
        self.jobs = [Job(f"{stem}.wav", f"{stem}.first", options, piped=piped)]
        if rng.random() < 0.4 and "mpegts" not in container and "adts" not in container:
            cut = rng.choice(["", "-t 1.1", "-ss 0.4", "-ss 0.3 -t 1"])
            container, piped = written_as(rng, encoder)
            options = f"-c copy {cut} {container}"
            self.jobs.append(Job(f"{stem}.first", f"{stem}.second", options, piped=piped))
        self.path = Path(self.jobs[-1].target)
        self.reference = Job(self.path, f"{stem}.au", "-c:a pcm_f32be")

    def __repr__(self):
        return f"{self.rate} Hz, {[(job.options, job.piped) for job in self.jobs]}"

    def value(self):
        return self.rng.choice([self.path, self.path.read_bytes()])

    def check_whole(self, whole, rate):
        assert_close(Decode(rate, mono=False)(self.value()), whole, 1e-4)

    def check_crop(self, whole, stored, error):
        rate = self.rng.choice([stored, stored, 16_000])
        expected = soxr.resample(whole.mean(1), stored, rate) if rate != stored else whole.mean(1)
        draw = self.rng.choice([0, 0.9999999, self.rng.random(), self.rng.random()])
        start = int(draw * (len(expected) - rate // 5 + 1))
        found = RandomCrop(0.2, rate=rate).one(self.value(), np.array([draw]))
        assert_close(found, expected[start:][: rate // 5], error)

    def check_segment(self, whole, rate, error):
        start = self.rng.randrange(len(whole) - 1)
        stop = self.rng.choice([len(whole), self.rng.randint(start + 1, len(whole))])
        segment = {"path": self.path, "start": start / rate, "end": stop / rate}
        assert_close(Decode(rate, mono=False)(segment), whole[start:stop], error)

    def check_damage(self, whole, rate):
        """Whatever is still read must be as long as the whole, or sound would come too early."""
        last = self.jobs[-1]
        container = last.options.split("-f ")[-1].split()[0]
        data = self.path.read_bytes()
        place = self.rng.randrange(len(data) * 2 // 3, len(data) * 9 // 10)
        damaged = []
        if container in ("ogg", "flac", "matroska", "webm", "mpegts"):
            damaged.append((data[:place] + bytes(600) + data[place + 600 :])[: len(data)])
        if not (last.piped or container in ("adts", "mpegts", "flac") or "xing 0" in last.options):
            damaged.append(data[:place])
        for each in damaged:
            with suppress(ValueError):
                assert Decode(rate, mono=False)(each).shape == whole.shape

    def check(self):
        whole, rate = soundfile.read(self.reference.target, dtype="float32", always_2d=True)
        self.check_whole(whole, rate)
        self.check_damage(whole, rate)
        self.check_crop(whole, rate, 1e-3)
        self.check_crop(whole, rate, 1e-3)
        self.check_segment(whole, rate, 1e-3)
        with (  # as far into a long file
            patch("jax_dataloader._codecs.audio.ffmpeg.NEAR", 0),
            patch("jax_dataloader._codecs.audio.sndfile.FAR", 0),
        ):
            self.check_crop(whole, rate, AFTER_A_SEEK.get(self.encoder, 1e-3))
            self.check_segment(whole, rate, AFTER_A_SEEK.get(self.encoder, 1e-3))


def assert_close(found, expected, error):
    assert (found.shape, found.dtype) == (expected.shape, np.float32), (found.shape, expected.shape)
    worst = np.abs(found - expected).max()
    assert worst <= error, worst


def written(seed, folder):
    cases = [Case(random.Random(f"{seed} {i}"), f"{folder}/{i}") for i in range(AT_ONCE)]
    run(*[case.jobs[0] for case in cases])
    run(*[job for case in cases for job in case.jobs[1:]])
    run(*[case.reference for case in cases])
    return cases


@settings(max_examples=examples(40) // AT_ONCE, phases=[Phase.explicit, Phase.generate])
@example(2**32)  # a seek that lands where Vorbis changes its blocks
@given(st.integers(0, 2**32))
def test_recordings_crops_and_segments_are_ffmpegs(seed):
    with tempfile.TemporaryDirectory() as folder:
        for case in written(seed, folder):
            try:
                case.check()
            except Exception as error:
                error.add_note(repr(case))
                raise
