"""The handshake: a worker passes its driver's checks, and receives its broadcast values.

Dask may give a task to a worker the moment it joins. So every task carries a ticket, and does nothing until the driver
has visited its worker with that ticket or a later one. Nothing is registered with the scheduler, so other users'
workers are not touched, and what a killed driver leaves behind expires.

A task whose module is missing shuts its worker down, and code from another Python may crash it. So the first question
to any process is a function of the standard library, and nothing of ours is sent until the answer matches.
"""

import asyncio
import importlib.metadata
import pickle
import pkgutil
import sys
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dstream.core import codes
from dstream.core.errors import Unavailable
from dstream.execution import broadcast

LEASE_SECONDS = 600

_WAIT_SECONDS = 20
_LIBRARIES = ("cloudpickle", "duckdb", "numpy", "pandas", "pyarrow")
_VERSIONS = f"{__name__}:VERSIONS"


class Ticket(NamedTuple):
    """`edition` rises whenever the driver has a new check or broadcast value."""

    driver: str
    edition: int


class NotAdmitted(Unavailable):
    """A task reached a worker that its driver has refused, or has not visited."""

    code = "CLUSTER_UNAVAILABLE"


@dataclass
class _Admission:
    edition: int = -1
    refusal: str | None = None
    broadcast_values: set[str] = field(default_factory=set)
    renewed_at: float = 0


_changed = threading.Condition()
_admissions: dict[tuple[str, str], _Admission] = {}
"""By driver and worker, as one process may hold several workers."""


def __getattr__(name: str) -> dict[str, str]:
    """`VERSIONS`: what must be alike in all processes. It is asked for by name, by a probe that needs none of ours."""
    if name != "VERSIONS":
        raise AttributeError(name)
    # So that a worker that cannot load it is refused, and no task waits for it.
    importlib.import_module("dstream.api.public")
    versions = {"Python": "{}.{}".format(*sys.version_info), "dstream": sys.modules["dstream"].__version__}
    return versions | {name: ".".join(importlib.metadata.version(name).split(".")[:2]) for name in _LIBRARIES}


async def visit(
    ticket: Ticket, checks: bytes | None, new: Mapping[str, bytes], kept: Collection[str], dask_worker: object
) -> str | None:
    """Run the checks, if given, and update the broadcast values. Returns why the worker is refused, if it is."""
    refusal = None if checks is None else await asyncio.to_thread(_run_checks, checks)
    with _changed:
        now = time.monotonic()
        admission = _admissions.setdefault((ticket.driver, _address(dask_worker)), _Admission())
        admission.renewed_at = now
        if ticket.edition >= admission.edition:  # A visit that the driver gave up may arrive after a later one.
            if checks is None and (admission.edition < 0 or not set(kept) <= {*admission.broadcast_values, *new}):
                refusal = "has been restarted."
            admission.edition, admission.refusal = ticket.edition, refusal
            for name, pickled in new.items():
                broadcast.receive(name, pickled)
            for name in admission.broadcast_values.difference(kept):
                broadcast.discard(name)
            admission.broadcast_values = set(kept)
        for key in [key for key, other in _admissions.items() if now - other.renewed_at > LEASE_SECONDS]:
            _end(key)
        _changed.notify_all()
    return refusal


def leave(driver: str, dask_worker: object) -> None:
    """Forget a driver."""
    with _changed:
        _end((driver, _address(dask_worker)))


def admit(ticket: Ticket) -> str:
    """In a task: wait until it may run here, and return the worker's address."""
    address = _address(sys.modules["distributed"].get_worker())
    key, unknown = (ticket.driver, address), _Admission()
    with _changed:
        if not _changed.wait_for(lambda: _admissions.get(key, unknown).edition >= ticket.edition, _WAIT_SECONDS):
            raise NotAdmitted(f"the worker at {address} was given a task before it had been checked.")
        if refusal := _admissions[key].refusal:
            raise NotAdmitted(f"the worker at {address} {refusal}")
    return address


def _address(worker: object) -> str:
    return worker.contact_address or worker.address  # type: ignore[attr-defined]


def _run_checks(checks: bytes) -> str | None:
    try:
        return next(filter(None, (check() for check in pickle.loads(checks))), None)
    except ImportError as error:
        return f"lacks a library that the job needs: {error}\n  Install the driver's packages on every worker."


def _end(key: tuple[str, str]) -> None:
    for name in _admissions.pop(key, _Admission()).broadcast_values:
        broadcast.discard(name)


# The driver's side, whose coroutines run on the client's loop


class Outage(str):
    """A refusal that may pass by itself, since it is the storage that is away."""


async def check_scheduler(client: Any) -> None:
    """The scheduler unpickles every graph, so it needs dstream too."""
    try:
        found = await client.run_on_scheduler(pkgutil.resolve_name, _VERSIONS)
    except (ImportError, AttributeError) as error:
        found = error
    except ValueError:  # Its administrator has blocked the handler.
        return
    if fault := _mismatch(found, ["Python", "dstream"]):
        raise codes.CLUSTER_MISMATCH(f"the Dask scheduler at {client.scheduler.address} {fault}")


async def visit_workers(
    client: Any,
    addresses: Collection[str],
    ticket: Ticket,
    checks: bytes | None,
    new: Mapping[str, bytes],
    kept: Collection[str],
    *,
    are_new: bool,
) -> dict[str, str | None]:
    """For each worker that answered, why it is refused, or `None`."""
    verdicts: dict[str, str | None] = dict.fromkeys(addresses)
    if are_new:
        found = await client.run(pkgutil.resolve_name, _VERSIONS, workers=list(addresses), on_error="return")
        verdicts = {at: _mismatch(versions) for at, versions in found.items() if not isinstance(versions, OSError)}
    if fit := [address for address, fault in verdicts.items() if fault is None]:
        replies = await client.run(visit, ticket, checks, new, kept, workers=fit, on_error="return")
        for address, reply in replies.items():
            if isinstance(reply, OSError):
                del verdicts[address]
            elif isinstance(reply, Unavailable):
                verdicts[address] = Outage(f"could not be checked: {reply}")
            else:
                verdicts[address] = f"could not be checked: {reply!r}" if isinstance(reply, Exception) else reply
    return verdicts


def _mismatch(found: Mapping[str, str] | Exception, names: Collection[str] = ()) -> str | None:
    ours = pkgutil.resolve_name(_VERSIONS)
    if isinstance(found, Exception):
        return f"cannot import dstream: {found}\n  Install it there: pip install dask-dstream=={ours['dstream']}"
    if differing := [name for name in names or ours if found.get(name) != ours[name]]:
        theirs, mine = (", ".join(f"{name} {side.get(name)}" for name in differing) for side in (found, ours))
        return f"has {theirs}, but the driver has {mine}.\n  Run every process from the same environment or image."
    return None
