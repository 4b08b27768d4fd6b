"""A worker's side of the handshake: it passes the driver's checks, and receives its broadcast values.

Dask may give a task to a worker the moment it joins. So every task carries a ticket, and does nothing until the driver
has visited its worker with that ticket or a later one. Nothing is registered with the scheduler, so other users'
workers are not touched, and what a killed driver leaves behind expires.
"""

import asyncio
import importlib.metadata
import pickle
import sys
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dstream.core.errors import Unavailable
from dstream.execution import broadcast_store

LEASE_SECONDS = 600

_WAIT_SECONDS = 20
_LIBRARIES = ("cloudpickle", "duckdb", "numpy", "pandas", "pyarrow")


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
                broadcast_store.receive(name, pickled)
            for name in admission.broadcast_values.difference(kept):
                broadcast_store.discard(name)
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
        broadcast_store.discard(name)
