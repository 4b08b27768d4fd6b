"""How a query is refused: by the clause at fault, with what to write instead."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from dstream.core import codes
from dstream.core.errors import JobError
from dstream.expr.database import CLOCK_WORDS, SqlError
from dstream.expr.syntax import Tree, walk
from dstream.expr.trees import function_of

_REFUSES = "sql refuses"
_OTHER_DIALECTS = re.compile(
    r"\b(descriptor|window|session_window|(tumble|hop|session)_(start|end))\s*\(|\bby\s+(tumble|hop|session)\s*\(",
    re.IGNORECASE,
)


def unsupported(clause: str, cause: str, remedy: str) -> JobError:
    """The error for a query that is valid SQL, and whose answer a stream cannot keep right."""
    return codes.UNSUPPORTED_QUERY(f"{_REFUSES} {clause}: {cause}.", remedy)


def is_refusal(error: Exception) -> bool:
    """Whether an error already names its clause."""
    return str(error).startswith(_REFUSES)


def refuse_clock(clause: str, trees: Sequence[Tree]) -> None:
    """Refuse bound expressions that read the clock, where they choose rows or sum them up."""
    for name in sorted(CLOCK_WORDS & {function_of(node)[0] for node in walk(list(trees))}):
        raise unsupported(
            f"{'current_date or ' * (name == 'today')}{name}() in {clause}",
            "each row would be judged once, by the time of its own batch, and never again as the clock moves",
            "For the last hour, group by hop(). For the time that a row arrived, select now() AS arrived in a CTE.",
        )


@contextlib.contextmanager
def within(clause: str) -> Iterator[None]:
    """Name the clause in what the steps of a stream, or DuckDB, refuse."""
    try:
        yield
    except (JobError, SqlError) as error:
        if is_refusal(error):
            raise
        code = error.code if isinstance(error, JobError) else codes.UNSUPPORTED_QUERY.name
        raise JobError(f"{_REFUSES} {clause}: {error}", code=code) from None


@contextlib.contextmanager
def translating(text: str) -> Iterator[None]:
    """If DuckDB cannot read a query that has windows as Flink or Spark spell them, say how they are spelled here."""
    try:
        yield
    except JobError as error:
        if is_refusal(error) or not (isinstance(text, str) and _OTHER_DIALECTS.search(text)):
            raise
        raise codes.PARSE_ERROR(
            str(error),
            "Windows go in FROM: tumble(s, t, size), hop(s, t, size, every) or session(s, t, gap, key). "
            "Then GROUP BY window_start.",
        ) from None
