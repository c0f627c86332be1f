"""The panels that are text: tokens, and the list of the fields that aren't drawn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from matplotlib.patches import Rectangle

from jax_dataloader._columns.tree import is_list

Line: TypeAlias = list[tuple[str, str]]  # pieces of text, each "given", "learnt" or "border"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False, "size": 9}  # for a user's text
_LINES = 4  # for each row of tokens
_LEARNT = "#b5e7b0"


def class_name(label: Any, classes: Sequence[str] | None) -> str:
    if classes is not None and not isinstance(label, str) and label in range(len(classes)):
        return str(classes[int(label)])
    return str(label)


def _pieces(tokens: dict[str, Any], row: int, tokenizer: Any) -> Iterator[tuple[str, str]]:
    "Each token's text and kind. The target of a segment's last input is written after it."
    inputs = tokens["inputs"][row].tolist()
    targets = [-1] * len(inputs) if tokens["targets"] is None else tokens["targets"][row].tolist()
    segments = [1] * len(inputs) if tokens["segments"] is None else tokens["segments"][row].tolist()

    def text(token: int) -> str:
        written = tokenizer.decode([token]) if tokenizer and token >= 0 else f" {token}"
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


def token_lines(
    tokens: dict[str, Any], row: int, is_filler: bool, tokenizer: Any, columns: int
) -> list[Line]:
    "One row's first lines, of so many characters."
    lines = [[("filler " if is_filler else f"row {row}  ", "border")]]
    for piece in _pieces(tokens, row, tokenizer):
        if sum(len(text) for text, _ in lines[-1]) + len(piece[0]) > columns - 2:
            if len(lines) == _LINES:
                lines[-1].append((" …", "border"))
                break
            lines.append([(" " * 7, "border")])
        lines[-1].append(piece)
    return lines


def write(panel: Any, lines: list[Line], columns: int) -> None:
    axes = panel.subplots()
    axes.set(xlim=(0, columns), ylim=(len(lines), 0))
    axes.axis("off")
    for y, line in enumerate(lines):
        x = 0
        for text, kind in line:
            if kind == "learnt":
                axes.add_patch(
                    Rectangle((x, y + 0.08), len(text), 0.84, color=_LEARNT, linewidth=0)
                )
            colour = "0.45" if kind == "border" else "black"
            axes.text(x, y + 0.72, text, color=colour, family="monospace", in_layout=False, **PLAIN)
            x += len(text)


def listed(name: str, value: Any) -> Line:
    if is_list(value):
        about = f"list of {len(value)} {type(value[0]).__name__ if value else ''}"
    else:
        about = f"{value.dtype} {value.shape}"
    return [(f"{name}: ", "given"), (about, "border")]
