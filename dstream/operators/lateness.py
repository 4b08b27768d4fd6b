"""Late rows, for steps that have let go of everything before the watermark."""

import pyarrow as pa
import pyarrow.compute as pc

from dstream.core.columns import TIME
from dstream.core.hashing import Indices
from dstream.core.messages import format_time
from dstream.core.task import Task
from dstream.graph.contracts import Step
from dstream.graph.rejects import reject_rows


def without_late(task: Task, step: Step, rows: pa.Table) -> pa.Table:
    """Reject the rows from before the watermark, and return the others."""
    late = pc.less(rows[TIME], step.watermark.start)
    if not pc.any(late).as_py():
        return rows
    detail = f"its time is before the watermark, {format_time(step.watermark.start)}"
    reject_rows(task, "late", step.name, detail, rows.filter(late))
    return rows.filter(pc.invert(late))


def without_closed(task: Task, step: Step, rows: pa.Table, ends: Indices) -> pa.Table:
    """Reject the rows whose windows, which have these `ends`, had closed, and return the others."""
    if not (late := ends <= step.watermark.start).any():
        return rows
    detail = f"its window had closed: the watermark was {format_time(step.watermark.start)}"
    reject_rows(task, "late", step.name, detail, rows.filter(late))
    return rows.filter(~late)
