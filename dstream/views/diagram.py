"""Where a job's stages and the arrows between them go in a drawing. Data flows from left to right."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

HEADER, LINE = 26, 18
_CHARACTER, _PADDING, _GAP_X, _GAP_Y = 6.7, 10, 34, 14
_FEWEST_CHARACTERS, _MOST_CHARACTERS, _MOST_STEPS = 19, 34, 12


@dataclass
class Box:
    """A stage. Each of its `lines` is a step, as it fits and in full."""

    number: int
    tasks: int
    lines: list[tuple[str, str]]
    x: float = 0
    y: float = 0
    width: float = 0

    @property
    def height(self) -> int:
        """In pixels, as every size here is."""
        return HEADER + LINE * len(self.lines) + _PADDING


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
    boxes = [Box(number, stage["tasks"], _lines(stage["steps"])) for number, stage in enumerate(stages, 1)]
    depths: list[int] = []
    columns: dict[int, list[Box]] = {}
    for box, stage in zip(boxes, stages, strict=True):
        depths.append(1 + max((depths[number - 1] for number in stage["inputs"]), default=-1))
        columns.setdefault(depths[-1], []).append(box)
    heights = [sum(box.height + _GAP_Y for box in column) - _GAP_Y for column in columns.values()]
    x, height = 1.0, max(heights, default=0) + 2
    for column, own_height in zip(columns.values(), heights, strict=True):
        characters = max([_FEWEST_CHARACTERS, *(len(shown) for box in column for shown, _ in box.lines)])
        y, width = (height - own_height) / 2, round(characters * _CHARACTER) + 2 * _PADDING
        for box in column:
            box.x, box.y, box.width = x, y, width
            y += box.height + _GAP_Y
        x += width + _GAP_X
    arrows = [_arrow(boxes[n - 1], box) for box, stage in zip(boxes, stages, strict=True) for n in stage["inputs"]]
    return Diagram(boxes, arrows, max(0, x - _GAP_X + 1), height)


def _lines(steps: Sequence[str]) -> list[tuple[str, str]]:
    if len(steps) > _MOST_STEPS:
        steps = [*steps[: _MOST_STEPS - 2], f"… {len(steps) - _MOST_STEPS + 1} more steps", steps[-1]]
    return [(step if len(step) <= _MOST_CHARACTERS else f"{step[: _MOST_CHARACTERS - 1]}…", step) for step in steps]


def _arrow(source: Box, target: Box) -> str:
    x0, y0, x1, y1 = source.x + source.width, source.y + source.height / 2, target.x, target.y + target.height / 2
    bend = x1 - _GAP_X / 2 - 3
    return f"M{x0} {y0} H{x1 - _GAP_X} C{bend} {y0} {bend} {y1} {x1 - 6} {y1} H{x1 - 1} m-5 -4 l5 4 l-5 4"
