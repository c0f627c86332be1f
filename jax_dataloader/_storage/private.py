"""Local folders and files that other users can't read, as the data in them may be private."""

import os
from contextlib import suppress


def make_private_folder(path: str) -> None:
    parent = os.path.dirname(path)
    if not os.path.isdir(parent):
        make_private_folder(parent)
    os.makedirs(path, 0o700, exist_ok=True)
    with suppress(PermissionError):  # it may be there already, and another user's
        os.chmod(path, 0o700)


def open_private(path: str, flags: int) -> int:
    "An `opener` for `open`."
    return os.open(path, flags, 0o600)
