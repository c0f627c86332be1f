"""Videos and recordings, written by the real encoders."""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile

from tests.media.pictures import photograph

CODECS = {  # encoder, container and options
    "h264": ("libx264", "mp4", {"g": "12", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"}),
    "h264, open groups": ("libx264", "mp4", {"x264-params": "keyint=12:open-gop=1:b-adapt=0"}),
    "h264 in Matroska": ("libx264", "matroska", {"g": "12"}),
    "h264 in MPEG-TS": ("libx264", "mpegts", {"g": "12"}),
    "hevc": ("libx265", "mp4", {"x265-params": "keyint=12:log-level=none"}),
    "av1": ("libsvtav1", "mp4", {"g": "16", "preset": "12"}),
    "vp9": ("libvpx-vp9", "webm", {"g": "12", "deadline": "realtime"}),
    "mpeg4 in AVI": ("mpeg4", "avi", {"g": "12", "bf": "2"}),
}


def panning(count):
    pixels = np.asarray(photograph())
    return [pixels[150:214, 5 * i : 5 * i + 96].copy() for i in range(count)]


def video(frames, codec="h264", times=None, prepare=None):
    """`times` are in thirtieths of a second."""
    encoder, container, options = CODECS[codec]
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as file:
        stream = file.add_stream(encoder, 30, options)
        stream.height, stream.width = frames[0].shape[:2]
        convert = prepare(stream) if prepare else None
        for pixels, time in zip(frames, times or range(len(frames))):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame = convert(frame) if convert else frame
            frame.pts, frame.time_base = time, Fraction(1, 30)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return buffer.getvalue()


def all_frames(data):
    with av.open(io.BytesIO(data)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def sweep(seconds, rate):
    time = np.arange(int(seconds * rate)) / rate
    return np.float32(np.sin(2 * np.pi * (200 + 300 * time) * time) / 2)


def recording(samples, rate, kind="FLAC"):
    buffer = io.BytesIO()
    if kind == "M4A":
        with av.open(buffer, "w", "ipod") as file:
            stream = file.add_stream("aac", rate, layout="mono")
            frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            frame.rate, frame.pts = rate, 0
            file.mux(stream.encode(frame) + stream.encode())
    else:
        container, _, subtype = kind.partition(" ")
        soundfile.write(buffer, samples, rate, subtype or None, format=container)
    return buffer.getvalue()


def write_tar(path, suffix, members):
    import tarfile

    with tarfile.open(path, "w") as archive:
        for i, data in enumerate(members):
            member = tarfile.TarInfo(f"{i}.{suffix}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path
