"""The page's socket and thread. It has an event loop of its own, apart from a notebook's and from Dask's."""

import asyncio
import atexit
import re
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Self

from dstream.core import codes
from dstream.core.errors import format_failure
from dstream.core.extras import need
from dstream.core.messages import log
from dstream.driver.job import Job
from dstream.ui import html
from dstream.ui.frames import middle_cut
from dstream.ui.watch import Watch

_GOODBYE_SECONDS = 3
_LEAST_SECONDS = 2
"""A page on a known port is served for this long, so that a tab left open by an earlier run finds even a short one."""


def parse_address(address: str | int) -> tuple[str, int]:
    """`[HOST:]PORT`. The host is loopback unless one is given, and port 0 is any that is free.

    >>> parse_address(4040), parse_address("0.0.0.0:80"), parse_address("[::1]:0")
    (('127.0.0.1', 4040), ('0.0.0.0', 80), ('::1', 0))
    """
    parts = re.fullmatch(r"(?:\[([\w:.%]+)\]:|([\w.-]*):)?([0-9]{1,5})", str(address))
    if parts is None or int(parts[3]) > 65535:
        raise codes.CANNOT_SERVE_UI(f"cannot serve the page at {address!r}.", "Give PORT or HOST:PORT, such as 4040.")
    return parts[1] or parts[2] or "127.0.0.1", int(parts[3])


class Page:
    """Serves at `url` until it is closed or the program ends. As a context manager, it closes on exit."""

    def __init__(self, address: str | int, watched: Callable[[], Sequence[Watch]]) -> None:
        host, port = parse_address(address)
        for module in ("bokeh", "prometheus_client"):
            need(module, "ui", "the page")
        from tornado.netutil import bind_sockets

        from dstream.ui.page import handlers

        try:
            sockets = bind_sockets(port, host)
        except OSError as error:
            raise codes.CANNOT_SERVE_UI(
                f"cannot serve the page at {host}:{port}: {error.strerror}.", "Give another port, or 0 for any."
            ) from None
        self.address = host, sockets[0].getsockname()[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.address[1]}/"
        self._site = handlers.Site(watched, all(handlers.is_loopback(each.getsockname()[0]) for each in sockets))
        self._application, self._loop = handlers.application(self._site), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, args=[sockets], name="dstream-page", daemon=True)
        self._found_by = time.monotonic() + (_LEAST_SECONDS if port else 0)
        self._thread.start()
        _pages.add(self)
        atexit.register(self._close_at_exit)  # By then the jobs have stopped, so browsers are told how they ended.
        if not self._site.is_local:
            log.warning("the page has no login: whoever can reach %s sees errors and rejected rows", self.url)

    @property
    def is_open(self) -> bool:
        return self._thread.is_alive()

    def report(self, error: BaseException | None) -> None:
        """Show what has ended the program, if that is a failure. A job that has failed itself keeps its own error."""
        if error is None or isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and not error.code):
            return
        self._site.failure = middle_cut(format_failure(error).rstrip())

    def close(self) -> None:
        """Send the last state to the browsers that are looking, and free the port."""
        atexit.unregister(self._close_at_exit)
        if self.is_open:
            self._loop.call_soon_threadsafe(self._site.closing.set)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.report(error)
        self.close()

    def __repr__(self) -> str:
        return f"<Page at {self.url}{'' if self.is_open else ', closed'}>"

    def _repr_html_(self) -> str:
        return html.standalone("link", self.url)

    def _close_at_exit(self) -> None:
        if not hasattr(sys, "ps1"):  # An interactive session outlives its errors.
            self.report(getattr(sys, "last_value", None))
        self.close()

    def _run(self, sockets: list[socket.socket]) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(sockets))

    async def _serve(self, sockets: list[socket.socket]) -> None:
        from tornado.httpserver import HTTPServer

        server = HTTPServer(self._application, max_body_size=1024, idle_connection_timeout=60)
        server.add_sockets(sockets)
        await self._site.closing.wait()
        await asyncio.sleep(self._found_by - time.monotonic())
        deadline = time.monotonic() + _GOODBYE_SECONDS
        while self._site.has_viewers and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        server.stop()
        await server.close_all_connections()


_pages: weakref.WeakSet[Page] = weakref.WeakSet()
_served: dict[tuple[str, int], tuple[Page, list[Job]]] = {}


def report_on_pages(error: BaseException | None) -> None:
    """Show how a script has ended on every page, those that it serves itself included."""
    for page in list(_pages):
        page.report(error)


def serve(job: Job, address: str | int) -> Page:
    """Show `job` on the page at `address`, which contexts share. It takes the place of jobs there that have ended."""
    page, jobs = _served.get(parse_address(address), (None, []))
    if page is None or not page.is_open:
        jobs = []
        page = Page(address, lambda: Watch.of(*jobs))
        _served[page.address] = page, jobs
    jobs[:] = [*(other for other in jobs if other is not job and not other.ended.is_set()), job]
    return page
