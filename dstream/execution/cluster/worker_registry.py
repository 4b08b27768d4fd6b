"""Which workers there are, and which of them may be given work.

It has no thread. Whoever needs it calls `advance`, which takes in the replies that have come, sends the requests that
are due, and never waits. So a worker or scheduler that has frozen holds up nothing but its own reply.
"""

import concurrent.futures
import functools
import math
import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dstream.core import codes
from dstream.core.errors import JobError, Unavailable
from dstream.core.messages import log
from dstream.execution.cluster import dask_cleanup, handshake
from dstream.execution.cluster.connection import Connection, Reply
from dstream.execution.cluster.handshake import Ticket
from dstream.execution.executors import Check, Worker

_STALE_SECONDS = 5
_RECHECK_SECONDS = 10
_RENEW_SECONDS = 60
_TIDY_SECONDS = 30
_LAGGING_SECONDS = 60


@dataclass
class _Member:
    """`info` is the scheduler's record. `edition`, `checked` and `broadcast_values` are as of the last visit."""

    info: dict[str, Any]
    quiet_seconds: float = 0
    edition: int = -1
    checked: int = -1
    broadcast_values: frozenset[str] = field(default_factory=frozenset)
    visited_at: float = -math.inf
    refusal: str | None = None
    told: str | None = None
    lagging_since: float = -math.inf

    def tell_refusal(self, address: str) -> None:
        if self.refusal and self.refusal != self.told:
            log.warning("no work goes to the worker at %s, which %s", address, self.refusal)
        self.told = self.refusal


@dataclass
class _Visit:
    reply: Reply[dict[str, str | None]]
    members: dict[str, _Member]
    edition: int
    checked: int
    broadcast_values: frozenset[str]


