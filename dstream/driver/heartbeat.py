"""What goes on beside the batches for as long as a driver has its checkpoint: heartbeats, and reports of stalls.

Heartbeats do not depend on the batches. A driver that is idle, slow or stuck is alive, and a standby would only get
stuck in the same batch.
"""

import contextlib
import threading

from dstream.checkpoint.lease import Lease
from dstream.checkpoint.writer import Writer
from dstream.core.errors import Superseded
from dstream.core.messages import log
from dstream.driver.background import Background
from dstream.driver.retry import STALL_MS, RetryPolicy
from dstream.driver.standby import HEARTBEATS


class LeaseHeartbeat:
    """It begins before the checkpoint is taken, since that too can stall."""

    def __init__(self, retry_policy: RetryPolicy, background: Background) -> None:
        self._background, self._over = background, threading.Event()
        self._lease: Lease | None = None
        background.every(STALL_MS / 4, retry_policy.report_stall, self._over)

    def hold(self, writer: Writer, quiet_ms: int) -> None:
        """Renew the lease, often enough that a few may be lost."""
        self._lease = Lease(writer)
        self._background.every(quiet_ms / HEARTBEATS, self._renew, self._over)

    def end(self, *, release: bool) -> None:
        """Stop the heartbeats. With `release`, a standby need not wait to be sure of that."""
        self._over.set()
        lease, self._lease = self._lease, None
        if lease and release:
            with contextlib.suppress(Exception):  # It only saves the standby some time.
                lease.release()

    def _renew(self) -> None:
        try:
            if lease := self._lease:
                lease.renew()
        except Superseded:
            self._lease = None
        except Exception as error:  # The batches meet the same fault, and report it.
            log.debug("could not renew the lease: %s", error)
