"""How a query is refused: by the clause at fault, with what to write instead."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from dstream.core.errors import JobError
from dstream.expr.database import CLOCK_WORDS, SqlError
from dstream.expr.syntax import Tree, walk
from dstream.expr.trees import function_of

_OTHER_DIALECTS = re.compile(
    r"\b(descriptor|window|session_window|(tumble|hop|session)_(start|end))\s*\(|\bby\s+(tumble|hop|session)\s*\(",
    re.IGNORECASE,
)


class UnsupportedQuery(JobError):
    """The query is valid SQL, and a stream cannot keep its answer right."""


def unsupported(clause: str, cause: str, remedy: str) -> UnsupportedQuery:
    """The error to raise."""
    return UnsupportedQuery(f"sql refuses {clause}: {cause}.", remedy)


def refuse_clock(clause: str, trees: Sequence[Tree]) -> None:
    """Refuse bound expressions that read the clock, where they choose rows or sum them up."""
    for name in sorted(CLOCK_WORDS & {function_of(node)[0] for node in walk(list(trees))}):
        raise unsupported(
            f"{name}() in {clause}",
            "each row would be judged once, by the time of its own batch, and never again as the clock moves",
            "For the last hour, group by hop(). For the time that a row arrived, select now() AS arrived in a CTE.",
        )


@contextlib.contextmanager
def within(clause: str) -> Iterator[None]:
    """Name the clause in what the steps of a stream, or DuckDB, refuse."""
    try:
        yield
    except UnsupportedQuery:
        raise
    except (JobError, SqlError) as error:
        raise UnsupportedQuery(f"sql refuses {clause}: {error}") from None


@contextlib.contextmanager
def translating(text: str) -> Iterator[None]:
    """If DuckDB cannot read a query that has windows as Flink or Spark spell them, say how they are spelled here."""
    try:
        yield
    except JobError as error:
        if isinstance(error, UnsupportedQuery) or not (isinstance(text, str) and _OTHER_DIALECTS.search(text)):
            raise
        raise JobError(
            str(error),
            "Windows go in FROM: tumble(s, t, size), hop(s, t, size, every) or session(s, t, gap, key). "
            "Then GROUP BY window_start.",
        ) from None
