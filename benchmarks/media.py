"""Workloads of masks, video, speech and robots. The peers run under torch's loader with two processes."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import jax_dataloader as jdl
from benchmarks import peers
from benchmarks.images import CROP, write_photographs
from benchmarks.timing import Race
from benchmarks.workloads import ours, rng
from tests.support import usual_priority

CAMERAS = ["observation.images.top", "observation.images.wrist"]
CLIP_CROP = jdl.vision.RandomResizedCrop(224)


class Files:
    def __init__(self, files: list[Any]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)


def in_processes(dataset: Files, batch_size: int) -> peers.Epoch:
    return peers.torch_loader(dataset, batch_size, num_workers=2, persistent_workers=True)


class WithAlbumentations(Files):
    transform: Any = None

    def __getitem__(self, row: int) -> dict[str, np.ndarray]:
        import albumentations
        import cv2

        if self.transform is None:
            cv2.setNumThreads(0)
            crop = albumentations.RandomResizedCrop((224, 224))
            self.transform = albumentations.Compose([crop, albumentations.HorizontalFlip()])
        image = cv2.imread(self.files[row]["image"], cv2.IMREAD_COLOR_RGB)
        mask = cv2.imread(self.files[row]["mask"], cv2.IMREAD_UNCHANGED)
        return self.transform(image=image, mask=mask)


def segments(folder: Path) -> Race:
    write_photographs(folder, 375, 500, 1024)
    rows = [{"image": str(path), "mask": f"{path}.png"} for path in folder.glob("*/*.jpg")]
    for row in rows:
        regions = Image.open(row["image"]).convert("L").reduce(25).resize((500, 375), Image.BICUBIC)
        Image.fromarray(np.asarray(regions) // 40).save(row["mask"])
    pairs = jdl.as_dataset(rows).map(jdl.vision.Together(CROP, masks="mask"))
    contenders = {
        **ours(pairs, 64, num_workers=2),
        "Albumentations": in_processes(WithAlbumentations(rows), 64),
    }
    return Race(64, contenders, cut_after=30)


def moving_photograph(count: int, height: int, width: int) -> Any:
    """A window that sways over a mosaic of two photographs."""
    from sklearn.datasets import load_sample_images

    china, flower = load_sample_images().images
    mosaic = np.vstack([np.hstack([china, flower]), np.hstack([flower, china])])
    room = np.subtract(mosaic.shape[:2], (height, width))
    phase = rng.uniform(0, 6, 2)
    for number in range(count):
        top, left = (room * (1 + np.sin(phase + number / np.array([90, 140]))) / 2).astype(int)
        yield mosaic[top : top + height, left : left + width].copy()


def resized(frames: Any) -> Any:
    """As torchvision's `resize` of uint8."""
    import torch

    frames = frames.contiguous(memory_format=torch.channels_last)
    return torch.nn.functional.interpolate(frames, (224, 224), mode="bilinear", antialias=True)


class ClipsWithTorchcodec(Files):
    seek_mode = "approximate"

    def __getitem__(self, row: int) -> Any:
        from torchcodec.decoders import VideoDecoder

        decoder = VideoDecoder(self.files[row], seek_mode=self.seek_mode, num_ffmpeg_threads=1)
        start = np.random.randint(len(decoder) - 60)
        frames = decoder.get_frames_in_range(start, start + 61, 4).data
        draws = np.random.random(CLIP_CROP.draws).tolist()
        top, left, bottom, right = CLIP_CROP.crop(*frames.shape[2:], draws).box
        return resized(frames[..., top:bottom, left:right])


def write_clips(folder: Path, count: int = 8) -> list[str]:
    import av

    files = [str(folder / f"{i}.mp4") for i in range(count)]
    for path in files:
        with av.open(path, "w") as file:
            stream = file.add_stream("libx264", 30, width=340, height=256)
            for pixels in moving_photograph(300, 256, 340):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            file.mux(stream.encode())
    return files


def clips(folder: Path) -> Race:
    files = write_clips(folder) * 8
    videos = jdl.as_dataset(files).map(jdl.video.RandomClip(16, stride=4, crop=CLIP_CROP))
    contenders = {
        **ours(videos, 4, num_workers=2),
        "torchcodec": in_processes(ClipsWithTorchcodec(files), 4),
    }
    return Race(4, contenders, cut_after=30)


class SpeechWithTorchcodec(Files):
    def __getitem__(self, row: int) -> Any:
        from torchcodec.decoders import AudioDecoder

        decoder = AudioDecoder(self.files[row], sample_rate=16_000, num_channels=1)
        start = np.random.uniform(0.05, 7.9)  # its first sample is a little after 0
        return decoder.get_samples_played_in_range(start, start + 4.01).data[0, :64_000]


class SpeechWithSoundfile(Files):
    def __getitem__(self, row: int) -> np.ndarray:
        import soundfile
        import soxr

        samples = soxr.resample(*soundfile.read(self.files[row], dtype="float32"), 16_000)
        return samples[np.random.randint(len(samples) - 64_000) :][:64_000]


def voice(seconds: int, rate: int) -> np.ndarray:
    time = np.arange(seconds * rate) / rate
    tone = np.sin(2 * np.pi * rng.uniform(100, 300) * time + 40 * np.sin(5 * time))
    return tone * np.sin(9 * time) / 3 + rng.normal(0, 0.03, len(time))


def write_speech(folder: Path) -> list[str]:
    import soundfile

    files = [str(folder / f"{i}.mp3") for i in range(32)]
    for path in files:
        soundfile.write(path, voice(12, 48_000), 48_000)
    return files