class WorkerRegistry:
    """`timeout_seconds` is how long the scheduler may take over an answer."""

    silent_seconds = 15.0
    """A worker is silent when the scheduler has had no heartbeat from it for this long."""

    def __init__(self, connection: Connection, driver: str) -> None:
        self._connection, self._lock = connection, threading.RLock()
        self.ticket = Ticket(driver, 0)
        self.dashboard_port: int | None = None
        self.timeout_seconds = self.silent_seconds
        self._checks: dict[str, Callable[[], Check]] = {}
        self._checks_edition = 0
        self._broadcast_values: dict[str, bytes] = {}
        self._members: dict[str, _Member] = {}
        self._visits: list[_Visit] = []
        self._listing: Reply[dict[str, Any]] | None = None
        self._listed_at = self._asked_at = -math.inf
        self._tidied_at = time.monotonic()
        self._client, self._scheduler = connection.client, None
        self._logs_refusals = self._lenient = False

    def workers(self) -> list[Worker]:
        """As last seen, in a steady order."""
        return [
            Worker(at, m.info["nthreads"], m.info["memory_limit"] or 0, m.info["metrics"].get("memory", 0), 1, status)
            for at, m in sorted(self._members.items())
            for status in [self._status(m)]
        ]

    def share(self, name: str, pickled: bytes | None) -> None:
        """Add a broadcast value, or withdraw it."""
        with self._lock:
            if pickled is None:
                self._broadcast_values.pop(name, None)
            else:
                self._broadcast_values[name] = pickled
                self.ticket = self.ticket._replace(edition=self.ticket.edition + 1)

    def require(self, name: str, prepare: Callable[[], Check] | None, *, lenient: bool = False) -> None:
        """Add a check, which every present worker must pass now, or if `lenient` some worker; or withdraw it."""
        with self._lock:
            self._checks.pop(name, None)
            if prepare is None:
                for member in self._members.values():  # It may have been the only check that some worker failed.
                    member.edition = -1 if member.refusal else member.edition
                return
            self._checks[name] = prepare
            self.ticket = self.ticket._replace(edition=self.ticket.edition + 1)
            self._checks_edition, self._logs_refusals, self._lenient = self.ticket.edition, False, lenient
        try:
            self.await_handshakes()
        except JobError:
            self.require(name, None)
            raise

    def await_handshakes(self) -> None:
        """Wait until the workers in use are up to date. At a start, wait for all, and raise if any is refused."""
        self._connection.reconnect()
        while True:
            with self._lock:
                self.advance()
                starting, members = not self._logs_refusals, self._members
                awaited = (member for member in members.values() if starting or self._status(member) == "ready")
                if self._is_fresh() and not any(map(self._is_behind, awaited)):
                    if starting:
                        self._check_start()
                    return
            self.pause()

    def refresh(self) -> None:
        """Keep the list of workers recent, for callers that must neither fail nor wait long."""
        if self._lock.acquire(blocking=False):
            try:
                self._list()
                if self._listing and not self._is_fresh() and time.monotonic() - self._asked_at < 1:
                    concurrent.futures.wait([self._listing], 1)
                    self._list()
            except (Unavailable, JobError):
                log.debug("could not list the workers", exc_info=True)
            finally:
                self._lock.release()

    def advance(self) -> None:
        """Raises `Unavailable` if the scheduler is away."""
        with self._lock:
            self._list()
            self._take_verdicts()
            self._start_visits()

    def pause(self) -> None:
        """Wait a moment for a reply."""
        replies = [reply for reply in [self._listing, *(visit.reply for visit in self._visits)] if reply]
        if replies:
            concurrent.futures.wait(replies, 0.1, concurrent.futures.FIRST_COMPLETED)
        else:
            time.sleep(0.1)

    def why_idle(self) -> str:
        """Why no worker is ready."""
        if not self._members:
            return f"the Dask cluster at {self._connection.address} has no workers.\n  Start one: dask worker ADDRESS"
        address, member = min(self._members.items(), key=lambda item: item[1].refusal is None)
        status = self._status(member).replace("paused", "paused, as it is near its memory limit")
        return f"no worker can take work: the one at {address} {member.refusal or f'is {status}.'}"

    def set_lagging(self, address: str) -> None:
        """Exclude for a while a worker whose thread is taken by a task that nobody waits for any more."""
        if member := self._members.get(address):
            member.lagging_since = time.monotonic()

    def forget(self) -> None:
        """Treat every worker as new."""
        with self._lock:
            self._members, self._visits, self._listing = {}, [], None
            self._listed_at = self._asked_at = -math.inf

    def close(self) -> None:
        """Tell the workers that answer to drop this driver's broadcast values."""
        known = [at for at, member in self._members.items() if member.edition >= 0 and self._status(member) != "silent"]
        if known and self._connection.is_up:
            leave = self._connection.ask(
                lambda client: client.run(handshake.leave, self.ticket.driver, workers=known, on_error="ignore")
            )
            concurrent.futures.wait([leave], 2)

    def _check_start(self) -> None:
        some_fit = any(member.checked >= 0 for member in self._members.values())
        for address, member in self._members.items():
            if member.refusal and not (self._lenient and some_fit):
                is_outage = isinstance(member.refusal, handshake.Outage)
                code = codes.SERVICE_UNAVAILABLE if is_outage else codes.CLUSTER_MISMATCH
                raise code(f"the worker at {address} {member.refusal}")
            member.tell_refusal(address)
        self._logs_refusals = some_fit or self._lenient

    def _status(self, member: _Member) -> str:
        if member.quiet_seconds > self.silent_seconds:
            return "silent"
        if member.refusal:
            return "refused"
        if member.checked < 0:
            return "joining"
        if member.info["status"] != "running":
            return "paused"
        return "lagging" if time.monotonic() - member.lagging_since < _LAGGING_SECONDS else "ready"

    def _is_fresh(self) -> bool:
        return time.monotonic() - self._listed_at < _STALE_SECONDS

    def _is_behind(self, member: _Member) -> bool:
        if self._status(member) == "silent":
            return False
        if member.refusal:
            return member.edition < self._checks_edition
        return member.edition < self.ticket.edition or member.broadcast_values != self._broadcast_values.keys()

    def _list(self) -> None:
        if self._client is not self._connection.client:
            self._client = self._connection.client
            self.forget()
        now, every = time.monotonic(), 1 if len(self._members) <= 20 else 2
        if self._listing and self._listing.done():
            reply, self._listing = self._listing, None
            self._take_listing(self._connection.answer(reply), now)
        if self._listing is None and (now - self._asked_at >= every or not self._is_fresh()):
            self._listing, self._asked_at = self._connection.ask(self._identify), now
        if not self._connection.is_up or (self._listing and now - self._asked_at > self.timeout_seconds):
            raise self._connection.lost()

    async def _identify(self, client: Any) -> dict[str, Any]:
        identity = await client.scheduler.identity(n_workers=-1)
        if identity["id"] != self._scheduler:
            await handshake.check_scheduler(client)
            self._scheduler = identity["id"]
        if time.monotonic() - self._tidied_at > _TIDY_SECONDS:
            self._tidied_at = time.monotonic()
            try:
                await client.run_on_scheduler(dask_cleanup.tidy_scheduler)
            except (AttributeError, ValueError):  # Another Dask's records, or a blocked handler.
                log.debug("could not tidy the scheduler's records", exc_info=True)
        return {**identity, "at": time.monotonic()}

    def _take_listing(self, identity: dict[str, Any], now: float) -> None:
        # Time in which nobody looked is no evidence: the scheduler itself may have been the one that was frozen.
        elapsed, self._listed_at = min(identity["at"] - self._listed_at, 2.5), identity["at"]
        self.dashboard_port, members = identity["services"].get("dashboard"), {}
        for address, info in identity["workers"].items():
            member = self._members.get(address)
            if member is None or (member.edition >= 0 and now - member.visited_at > handshake.LEASE_SECONDS / 2):
                members[address] = _Member(info)
                continue
            was_silent = self._status(member) == "silent"
            member.quiet_seconds = (
                member.quiet_seconds + elapsed if info["last_seen"] == member.info["last_seen"] else 0
            )
            if not member.quiet_seconds and not info["metrics"].get("task_counts", {}).get("executing"):
                member.lagging_since = -math.inf
            member.info, members[address] = info, member
            if was_silent != (self._status(member) == "silent"):
                change = "answers again" if was_silent else "has stopped answering, so its work goes to the others"
                log.warning("the worker at %s %s", address, change)
        for address in self._members.keys() - members.keys():
            log.info("the worker at %s has left the cluster", address)
        self._members = members

    def _take_verdicts(self) -> None:
        for visit in list(self._visits):
            gone = (self._members.get(at) is not m or self._status(m) == "silent" for at, m in visit.members.items())
            if not visit.reply.done():
                if any(gone):  # It would hold up the reply for the others, who are visited again.
                    self._visits.remove(visit)
                continue
            self._visits.remove(visit)
            for address, refusal in self._connection.answer(visit.reply).items():
                member = visit.members[address]
                member.edition, member.broadcast_values, member.refusal = visit.edition, visit.broadcast_values, refusal
                member.checked, member.visited_at = -1 if refusal else visit.checked, time.monotonic()
                if self._logs_refusals:
                    member.tell_refusal(address)

    def _start_visits(self) -> None:
        busy, now = {address for visit in self._visits for address in visit.members}, time.monotonic()
        alike: dict[tuple[int, frozenset[str]], dict[str, _Member]] = defaultdict(dict)
        for address, member in self._members.items():
            is_due = now - member.visited_at > (_RECHECK_SECONDS if member.refusal else _RENEW_SECONDS)
            if address not in busy and self._status(member) != "silent" and (is_due or self._is_behind(member)):
                alike[member.checked, member.broadcast_values if member.checked >= 0 else frozenset()][address] = member
        # One request for each group, so a broadcast value is uploaded once.
        for (checked, known), members in alike.items():
            kept, is_checked = frozenset(self._broadcast_values), checked == self._checks_edition
            request = functools.partial(
                handshake.visit_workers,
                addresses=list(members),
                ticket=self.ticket,
                checks=None if is_checked else pickle.dumps([prepare() for prepare in self._checks.values()]),
                new={name: self._broadcast_values[name] for name in kept - known},
                kept=kept,
                are_new=checked < 0,
            )
            reply = self._connection.ask(request)
            self._visits.append(_Visit(reply, members, self.ticket.edition, self._checks_edition, kept))
