"""LeRobot's depth cameras, in millimetres.

A depth video holds codes of 12 bits, spread evenly between two distances or between their
logarithms. A depth image holds the distances themselves, in the unit that its feature names.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import Misuse
from jax_dataloader._codecs.images.decode import open_picture
from jax_dataloader._codecs.images.picture import Picture

_BITS = 12
_MILLIMETRES_IN = {"mm": 1, "m": 1000, None: 1}  # with no unit, the values stay as they are
_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}  # in metres


def is_depth(feature: Mapping[str, Any]) -> bool:
    "The flag has had three places."
    info = feature.get("info") or {}
    older = feature.get("video_info") or {}
    flags = (
        info.get("is_depth_map"),
        info.get("video.is_depth_map"),
        older.get("video.is_depth_map"),
    )
    return any(flags)


def millimetres_in_unit(name: str, feature: Mapping[str, Any]) -> int:
    "Of the unit in which the depth was recorded."
    unit = (feature.get("info") or {}).get("depth_unit")
    if unit not in _MILLIMETRES_IN:
        raise ValueError(f"The depth_unit of {name!r} is {unit!r}, but must be 'm' or 'mm'.")
    return _MILLIMETRES_IN[unit]


def _as_picture(millimetres: Array) -> Picture:
    picture = Picture(millimetres)
    picture.fresh = True
    picture.of_ids = True  # a mean of near and far would be a surface that isn't there
    return picture


def _millimetres_by_code(info: Mapping[str, Any]) -> Array:
    given = {key: info.get(f"video.{key}") for key in _DEFAULTS}
    near, far, shift, use_log = (_DEFAULTS[k] if v is None else v for k, v in given.items())
    codes = np.arange(2**_BITS, dtype=np.float32)
    if use_log:
        low, high = math.log(near + shift), math.log(far + shift)
        metres = np.exp(codes * ((high - low) / (len(codes) - 1)) + low) - shift
    else:
        metres = codes * ((far - near) / (len(codes) - 1)) + near
    millimetres: Array = (metres.clip(near, far) * 1000).round().clip(0, 2**16 - 1)
    return millimetres


class DepthOfFrame:
    def __init__(self, name: str, feature: Mapping[str, Any]) -> None:
        self.name = name
        self.by_code = _millimetres_by_code(feature.get("info") or {})

    def __call__(self, frame: Any) -> Picture:
        if frame.is_corrupt:
            raise ValueError("the video is damaged.")
        if frame.format.components[0].bits != _BITS:
            raise Misuse(
                f"The depth camera {self.name!r} is stored as {frame.format.name}, not in {_BITS} "
                "bits, so its distances are unknown. Leave it out with columns=."
            )
        return _as_picture(self.by_code[frame.to_ndarray(format="gray12le")][..., None])


def depth_of_image(image: object, millimetres: int) -> Picture:
    stored = open_picture(image, None, False)
    if stored.channels != 1:
        raise ValueError(f"a depth image must have one channel, but has {stored.channels}.")
    if stored.dtype == np.uint8:
        raise ValueError("a depth image of 8 bits holds no distances. Leave it out with columns=.")
    return _as_picture(stored.array.astype(np.float32) * millimetres)
