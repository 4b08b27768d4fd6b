"""The driver's side of the handshake with workers and the scheduler. These coroutines run on the client's loop.

A task whose module is missing shuts its worker down, and code from another Python may crash it. So the first question
to any process is a function of the standard library, and nothing of ours is sent until the answer matches.
"""

import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

from dstream.core import codes
from dstream.core.errors import Unavailable
from dstream.execution.cluster import handshake_worker
from dstream.execution.cluster.handshake_worker import Ticket

_VERSIONS = f"{handshake_worker.__name__}:VERSIONS"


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
        replies = await client.run(handshake_worker.visit, ticket, checks, new, kept, workers=fit, on_error="return")
        for address, reply in replies.items():
            if isinstance(reply, OSError):
                del verdicts[address]
            elif isinstance(reply, Unavailable):
                verdicts[address] = Outage(f"could not be checked: {reply}")
            else:
                verdicts[address] = f"could not be checked: {reply!r}" if isinstance(reply, Exception) else reply
    return verdicts


def _mismatch(found: Mapping[str, str] | Exception, names: Collection[str] = ()) -> str | None:
    ours = handshake_worker.VERSIONS
    if isinstance(found, Exception):
        return f"cannot import dstream: {found}\n  Install it there: pip install dask-dstream=={ours['dstream']}"
    if differing := [name for name in names or ours if found.get(name) != ours[name]]:
        theirs, mine = (", ".join(f"{name} {side.get(name)}" for name in differing) for side in (found, ours))
        return f"has {theirs}, but the driver has {mine}.\n  Run every process from the same environment or image."
    return None
