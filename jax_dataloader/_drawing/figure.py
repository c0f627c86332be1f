"""Lay a batch out as one figure: a panel for each field that can be drawn, and a list of the others."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.tree import is_list
from jax_dataloader._drawing.fields import Fields, sort_fields

_WIDTH = 9  # inches
_IMAGES, _ROWS, _FRAMES = 8, 4, 8  # the most that are drawn
_COLUMNS, _LINES = 112, 4  # characters in a line of tokens, and lines for each row
_LINE = 0.2  # inches
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False, "size": 9}  # for a user's text
_LEARNT = "#b5e7b0"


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


def _corners(boxes: Any, row: int, height: int, width: int) -> Array:
    "Left, top, right and bottom. The format is judged from the whole batch."
    every = np.concatenate(list(boxes))
    own: Array = np.array(boxes[row], float)
    if every.max(initial=0) <= 1:
        return cast(Array, own[:, [1, 0, 3, 2]] * [width, height, width, height])
    if (every[:, 2:] < every[:, :2]).any():
        own[:, 2:] += own[:, :2]
    return own


class _Drawing:
    def __init__(self, fields: Fields, tokenizer: Any, classes: Sequence[str] | None) -> None:
        self.fields = fields
        self.tokenizer = tokenizer
        self.classes = classes

    def _is_filler(self, row: int) -> bool:
        return self.fields.real is not None and not self.fields.real[row]

    def _class(self, label: Any) -> str:
        known = self.classes is not None and 0 <= label < len(self.classes)
        return str(cast("Sequence[str]", self.classes)[int(label)] if known else label)

    def _title(self, row: int, width: int) -> str:
        parts = ["filler"] if self._is_filler(row) else []
        for name, values in self.fields.others.items():
            value = values[row] if is_list(values) or np.ndim(values) else None
            if isinstance(value, str) and name != "__key__":
                parts.append(value)
            elif isinstance(value, np.integer) and name.rpartition(".")[2] in (
                "label",
                "labels",
                "1",
            ):
                parts.append(self._class(value))
        return "\n".join(textwrap.wrap(", ".join(parts), width, max_lines=2, placeholder="…"))

    def _overlay(self, axes: Any, row: int, height: int, width: int) -> None:
        for masks in self.fields.masks.values():
            ids = masks[row].astype(np.int64)
            if ids.ndim == 3:  # a mask for each object
                ids = ((ids > 0) * np.arange(1, len(ids) + 1)[:, None, None]).max(0, initial=0)
            if ids.shape == (height, width):
                colours = matplotlib.colormaps["tab10"]((ids - 1) % 10)
                colours[..., 3] = 0.55 * (ids != 0)
                axes.imshow(colours, interpolation="nearest")
        labels = next(
            (v for n, v in self.fields.others.items() if n.endswith(("label", "labels"))), None
        )
        for boxes in self.fields.boxes.values():
            for i, (left, top, right, bottom) in enumerate(_corners(boxes, row, height, width)):
                if right > left and bottom > top:
                    corner = left - 0.5, top - 0.5
                    axes.add_patch(
                        Rectangle(corner, right - left, bottom - top, fill=False, color="yellow")
                    )
                    if labels is not None and np.shape(labels[row]) == (len(boxes[row]),):
                        name = self._class(labels[row][i])
                        axes.text(
                            left + 2,
                            top + 2,
                            name,
                            va="top",
                            color="yellow",
                            clip_on=True,
                            **_PLAIN,
                        )

    def images(self, panel: Any, images: Any) -> None:
        count = min(len(images), _IMAGES)
        plots = panel.subplots(1, max(count, 4))
        for row, axes in enumerate(plots):
            axes.axis("off")
            if row < count:
                axes.imshow(_pixels(images[row]), alpha=0.35 if self._is_filler(row) else 1)
                self._overlay(axes, row, *images[row].shape[:2])
                axes.set_title(self._title(row, 120 // len(plots)), **_PLAIN)

    def clips(self, panel: Any, clips: Any) -> None:
        for row, (axes,) in enumerate(panel.subplots(min(len(clips), _ROWS), squeeze=False)):
            clip = clips[row]
            chosen = np.linspace(0, len(clip) - 1, min(len(clip), _FRAMES)).round().astype(int)
            frames = [
                np.pad(_pixels(f), [(0, 0), (0, 2), (0, 0)], constant_values=255)
                for f in clip[chosen]
            ]
            axes.imshow(np.concatenate(frames, 1), alpha=0.35 if self._is_filler(row) else 1)
            axes.set_title(self._title(row, 100), loc="left", **_PLAIN)
            axes.set_anchor("W")
            axes.axis("off")

    def sounds(self, panel: Any, sounds: Any) -> None:
        plots = panel.subplots(min(len(sounds), _ROWS), sharex=True, sharey=True, squeeze=False)
        for row, (axes,) in enumerate(plots):
            axes.plot(sounds[row], linewidth=0.4, alpha=0.35 if self._is_filler(row) else 1)
            axes.set_title(self._title(row, 100), loc="left", **_PLAIN)
            axes.spines[["top", "right"]].set_visible(False)
            axes.tick_params(labelsize=8)

    def _pieces(self, tokens: dict[str, Any], row: int) -> Iterator[tuple[str, str]]:
        "Each token's text and kind. The target of a segment's last input is written after it."
        inputs = tokens["inputs"][row].tolist()
        targets = (
            [-1] * len(inputs) if tokens["targets"] is None else tokens["targets"][row].tolist()
        )
        segments = (
            [1] * len(inputs) if tokens["segments"] is None else tokens["segments"][row].tolist()
        )

        def text(token: int) -> str:
            written = (
                self.tokenizer.decode([token]) if self.tokenizer and token >= 0 else f" {token}"
            )
            return "".join(c if c.isprintable() else repr(c)[1:-1] for c in written)

        for i, token in enumerate(inputs):
            goes_on = i > 0 and segments[i] == segments[i - 1]
            if i and not goes_on:
                yield " | ", "border"
            if not segments[i]:
                yield f"{len(inputs) - i} of padding", "border"
                return
            yield text(token), "learnt" if goes_on and targets[i - 1] == token else "given"
            follows = i + 1 < len(inputs) and (segments[i + 1], inputs[i + 1]) == (
                segments[i],
                targets[i],
            )
            if targets[i] >= 0 and not follows:
                yield text(targets[i]), "learnt"

    def token_lines(self, tokens: dict[str, Any]) -> list[list[tuple[str, str]]]:
        lines = []
        for row in range(min(len(tokens["inputs"]), _ROWS)):
            own = [[("filler " if self._is_filler(row) else f"row {row}  ", "border")]]
            for piece in self._pieces(tokens, row):
                if sum(len(text) for text, _ in own[-1]) + len(piece[0]) > _COLUMNS - 2:
                    if len(own) == _LINES:
                        own[-1].append((" …", "border"))
                        break
                    own.append([(" " * 7, "border")])
                own[-1].append(piece)
            lines += own
        return lines


def _write(panel: Any, lines: list[list[tuple[str, str]]]) -> None:
    axes = panel.subplots()
    axes.set(xlim=(0, _COLUMNS), ylim=(len(lines), 0))
    axes.axis("off")
    for y, line in enumerate(lines):
        x = 0
        for text, kind in line:
            if kind == "learnt":
                axes.add_patch(
                    Rectangle((x, y + 0.08), len(text), 0.84, color=_LEARNT, linewidth=0)
                )
            colour = "0.45" if kind == "border" else "black"
            axes.text(
                x, y + 0.72, text, color=colour, family="monospace", in_layout=False, **_PLAIN
            )
            x += len(text)


def _listed(name: str, value: Any) -> list[tuple[str, str]]:
    if is_list(value):
        about = f"list of {len(value)} {type(value[0]).__name__ if value else ''}"
    else:
        about = f"{value.dtype} {value.shape}"
    return [(f"{name}: ", "given"), (about, "border")]


def draw(batch: Any, tokenizer: Any, classes: Sequence[str] | None) -> Figure:
    fields = sort_fields(batch, tokenizer is not None)
    drawing = _Drawing(fields, tokenizer, classes)
    panels: list[
        tuple[str, float, Callable[[Any, Any], None], Any]
    ] = []  # title, height, how, what
    for name, images in fields.images.items():
        side = _WIDTH / min(max(len(images), 4), _IMAGES)
        panels.append((name, side + 0.3, drawing.images, images))
    for name, clips in fields.clips.items():
        panels.append((name, 1.35 * min(len(clips), _ROWS), drawing.clips, clips))
    for name, sounds in fields.sounds.items():
        panels.append((name, 0.85 * min(len(sounds), _ROWS), drawing.sounds, sounds))
    for name, tokens in fields.tokens.items():
        lines = drawing.token_lines(tokens)
        title = (
            name
            if tokens["targets"] is None
            else f"{name.rpartition('.')[0] or 'tokens'}: green is learnt"
        )
        panels.append((title, _LINE * len(lines), _write, lines))
    if fields.others or not panels:
        lines = [_listed(*each) for each in islice(fields.others.items(), 40)] or [
            [("no fields", "border")]
        ]
        panels.append(("other fields" if panels else "fields", _LINE * len(lines), _write, lines))

    heights = [height + 0.35 for _, height, _, _ in panels]
    figure = SelfShowing((_WIDTH, sum(heights)), layout="constrained")
    for (panel,), (title, _, fill, value) in zip(
        figure.subfigures(len(panels), squeeze=False, height_ratios=heights), panels
    ):
        panel.suptitle(title, x=0.005, ha="left", weight="bold", **_PLAIN)
        fill(panel, value)
    return figure
