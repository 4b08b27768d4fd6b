"""How a query is refused: by the clause at fault, with what to write instead."""

import contextlib
from collections.abc import Iterator

from dstream.core.errors import JobError
from dstream.kernel.database import SqlError


class Refusal(JobError):
    """The query is valid SQL, and a stream cannot keep its answer right."""


def refusal(clause: str, cause: str, remedy: str) -> Refusal:
    """The error to raise."""
    return Refusal(f"sql refuses {clause}: {cause}.", remedy)


@contextlib.contextmanager
def within(clause: str) -> Iterator[None]:
    """Name the clause in what the steps of a stream, or DuckDB, refuse."""
    try:
        yield
    except Refusal:
        raise
    except (JobError, SqlError) as error:
        raise Refusal(f"sql refuses {clause}: {error}") from None
