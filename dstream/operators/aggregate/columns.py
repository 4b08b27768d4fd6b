"""The hidden columns of an aggregate's state, which are part of the checkpoint format.

State has two kinds of row. A summary is one group's accumulator, its partial results. A value is an input row or a
member of a DISTINCT set, for the aggregates that cannot be merged. Both lie under the group's key, at a `SLOT` that
follows from their time. A value's slot is raised by `BAND`, so that either kind is found without touching the other.
"""

from dstream.graph.graph import digest
from dstream.state.layout import BATCH_DUE

SLOT, HIGH, LOW = "_ds_slot", "_ds_high", "_ds_low"
"""Subkeys. The last two are 0 for a summary, the batch and position of a kept row, and the digest of a member."""

BAND = 2**59
"""Wider than the span of all event times."""

START, END = "_ds_start", "_ds_end"
"""A summary's window or pane."""

FIRES = BATCH_DUE
"""Under allowed lateness, the end of a summary's next window to fire. Windows have no other use for this timer."""

KEPT = "_ds_kept"
"""True for a kept row."""

PANE, GROUP, ROW, DIGEST = "_ds_pane", "_ds_group", "_ds_row", "_ds_digest"
"""In queries only: what splits a key's input into groups, a group's number, a row's position, and a SHA-256."""


def saved_as(meaning: str) -> str:
    """The column that saves something. Its SQL will not do as a name, since names ignore letter case."""
    return f"_ds_{digest(meaning)}"
