"""A driver's heartbeat, and how a standby reads it. It decides only when to fail over: epochs do the fencing.

`leases/E` is the one file that is overwritten. A standby asks only whether it has changed, so no clocks are compared.
"""

import itertools
from typing import NamedTuple

from dstream.checkpoint.log import EPOCHS, LEASES, Log, entry
from dstream.checkpoint.records import decode
from dstream.checkpoint.writer import Writer
from dstream.core import codes
from dstream.core.errors import CheckpointError

_RELEASED = b"released"


class Lease:
    """The lease of the epoch that `writer` has taken."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._renewals = writer, itertools.count(1)

    def renew(self) -> None:
        """Write a heartbeat. Raises `Superseded`."""
        self._writer.check()
        self._write(b"%d" % next(self._renewals))

    def release(self) -> None:
        """Let a standby take over at once."""
        self._write(_RELEASED)

    def _write(self, heartbeat: bytes) -> None:
        storage, epoch = self._writer.storage, self._writer.epoch
        # A job that was left open must not bring back a folder that the user has deleted.
        if not storage.local or storage.exists(entry(EPOCHS, epoch)):
            storage.write(entry(LEASES, epoch), heartbeat, durable=False)


class Sighting(NamedTuple):
    """The newest epoch, how long its driver may stay quiet by its own settings, and its last heartbeat."""

    epoch: int
    quiet_ms: int
    heartbeat: bytes | None

    @property
    def is_vacant(self) -> bool:
        """Whether no driver has ever run, or the last has said that it is done."""
        return not self.epoch or self.heartbeat == _RELEASED


def look(log: Log, before: Sighting | None) -> Sighting:
    """Who has the checkpoint now. It writes nothing."""
    storage = log.storage
    if before and storage.find(entry(EPOCHS, before.epoch + 1)) is None:
        epoch, quiet_ms = before.epoch, before.quiet_ms
    else:
        epoch = max(log.numbers(EPOCHS), default=0)
        data = storage.find(entry(EPOCHS, epoch))
        try:
            quiet_ms = decode(data, f"{storage.url}/{entry(EPOCHS, epoch)}")["quiet_ms"] if data else 0
        except CheckpointError as error:
            if error.code != codes.CHECKPOINT_CORRUPT.name:
                raise
            quiet_ms = 0  # Fencing needs only the file's name, and a standby has a time-out of its own.
    return Sighting(epoch, quiet_ms, storage.find(entry(LEASES, epoch)))
