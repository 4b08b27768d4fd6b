"""`onError`: the search for the rows that make a function fail, which must not take an outage for bad rows.

A row is rejected only on evidence. The best is that the function still works on a row that it has taken before, and
then fails on this one again. Without such a row, the errors themselves must point at the data.

A cache, or a branch that calls nothing, can make a row work while a service is down. So calls on single rows are
watched, and a failure that followed network I/O needs a success that followed network I/O too.
"""

import functools
import re
import socket
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from dstream.core import codes
from dstream.core.errors import Unavailable
from dstream.core.outages import outage
from dstream.operators.results import BadResult

MANY_ROWS = 1000
"""A partition of more rows than this is not searched once `_SAMPLES` rows from all over it have each failed."""

_SAMPLES = 200
_DETAIL_CHARACTERS = 500
_DATA_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError)
_AWAY_STATUSES = {408, 429, *range(500, 600)}
_AWAY_TEXT = re.compile(r"(?i)\b(?:http|status|code)\D{0,12}5\d\d\b|\b5\d\d (?:server|internal|bad|service|gateway)")
_AWAY_CLASSES = {"gaierror", "Timeout", "TimeoutException", "OperationalError", "InterfaceError"}
_ROW_STATUSES = {400, 404, 410, 422}
_SOCKET_CALLS = {"connect", "connect_ex", "send", "sendall", "sendmsg", "sendto", "recv", "recv_into"}
_WAITS = {"SSLSocket.read", "Popen.__init__", "Future.result", "ApplyResult.get"}
"""The other ways to wait for an answer: over TLS, or through another process or thread."""

_PROBE_ROWS = 64
"""Arrow converts a larger frame in threads, which would pass for a request."""

_MOST_STEPS = 256


@dataclass
class _History:
    """A row that a step's function has taken, and the errors that last stopped it after network I/O.

    Those are kept because the function may have cached a bad answer, and then gives them again with no I/O.
    """

    good_row: pa.Table | None = None
    remote_errors: frozenset[str] = frozenset()


@functools.lru_cache(_MOST_STEPS)
def _history_of(step_id: str) -> _History:
    """In this process, for the steps that have run last."""
    return _History()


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
            raise codes.INVALID_ARGUMENT(f'onError must be "fail", "reject" or "reject-all", not {on_error!r}.')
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
        self._all_about_data, self._did_io = True, False
        self._history, self._good_spans = _history_of(how.step_id), list[pa.Table]()
        self._remote: dict[str, Exception] = {}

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
                self._check_evidence()
        if not checks or not self.errors:
            return
        if self._check_evidence():
            for at in list(self.errors):  # An outage may have ended since.
                self._works(at, 1)
        elif not self.results and not self._errors_point_at_rows():
            self._stop("it fails on every row tried")

    def _try(self, rows: pa.Table, *, watch: bool = False) -> pa.Table | Exception:
        self._did_io, profiler = False, sys.getprofile()
        if watch := watch and not (self._how.always or self._how.local):
            sys.setprofile(self._notice_io)  # For this thread alone. Audit events would miss a reused connection.
        try:
            return self._call(rows)
        except (WrongSchema, Unavailable):
            raise
        except Exception as error:
            return error
        finally:
            if watch:
                sys.setprofile(profiler if callable(profiler) else None)

    def _notice_io(self, frame: FrameType, event: str, called: Any) -> None:
        on_socket = event == "c_call" and isinstance(getattr(called, "__self__", None), socket.SocketType)
        if (on_socket and called.__name__ in _SOCKET_CALLS) or frame.f_code.co_qualname in _WAITS:
            self._did_io = True
            sys.setprofile(None)

    def _works(self, start: int, count: int) -> bool:
        outcome = self._try(rows := self._rows.slice(start, count), watch=count == 1)
        if not isinstance(outcome, Exception):
            if not self.results or self._did_io:
                self._history.good_row = self._rows.take([start])
            self.results[start] = outcome
            self._good_spans.append(rows)
            self.errors.pop(start, None)
            return True
        if count == 1:
            self.errors[start], self._last_error = (detail := _describe(outcome)), outcome
            chain = _chain(outcome)
            self._all_about_data &= isinstance(outcome, _DATA_ERRORS) and not any(isinstance(e, OSError) for e in chain)
            if self._did_io or detail in self._history.remote_errors:
                self._remote[detail] = outcome
            # Rows that work prove nothing here: a cache may have answered for them.
            if not self._how.always and any(_is_outage(each, self._did_io) for each in chain):
                self._stop("something that it calls is not available")
        return False

    def _check_evidence(self) -> bool:
        """Whether there is a row that is known to be good. Stops if it fails now, or if a service may be down."""
        if self._how.local:
            return False
        if (row := self._history.good_row) is not None and self._reaches_service(row):
            return True
        remote = [self._remote[detail] for detail in self.errors.values() if detail in self._remote]
        is_refused = row is not None and len(remote) == 1 and _ROW_STATUSES & _statuses(*_chain(remote[0]))
        probes = (rows.slice(at, _PROBE_ROWS) for rows in self._good_spans for at in range(0, len(rows), _PROBE_ROWS))
        if remote and not is_refused and not any(map(self._reaches_service, probes)):
            self._last_error = remote[-1]
            self._stop("it fails after a request, and no other row shows that the service works")
        return row is not None

    def _reaches_service(self, good_rows: pa.Table) -> bool:
        if isinstance(outcome := self._try(good_rows, watch=True), Exception):
            self._last_error = outcome
            self._stop("it fails even on a row that it has taken before")
        return self._did_io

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
        self._history.remote_errors = frozenset(self._remote)
        raise BadResult(
            f"{why}, so no row is rejected. {_describe(self._last_error)}\n"
            '  If the rows are at fault, pass onError="reject-all", which sets rows aside even during an outage.'
        ) from self._last_error


def _chain(error: BaseException) -> list[BaseException]:
    """An error and all those behind it, including any that its traceback hides."""
    found = [error]
    for each in found:
        behind = (each.__cause__, each.__context__, *(each.exceptions if isinstance(each, ExceptionGroup) else ()))
        found += [other for other in behind if other is not None and all(other is not seen for seen in found)]
    return found


def _statuses(*errors: BaseException) -> set[int]:
    holders = [holder for error in errors for holder in (error, getattr(error, "response", None))]
    found = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code", "code"))
    return {status for status in found if isinstance(status, int)}


def _is_outage(error: BaseException, did_io: bool) -> bool:
    """Clients are optional, so their errors are known by status and class name. With no I/O, text may be a row's."""
    return (
        outage(error, "") is not None
        or bool(_statuses(error) & _AWAY_STATUSES)
        or any(kind.__name__ in _AWAY_CLASSES for kind in type(error).__mro__)
        or (did_io and _AWAY_TEXT.search(str(error)) is not None)
    )


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:_DETAIL_CHARACTERS].encode(errors="replace").decode()
