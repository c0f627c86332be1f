"""A dataset whose save is interrupted, and what a save holds."""

import numpy as np


def contents(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


class Failing:
    """Counts its calls, and fails at one row."""

    def __init__(self, at=None, offset=0):
        self.at, self.offset, self.seen = at, offset, []

    def __call__(self, row):
        self.seen.append(int(row))
        if row == self.at:
            raise KeyboardInterrupt
        return np.full(int(row) % 5, row + self.offset)
