"""Where the manual's programs run."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from examples.sample_data import WRITERS


def enter_scratch(*samples: str) -> TemporaryDirectory[str]:
    """Move to a new folder that has these samples under `data/`. It lasts while the result is held."""
    folder = TemporaryDirectory()
    os.chdir(folder.name)
    Path("data").mkdir()
    for name in samples:
        WRITERS[name](Path("data"))
    return folder