def speech(folder: Path) -> Race:
    files = write_speech(folder) * 12
    crops = jdl.as_dataset(files).map(jdl.audio.RandomCrop(4, rate=16_000))
    contenders = {
        **ours(crops, 16, num_workers=2),
        "torchcodec": in_processes(SpeechWithTorchcodec(files), 16),
        "soundfile and soxr": in_processes(SpeechWithSoundfile(files), 16),
    }
    return Race(16, contenders, cut_after=30)


class RobotWithTorchcodec:
    """As LeRobot reads its videos, with the decoders kept open, but with the actions in an array."""

    def __init__(self, root: Path, actions: np.ndarray, length: int) -> None:
        self.paths = [root / f"videos/{name}/chunk-000/file-000.mp4" for name in CAMERAS]
        self.actions = actions
        self.length = length
        self.decoders: list[Any] = []

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        from torchcodec.decoders import VideoDecoder

        if not self.decoders:
            self.decoders = [VideoDecoder(path, seek_mode="approximate") for path in self.paths]
        pictures = [resized(each.get_frames_at([row]).data)[0] for each in self.decoders]
        ahead = row + np.arange(50)
        last = row // self.length * self.length + self.length - 1
        return *pictures, self.actions[np.minimum(ahead, last)], ahead > last


def write_robot(folder: Path) -> tuple[Path, np.ndarray]:
    from examples.robot_folder import write_folder

    actions = rng.random((400, 14), np.float32)
    cameras = {name: moving_photograph(400, 480, 640) for name in CAMERAS}
    root = write_folder(folder / "robot", [100] * 4, {"action": actions}, cameras, "libsvtav1")
    usual_priority()
    return root, actions


def robot(folder: Path) -> Race:
    root, actions = write_robot(folder)
    offsets = {"action": range(50)}
    columns = [*CAMERAS, "action", "episode_index"]
    steps = partial(jdl.LeRobotDataset, root, columns=columns, crop=jdl.vision.Resize((224, 224)))
    steps().save(folder / "saved")
    saved = jdl.WindowDataset(
        jdl.FileDataset(folder / "saved"), offsets=offsets, by="episode_index"
    )
    contenders = {
        **ours(steps(offsets=offsets), 16, num_workers=2),
        "jdl jax, from a save": jdl.DataLoader(
            saved, "jax", 16, True, True, num_workers=2
        ).__iter__,
        "torchcodec": in_processes(RobotWithTorchcodec(root, actions, 100), 16),
    }
    return Race(16, contenders, cut_after=30)


class SegmentsWithSoundfile(Files):
    def __getitem__(self, row: int) -> np.ndarray:
        import soundfile

        path, start = self.files[row]
        return soundfile.read(path, 5 * 16_000, round(start * 16_000), dtype="float32")[0]


def write_long_audio(folder: Path) -> list[str]:
    """An hour at 16 kHz, in which one minute repeats."""
    import soundfile

    files = [str(folder / f"hour.{suffix}") for suffix in ("wav", "flac")]
    minute = np.int16(voice(60, 16_000) * 32767)
    for path in files:
        with soundfile.SoundFile(path, "w", 16_000, 1) as file:
            for _ in range(60):
                file.write(minute)
    return files


def long_audio(folder: Path) -> Race:
    files = write_long_audio(folder) * 512
    starts = rng.integers(0, 3595 * 100, len(files)) / 100
    table = {"file_name": np.array(files), "start": starts, "end": starts + 5}
    rows = jdl.audio.AudioFolder(folder, metadata=table, segments=("start", "end"))
    sounds = rows.map(jdl.audio.Decode(16_000), field="audio").select_columns("audio")
    contenders = {
        **ours(sounds, 16, num_workers=2),
        "soundfile": in_processes(SegmentsWithSoundfile(list(zip(files, starts))), 16),
    }
    return Race(16, contenders, cut_after=30)


def write_long_video(folder: Path) -> list[str]:
    """An hour, in which the packets of ten seconds repeat."""
    import av

    files = []
    for short in write_clips(folder, 2):
        files.append(short.replace(".mp4", "-hour.mp4"))
        with av.open(short) as source, av.open(files[-1], "w") as file:
            stream = file.add_stream_from_template(source.streams.video[0])
            span = source.streams.video[0].duration
            packets = [packet for packet in source.demux() if packet.size]
            for turn, packet in product(range(360), packets):
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts = packet.pts + turn * span, packet.dts + turn * span
                copy.duration, copy.time_base = packet.duration, packet.time_base
                copy.is_keyframe, copy.stream = packet.is_keyframe, stream
                file.mux(copy)
    return files


class ClipsWithExactTorchcodec(ClipsWithTorchcodec):
    seek_mode = "exact"


def long_video(folder: Path) -> Race:
    files = write_long_video(folder) * 16
    videos = jdl.as_dataset(files).map(jdl.video.RandomClip(16, stride=4, crop=CLIP_CROP))
    contenders = {
        **ours(videos, 4, num_workers=2),
        "torchcodec": in_processes(ClipsWithExactTorchcodec(files), 4),
        "torchcodec, approximate": in_processes(ClipsWithTorchcodec(files), 4),
    }
    return Race(4, contenders, cut_after=30)


ALL = {
    "segments": segments,
    "clips": clips,
    "speech": speech,
    "robot": robot,
    "long-audio": long_audio,
    "long-video": long_video,
}
