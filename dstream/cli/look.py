"""The commands that look into a checkpoint. None of them writes to it."""

import argparse
import json
from typing import TYPE_CHECKING

from dstream.core.errors import OutputError
from dstream.core.messages import count
from dstream.core.storage import Storage
from dstream.history.checkpoint import Checkpoint
from dstream.views.frames import format_frame

if TYPE_CHECKING:
    import pandas as pd

_EXPORT = "rejected.jsonl"


def inspect(options: argparse.Namespace) -> int:
    """The saved steps, and the retained batches."""
    checkpoint = Checkpoint(options.checkpoint)
    frames = {"steps": checkpoint.steps(), "batches": checkpoint.batches()}
    if options.json:
        print(
            json.dumps({key: json.loads(f.to_json(orient="records", date_format="iso")) for key, f in frames.items()})
        )
    else:
        print("\n\n".join(_shown(frame, noun) for frame, noun in zip(frames.values(), ("step", "batch"), strict=True)))
    return 0


def state(options: argparse.Namespace) -> int:
    """One step's state."""
    print(_shown(Checkpoint(options.checkpoint).state(options.name, options.batch), "row"))
    return 0


def rejected(options: argparse.Namespace) -> int:
    """The rejected rows."""
    rows = Checkpoint(options.checkpoint).rejected()
    if options.export is None:
        print(_shown(rows, "rejected row"))
        return 0
    folder = Storage(options.export)
    try:
        folder.create(_EXPORT, rows.to_json(orient="records", lines=True).encode())
    except FileExistsError:
        raise OutputError(f"{folder.url}/{_EXPORT} already exists.", "Choose another folder.") from None
    print(f"{count(len(rows), 'rejected row')} written to {folder.url}/{_EXPORT}")
    return 0


def _shown(frame: "pd.DataFrame", noun: str) -> str:
    total = count(len(frame), noun)
    return f"{format_frame(frame, max_rows=100)}\n{total}" if len(frame) else total
