"""`onError`: the search for the rows that make a function fail, which must not take an outage for bad rows.

A row is rejected only on evidence. The best is that the function still works on a row that it has taken before, and
then fails on this one again. Without such a row, the errors themselves must point at the data.
"""

import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import pyarrow as pa

from dstream.core.errors import JobError, Unavailable
from dstream.core.outages import outage
from dstream.operators.results import BadResult

MANY_ROWS = 1000
"""A partition of more rows than this is not searched once `_SAMPLES` rows from all over it have each failed."""

_SAMPLES = 200
_DETAIL_CHARACTERS = 500
_DATA_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError)
_AWAY_STATUSES = (408, 429, 502, 503, 504)
_AWAY_CLASSES = {"gaierror", "Timeout", "TimeoutException"}
_MOST_STEPS = 256

_good_rows: dict[str, pa.Table] = {}
"""In this process, for the steps that have run last: a row that the function has taken."""

_lock = threading.Lock()


class WrongSchema(BadResult):
    """No row is to blame for this, so it stops the job."""


@dataclass(frozen=True)
class Rejecting:
    """One step's way to set rows aside. If `always`, it asks for no evidence. A `local` function calls no service."""

    always: bool
    local: bool = False
    step_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, on_error: str, *, local: bool = False) -> "Rejecting | None":
        """What the option `onError` asks for; `None` to fail."""
        if on_error not in ("fail", "reject", "reject-all"):
            raise JobError(f'onError must be "fail", "reject" or "reject-all", not {on_error!r}.')
        return None if on_error == "fail" else cls(on_error == "reject-all", local)

    def split(self, call: Callable[[pa.Table], pa.Table], rows: pa.Table) -> tuple[list[pa.Table], pa.Table, list[str]]:
        """The results for the good rows, in order; the bad rows; and why each of those failed."""
        search = _Search(self, call, rows)
        search.run()
        bad = sorted(search.errors)
        results, details = [search.results[at] for at in sorted(search.results)], [search.errors[at] for at in bad]
        return results, rows.take(pa.array(bad, pa.int64())), details


class _Search:
    """`results` and `errors` are by the place of their first row."""

    def __init__(self, how: Rejecting, call: Callable[[pa.Table], pa.Table], rows: pa.Table) -> None:
        self._how, self._call, self._rows = how, call, rows
        self.results: dict[int, pa.Table] = {}
        self.errors: dict[int, str] = {}
        self._last_error: Exception | None = None
        self._all_about_data = True

    def run(self) -> None:
        """Halve what fails, down to single rows. That takes at most two calls a row, and one more for each bad one."""
        spans, checks = [(0, self._rows.num_rows)] if self._rows.num_rows else [], not self._how.always
        while spans:
            start, count = spans.pop()
            if self._works(start, count):
                continue
            if count > 1:
                spans += [(start + count // 2, count - count // 2), (start, count // 2)]
            elif checks and len(self.errors) == 1 and not self.results and self._always_fails():
                self._stop("it fails on every row tried")
            elif checks and len(self.errors) % _SAMPLES == 0:  # So that a service that is down is not called for long.
                self._check_good_row()
        if not checks or not self.errors:
            return
        if self._check_good_row():
            for at in list(self.errors):  # An outage may have ended since.
                self._works(at, 1)
        elif not self.results and not self._errors_point_at_rows():
            self._stop("it fails on every row tried")

    def _try(self, rows: pa.Table) -> pa.Table | Exception:
        try:
            return self._call(rows)
        except (WrongSchema, Unavailable):
            raise
        except Exception as error:
            return error

    def _works(self, start: int, count: int) -> bool:
        outcome = self._try(self._rows.slice(start, count))
        if not isinstance(outcome, Exception):
            if not self.results:
                _remember(self._how.step_id, self._rows.take([start]))
            self.results[start] = outcome
            self.errors.pop(start, None)
            return True
        if count == 1:
            self.errors[start], self._last_error = _describe(outcome), outcome
            self._all_about_data &= isinstance(outcome, _DATA_ERRORS) and not _is_io(outcome)
            # Rows that work prove nothing here: a cache may have answered for them.
            if not self._how.always and any(map(_is_outage, _chain(outcome))):
                self._stop("something that it calls is not available")
        return False

    def _check_good_row(self) -> bool:
        """Whether there is a row that is known to be good. If it fails now, no row is to blame."""
        if self._how.local or (row := _good_rows.get(self._how.step_id)) is None:
            return False
        if isinstance(outcome := self._try(row), Exception):
            self._last_error = outcome
            self._stop("it fails even on a row that it has taken before")
        return True

    def _always_fails(self) -> bool:
        if (count := self._rows.num_rows) <= MANY_ROWS:
            return False
        picks = np.random.default_rng(0).choice(count, _SAMPLES, replace=False)  # Bad rows may have a period.
        return all(isinstance(self._try(self._rows.slice(at, 1)), Exception) for at in picks)

    def _errors_point_at_rows(self) -> bool:
        """One and the same error for rows that differ is what a broken function or service gives."""
        if not self._all_about_data:
            return False
        if self._how.local or len(set(self.errors.values())) > 1:
            return True
        return all(self._rows.slice(at, 1).equals(self._rows.slice(0, 1)) for at in range(1, self._rows.num_rows))

    def _stop(self, why: str) -> NoReturn:
        assert self._last_error is not None
        raise BadResult(
            f"{why}, so no row is rejected. {_describe(self._last_error)}\n"
            '  If the rows are at fault, pass onError="reject-all", which sets rows aside even during an outage.'
        ) from self._last_error


def _remember(step_id: str, row: pa.Table) -> None:
    with _lock:
        _good_rows.pop(step_id, None)
        _good_rows[step_id] = row
        if len(_good_rows) > _MOST_STEPS:
            del _good_rows[next(iter(_good_rows))]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those behind it, as its traceback shows them."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _is_io(error: Exception) -> bool:
    return any(isinstance(each, OSError) for each in _chain(error))


def _is_outage(error: BaseException) -> bool:
    """HTTP clients are optional, so their errors are known by status and by class name."""
    statuses = getattr(error, "status", None), getattr(getattr(error, "response", None), "status_code", None)
    return (
        outage(error, "") is not None
        or any(status in _AWAY_STATUSES for status in statuses)
        or any(kind.__name__ in _AWAY_CLASSES for kind in type(error).__mro__)
    )


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:_DETAIL_CHARACTERS].encode(errors="replace").decode()
