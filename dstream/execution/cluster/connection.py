"""The connection to the scheduler. No call on it blocks, and one that has broken is replaced at the next use."""

import asyncio
import concurrent.futures
import contextlib
import threading
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import dask
from dask.base import normalize_token
from distributed import Client, Security
from distributed.core import Status

from dstream.core import codes
from dstream.core.errors import Unavailable
from dstream.core.messages import log

T = TypeVar("T")
Reply = concurrent.futures.Future

_CONNECT_SECONDS = 5


class Connection:
    """A `Client`, which it closes only if it made it. A user's client is left to reconnect by itself."""

    def __init__(self, master: Any) -> None:
        self._owned = not isinstance(master, Client)
        if isinstance(master, str) and master.startswith("tls://"):
            _require_certificates(master)
        try:
            self.client = Client(master, set_as_default=False) if self._owned else master
        except OSError as error:
            raise codes.CANNOT_CONNECT(f"no Dask scheduler answers at {master}: {error}") from error
        if self.client.scheduler is None:
            raise codes.INVALID_STATE("this Dask client is closed.", "Pass an open one, or the scheduler's address.")
        self.address: str = self.client.scheduler.address
        self._cluster = self.client.cluster
        self._lock = threading.Lock()
        self._closed = False

    @property
    def is_up(self) -> bool:
        """Whether the client's stream is open. The scheduler may still be mute."""
        stream = self.client.scheduler_comm
        return self.client.status == "running" and stream is not None and not stream.closed()

    def reconnect(self) -> None:
        """Connect anew if the connection is down, or raise `Unavailable`."""
        with self._lock:
            if self.is_up:
                return
            if self._closed or getattr(self._cluster, "status", None) in (Status.closing, Status.closed):
                raise codes.INVALID_STATE(f"the Dask cluster at {self.address}, or this context, has been closed.")
            self._drop()
            try:
                self.client = Client(
                    self.address, set_as_default=False, security=self.client.security, timeout=_CONNECT_SECONDS
                )
            except OSError as error:
                raise self.lost() from error
            self._owned = True
            log.info("connected again to the Dask scheduler at %s", self.address)

    def submit(
        self, tasks: Mapping[Any, Any], wanted: Sequence[Any], fetched: int, **annotations: Any
    ) -> tuple[list[Any], Reply[list[Any]]]:
        """Send a graph at once. Returns futures for `wanted`, and the values of the first `fetched` of them."""
        with dask.annotate(**annotations):
            futures = list(self.client.get(_Tasks(tasks), list(wanted), sync=False))

        def gather(client: Any) -> Awaitable[list[Any]]:
            _flush(client.scheduler_comm)
            return client.gather(futures[:fetched], asynchronous=True)

        return futures, self.ask(gather)

    def ask(self, request: Callable[[Any], Awaitable[T]]) -> Reply[T]:
        """Start `request(client)` on the client's event loop, where its methods are coroutines."""
        client = self.client

        async def asked() -> T:
            return await request(client)

        if not self.is_up:
            raise self.lost()
        return asyncio.run_coroutine_threadsafe(asked(), client.loop.asyncio_loop)

    def answer(self, reply: Reply[T]) -> T:
        """The value of a reply that is done."""
        try:
            return reply.result()
        except (OSError, concurrent.futures.CancelledError) as error:
            raise self.lost() from error
        except Exception as error:
            if self.is_up:
                raise
            raise self.lost() from error  # A client that is closing fails in many ways.

    def lost(self) -> Unavailable:
        """The error for a scheduler that has gone."""
        return codes.CLUSTER_UNAVAILABLE(f"the Dask scheduler at {self.address} does not answer.")

    def close(self) -> None:
        """Disconnect for good."""
        self._closed = True
        self._drop()

    def _drop(self) -> None:
        if self._owned:
            self._owned = False
            with contextlib.suppress(OSError):  # Which a timeout is, too.
                self.client.close(timeout=_CONNECT_SECONDS)


def _require_certificates(address: str) -> None:
    """A client that is made without them fails in such a way that its process cannot end for a minute."""
    remedy = "Name the authority's file, and the client's certificate and key, in Dask's distributed.comm.tls settings."
    try:
        context = Security().get_connection_args("client")["ssl_context"]
    except OSError as error:
        raise codes.CANNOT_CONNECT(f"the certificates for {address} cannot be loaded: {error}", remedy) from None
    if context is None:
        raise codes.CANNOT_CONNECT(f"{address} needs certificates, and none are set.", remedy)


class _Tasks(dict[Any, Any]):
    """A graph with a random name. Dask would otherwise name it by a hash, pickling each task over again for that."""

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


normalize_token.register(_Tasks, lambda tasks: uuid.uuid4().hex)


def _flush(stream: Any) -> None:
    """A client writes at most every 10 ms, so a graph would wait behind the release of the last one's results."""
    with contextlib.suppress(AttributeError):
        stream.waker.set()
        stream.next_deadline = None
