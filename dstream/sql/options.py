"""What `ssc.sql` is told beside the text of its query. It holds for every part of that query."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass

from dstream.checkpoint.records import Saved
from dstream.core import codes
from dstream.planner.validate import check_emit

SavedSteps = Callable[[], Mapping[str, Saved]]
"""Reads the steps of the job's newest commit."""


@dataclass
class QueryOptions:
    """`emit` is the output mode of windows, and `ttl_us` the TTL of other groups."""

    emit: str | None = None
    ttl_us: int | None = None
    saved_steps: SavedSteps = dict
    has_used_ttl: bool = False
    has_window: bool = False
    groups_changing_rows: bool = False


current: ContextVar[QueryOptions] = ContextVar("options of the query")


@contextlib.contextmanager
def query_options(emit: str | None, ttl_us: int | None, saved_steps: SavedSteps) -> Iterator[None]:
    """Compile a query under these options. One that would have no effect is refused."""
    check_emit(emit)
    outer = current.set(options := QueryOptions(emit, ttl_us, saved_steps))
    try:
        yield
    finally:
        current.reset(outer)
    if emit == "final" and options.groups_changing_rows and not options.has_window:
        raise codes.INVALID_WINDOW(
            'emit="final" needs a window that closes, and this query groups an updating stream, whose rows may change.',
            "Leave it out. To give events the rows of a changing table and still append, "
            "join it FOR SYSTEM_TIME AS OF their event time, or of PROCTIME().",
        )
    if ttl_us and not options.has_used_ttl:
        raise codes.INVALID_ARGUMENT(
            "sql's ttl applies to a GROUP BY with keys and no window, over rows that append, and this query has none.",
            "Leave it out. To bound a join or a deduplication, give it a bound in event time.",
        )
