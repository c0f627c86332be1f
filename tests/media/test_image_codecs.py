"""The smallest use of each module in `_images/`."""

import numpy as np

from jax_dataloader._codecs.images.geometry import Box, random_box, resized, window
from jax_dataloader._codecs.images.resample import resample


def test_geometry():
    assert resized(375, 500, 256) == (256, 341)
    assert window((4, 4), (4, 4), -1, 1, (2, 2)) == (
        Box(0, 1, 1, 3),
        (2, 2),
        (slice(1, 2), slice(0, 2)),
        False,
    )
    assert random_box(20, 4000, (0.08, 1), (3 / 4, 4 / 3), [0.5] * 22) == Box(0, 1986, 20, 2013)


def test_resample():
    stripes, out = np.tile(np.uint8([0, 255]), (60, 30))[..., None], np.empty((20, 20, 1), np.uint8)
    resample(stripes, Box(0, 0, 60, 60), out)
    assert np.ptp(out) <= 1
