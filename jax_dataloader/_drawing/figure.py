"""Lay a batch out as one figure: a panel for each field that can be drawn, and a list of the others."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.tree import is_list
from jax_dataloader._drawing.fields import Fields, sort_fields
from jax_dataloader._drawing.overlays import Overlays
from jax_dataloader._drawing.text import PLAIN, Line, class_name, listed, token_lines, write

_IMAGES, _ROWS, _FRAMES = 8, 4, 8  # drawn by default
_LINE = 0.2  # inches
_LETTERS = 12.5  # in an inch


class SelfShowing(Figure):  # type: ignore[misc]
    "It shows itself in a notebook, though pyplot doesn't know it."

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=90)
        return file.getvalue()


def _pixels(image: Array) -> Array:
    "Anything but bytes is stretched to its own range."
    if image.dtype != np.uint8:
        image = np.nan_to_num(image.astype(np.float32))
        image = ((image - image.min()) / (np.ptp(image) or 1) * 255).astype(np.uint8)
    image = image if image.ndim == 3 else image[..., None]
    return image.repeat(3, 2) if image.shape[2] == 1 else image


def _label(value: Any) -> int | None:
    "Of a number, or of a one-hot vector, which may be smoothed or mixed."
    if isinstance(value, np.integer):
        return int(value)
    if not (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "f"):
        return None
    is_one_hot = len(value) > 1 and value.min() >= 0 and abs(value.sum() - 1) < 0.01
    return int(value.argmax()) if is_one_hot else None


class _Panel(NamedTuple):
    title: str
    height: float  # inches
    fill: Callable[[Any], None]


@dataclass
class Drawing:
    "The fields of a batch, and the arguments of `show`."

    fields: Fields
    tokenizer: Any
    classes: Sequence[str] | None
    rows: int | None
    width: float
    box_format: str | None

    def _count(self, values: Any, default: int = _ROWS) -> int:
        return min(len(values), self.rows or default)

    def _alpha(self, row: int) -> float:
        return 0.35 if self.fields.is_filler(row) else 1

    def _title(self, row: int, inches: float) -> str:
        parts = ["filler"] if self.fields.is_filler(row) else []
        for name, values in self.fields.others.items():
            value = values[row] if is_list(values) or np.ndim(values) else None
            is_label = name.rpartition(".")[2] in ("label", "labels", "1")
            if self.fields.boxes and isinstance(value, np.ndarray):  # one for each box
                continue
            if isinstance(value, str) and name != "__key__":
                parts.append(value)
            elif is_label and (label := _label(value)) is not None:
                parts.append(class_name(label, self.classes))
        letters = max(int(inches * _LETTERS), 4)
        return "\n".join(textwrap.wrap(", ".join(parts), letters, max_lines=2, placeholder="…"))

    def _images(self, name: str, images: Any) -> _Panel:
        overlays = Overlays(self.fields, images, self.classes, self.box_format)
        if self.fields.boxes:  # their labels need room
            count = self._count(images, 6)
            columns = 2 if count in (1, 2, 4) else 3
        else:
            count = self._count(images, _IMAGES)
            columns = 4 if self.fields.masks else min(max(count, 4), _IMAGES)
        lines = math.ceil(count / columns)
        side = self.width / columns
        titles = [self._title(row, side) for row in range(count)]

        def fill(panel: Any) -> None:
            for row, axes in enumerate(panel.subplots(lines, columns).flat):
                axes.axis("off")
                if row < count:
                    axes.imshow(_pixels(images[row]), alpha=self._alpha(row))
                    overlays.draw(axes, row, 0.9 * side)
                    axes.set_title(titles[row], **PLAIN)
            overlays.add_legend(panel, self.width)

        tallest = max(image.shape[0] / max(image.shape[:2]) for image in images[:count])
        height = lines * (side * tallest + (0.3 if any(titles) else 0))
        legend = 0.5 if self.fields.masks or self.fields.boxes else 0
        return _Panel("; ".join([name, *overlays.notes()]), height + legend, fill)

    def _fill_clips(self, clips: Any, panel: Any) -> None:
        for row, (axes,) in enumerate(panel.subplots(self._count(clips), squeeze=False)):
            clip = clips[row]
            chosen = np.linspace(0, len(clip) - 1, min(len(clip), _FRAMES)).round().astype(int)
            frames = [
                np.pad(_pixels(f), [(0, 0), (0, 2), (0, 0)], constant_values=255)
                for f in clip[chosen]
            ]
            axes.imshow(np.concatenate(frames, 1), alpha=self._alpha(row))
            axes.set_title(self._title(row, self.width), loc="left", **PLAIN)
            axes.set_anchor("W")
            axes.axis("off")

    def _fill_sounds(self, sounds: Any, panel: Any) -> None:
        plots = panel.subplots(self._count(sounds), sharex=True, sharey=True, squeeze=False)
        for row, (axes,) in enumerate(plots):
            axes.plot(sounds[row], linewidth=0.4, alpha=self._alpha(row))
            axes.set_title(self._title(row, self.width), loc="left", **PLAIN)
            axes.spines[["top", "right"]].set_visible(False)
            axes.tick_params(labelsize=8)

    @property
    def _letters(self) -> int:
        return int(self.width * _LETTERS)

    def _text(self, title: str, lines: list[Line]) -> _Panel:
        return _Panel(title, _LINE * len(lines), partial(write, lines=lines, columns=self._letters))

    def _tokens(self, name: str, tokens: dict[str, Any]) -> _Panel:
        lines = []
        for row in range(self._count(tokens["inputs"])):
            is_filler = self.fields.is_filler(row)
            lines += token_lines(tokens, row, is_filler, self.tokenizer, self._letters)
        if tokens["targets"] is not None:
            name = f"{name.rpartition('.')[0] or 'tokens'}: green is learnt"
        return self._text(name, lines)

    def _panels(self) -> list[_Panel]:
        fields = self.fields
        panels = [self._images(*each) for each in fields.images.items()]
        for name, clips in fields.clips.items():
            height = (self.width / _FRAMES + 0.225) * self._count(clips)
            panels.append(_Panel(name, height, partial(self._fill_clips, clips)))
        for name, sounds in fields.sounds.items():
            height = 0.85 * self._count(sounds)
            panels.append(_Panel(name, height, partial(self._fill_sounds, sounds)))
        panels += [self._tokens(*each) for each in fields.tokens.items()]
        if fields.others or not panels:
            lines = [listed(*each) for each in islice(fields.others.items(), 40)]
            title = "other fields" if panels else "fields"
            panels.append(self._text(title, lines or [[("no fields", "border")]]))
        return panels

    def figure(self) -> Figure:
        panels = self._panels()
        heights = [panel.height + 0.35 for panel in panels]
        figure = SelfShowing((self.width, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)
        for (part,), panel in zip(parts, panels):
            part.suptitle(panel.title, x=0.005, ha="left", weight="bold", **PLAIN)
            panel.fill(part)
        return figure


def draw(batch: Any, tokenizer: Any, **options: Any) -> Figure:
    fields = sort_fields(batch, tokenizer is not None)
    if options["box_format"] and not fields.boxes:
        raise ValueError(
            "box_format has no effect, as the batch has no images with boxes: a field of shape "
            "(rows, n, 4) with 'box' in its name. Omit it, or rename the field."
        )
    return Drawing(fields, tokenizer, **options).figure()
