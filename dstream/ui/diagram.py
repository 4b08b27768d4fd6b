"""Where a job's stages and the arrows between them go in a drawing. Data flows from left to right.

Every step is shown whole. An arrow that skips a column gets a gap of its own there, so it never crosses a stage.
"""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dstream.ui.frames import printable, text_width

_HEADER, _LINE, _WRAPPED_LINE, _INDENT = 22, 18, 14, 2
_CHARACTER, _PADDING, _GAP_X, _GAP_Y = 6.7, 10, 40, 14
_FEWEST_CHARACTERS, _MOST_CHARACTERS = 19, 40


class Line(NamedTuple):
    """Some of a step's text, placed within its box."""

    text: str
    x: float
    y: float


@dataclass(eq=False)
class Box:
    """A stage, with the lines of each step; or a gap for the arrows from that stage. Sizes are in pixels."""

    number: int
    tasks: int = 0
    steps: list[list[Line]] = field(default_factory=list)
    inputs: list["Box"] = field(default_factory=list)
    height: float = 0
    x: float = 0
    y: float = 0
    width: float = 0

    @property
    def middle(self) -> float:
        """The height at which arrows come and go."""
        return self.y + self.height / 2


@dataclass(frozen=True)
class Diagram:
    """`arrows` are SVG paths."""

    boxes: list[Box]
    arrows: list[str]
    width: float
    height: float


def lay_out(stages: Sequence[Mapping[str, Any]]) -> Diagram:
    """Each stage, given after its inputs, goes in the column after the last of them.

    >>> stages = [{"steps": ["read"], "tasks": 2, "inputs": inputs} for inputs in ([], [], [1, 2])]
    >>> first, second, joined = lay_out(stages).boxes
    >>> first.x == second.x < joined.x and first.y < joined.y < second.y
    True
    """
    boxes = [_box(number, stage) for number, stage in enumerate(stages, 1)]
    columns: list[dict[int, Box]] = []
    depths: dict[int, int] = {}
    for box, stage in zip(boxes, stages, strict=True):
        depth = depths[box.number] = 1 + max((depths[number] for number in stage["inputs"]), default=-1)
        if depth == len(columns):
            columns.append({})
        columns[depth][box.number] = box
        for number in stage["inputs"]:
            for at in range(depths[number] + 1, depth):
                columns[at].setdefault(number, Box(number, inputs=[columns[at - 1][number]]))
            box.inputs.append(columns[depth - 1][number])
    width, height = _place([list(column.values()) for column in columns])
    return Diagram(boxes, [_arrow(source, box) for box in boxes for source in box.inputs], width, height)


def _box(number: int, stage: Mapping[str, Any]) -> Box:
    box, y = Box(number, stage["tasks"]), _HEADER
    for step in stage["steps"]:
        box.steps.append([])
        for at, text in enumerate(_wrapped(printable(step))):
            y += _WRAPPED_LINE if at else _LINE
            box.steps[-1].append(Line(text, _PADDING + bool(at) * _INDENT * _CHARACTER, y))
    lines = [line for step in box.steps for line in step]
    ends = [_PADDING + _FEWEST_CHARACTERS * _CHARACTER, *(x + text_width(text) * _CHARACTER for text, x, _ in lines)]
    box.width, box.height = round(max(ends)) + _PADDING, y + _PADDING + 4
    return box


def _wrapped(text: str) -> Iterator[str]:
    """Lines that add up to the text. They break after a space, comma or bracket, or else anywhere."""
    line = ""
    for word in re.findall(r"[^ ,(]*[ ,(]* *", text):
        for piece in word if text_width(word) > _MOST_CHARACTERS else [word]:
            if line and text_width(line + piece) > _MOST_CHARACTERS:
                yield line
                line = ""
            line += piece
    yield line


def _place(columns: Sequence[list[Box]]) -> tuple[float, float]:
    """Each column is centred, and in the order of its inputs, so that few arrows cross. Returns the drawing's size."""
    heights = [sum(box.height + _GAP_Y for box in column) - _GAP_Y for column in columns]
    x, height = 1.0, max(heights, default=0) + 2
    for column, own_height in zip(columns, heights, strict=True):
        y, width = (height - own_height) / 2, max(box.width for box in column)
        for box in sorted(column, key=lambda box: statistics.fmean([source.middle for source in box.inputs] or [0])):
            box.x, box.y, box.width = x, y, width
            y += box.height + _GAP_Y
        x += width + _GAP_X
    return max(0, x - _GAP_X + 1), height


def _arrow(source: Box, target: Box) -> str:
    path = f"H{target.x - 1} m-5 -4 l5 4 l-5 4"
    while True:
        bend, end = target.x - _GAP_X / 2 - 3, target.x - 6
        path = f"C{bend} {source.middle} {bend} {target.middle} {end} {target.middle} {path}"
        if source.height:
            return f"M{source.x + source.width} {source.middle} {path}"
        path, source, target = f"H{source.x + source.width} {path}", source.inputs[0], source
