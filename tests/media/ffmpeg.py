"""The FFmpeg program, which writes the tests' files and says what they hold."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from functools import cache

import av
from filelock import FileLock

from tests.support import ROOT, python


@cache
def program():
    """One of PyAV's own release, since the releases trim a recording's ends differently."""
    release = av.ffmpeg_version_info.split(".")[0]
    found = shutil.which("ffmpeg")
    if found and f"version {release}." in subprocess.check_output([found, "-version"], text=True):
        return found
    folder = ROOT / f".peers/ffmpeg-{release}"
    folder.parent.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "bin/ffmpeg").exists():
            python("-m", "tests.conda", folder, f"ffmpeg {release}.* gpl*", timeout=900)
    return folder / "bin/ffmpeg"


class Job:
    """One input and one output. Options are words in a string."""

    def __init__(self, source, target, options="", before="", piped=False):
        self.source, self.target = source, target
        self.options, self.before, self.piped = options, before, piped


def run(*jobs, stream="0"):
    """All in one start of the program, which costs more than they do."""
    inputs, outputs, pipes = [], [], []
    with ExitStack() as files:
        for number, job in enumerate(jobs):
            inputs += ["-threads", "1", *job.before.split(), "-i", os.fspath(job.source)]
            target = os.fspath(job.target)
            if job.piped:  # FFmpeg never seeks in a pipe
                pipes.append(files.enter_context(open(target, "wb")).fileno())
                target = f"pipe:{pipes[-1]}"
            outputs += ["-map", f"{number}:{stream}", "-threads", "1", *job.options.split(), target]
        command = [program(), "-nostdin", "-y", "-v", "error", *inputs, *outputs]
        done = subprocess.run(command, pass_fds=pipes, capture_output=True, text=True, timeout=300)
    assert not jobs or done.returncode == 0, f"{command}\n{done.stderr}"
