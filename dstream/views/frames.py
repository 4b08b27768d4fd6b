"""Rows as text for a terminal. Control characters in them are shown, never sent."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def format_frame(frame: "pd.DataFrame", max_rows: int | None = None) -> str:
    """A table with no index. Past `max_rows`, the middle is left out. pandas itself escapes line ends and tabs."""
    text = frame.to_string(index=False, max_rows=max_rows, max_colwidth=160)
    return _CONTROLS.sub(lambda control: repr(control[0])[1:-1], text)
