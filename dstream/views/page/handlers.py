"""What the page's server answers. Only GET and HEAD are served, and nothing here changes a job.

Another site that the user has open must learn nothing: no CORS header is sent, the page cannot be framed or loaded as
a resource, and on loopback a request for any other host name is refused, which defeats DNS rebinding.
"""

import asyncio
import contextlib
import ipaddress
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from bokeh.util.paths import static_path
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from tornado import web
from tornado.iostream import StreamClosedError

from dstream.views import html
from dstream.views.health import STATUSES, UNHEALTHY, Watched
from dstream.views.page import charts, metrics

_MOST_JOBS = 20
_MOST_STREAMS = 32
_EVERY_SECONDS = 1
_PARTS = ("heading", "tiles", "graph", "times", "workers", "rejected")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # Bokeh adds style elements as it draws, and needs no more than that.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@dataclass
class Site:
    """What the handlers share. `streams` are the browsers that are looking, which are owed a last word."""

    watched: Callable[[], Sequence[Watched]]
    is_local: bool
    closing: asyncio.Event = field(default_factory=asyncio.Event)
    streams: set[asyncio.Task[Any] | None] = field(default_factory=set)

    def jobs(self) -> dict[int, Watched]:
        """The newest jobs, by number."""
        return dict(list(enumerate(self.watched()))[-_MOST_JOBS:])

    def summaries(self) -> dict[int, dict[str, Any]]:
        """Their summaries."""
        return {number: job.summary() for number, job in self.jobs().items()}


def application(site: Site) -> web.Application:
    """The routes."""
    routes: list[Any] = [
        (r"/(?:static/(parts\.css|page\.css|page\.js))?", _Asset),
        (r"/bokeh/(bokeh\.min\.js)", _Bokeh, {"path": str(static_path() / "js")}),
        ("/charts", _Charts),
        ("/events", _Events),
        ("/api/jobs", _Jobs),
        ("/metrics", _Metrics),
        ("/health", _Health),
    ]
    return web.Application(routes, site=site, default_handler_class=_Missing, log_function=lambda handler: None)


def is_loopback(host: str) -> bool:
    """Whether a host name or address can only mean this machine.

    >>> [is_loopback(host) for host in ("localhost", "127.0.0.1", "[::1]", "127.0.0.1.example.com", "0.0.0.0")]
    [True, True, True, False, False]
    """
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class _Handler(web.RequestHandler):
    @property
    def site(self) -> Site:
        return self.settings["site"]

    def set_default_headers(self) -> None:
        self.clear_header("Server")
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        if self.site.is_local and not is_loopback(self.request.host_name):
            self.refuse(403, "This page answers only as localhost or a loopback address.")

    def refuse(self, status: int, why: str) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        raise web.Finish(f"{why}\n")

    def send(self, content_type: str, body: str | bytes) -> None:
        self.set_header("Content-Type", content_type)
        self.finish(body)


class _Missing(_Handler):
    def get(self) -> None:
        self.refuse(404, "The pages here are /, /api/jobs, /metrics and /health.")


class _Bokeh(_Handler, web.StaticFileHandler):
    pass


class _Asset(_Handler):
    def get(self, name: str | None) -> None:
        name = name or "page.html"
        self.send(f"{_TYPES[name.partition('.')[2]]}; charset=utf-8", html.asset(name))

    head = get


class _Charts(_Handler):
    def get(self) -> None:
        self.send("application/json", charts.as_json())


class _Jobs(_Handler):
    async def get(self) -> None:
        jobs = self.site.jobs()
        await _freshen(jobs.values())
        self.finish({"jobs": [{"context": number, **job.details()} for number, job in jobs.items()]})


class _Metrics(_Handler):
    def get(self) -> None:
        self.send(CONTENT_TYPE_PLAIN_0_0_4, metrics.exposition(self.site.summaries()))


class _Health(_Handler):
    def get(self) -> None:
        given = self.get_query_argument("ok", None)
        healthy = {*STATUSES} - {*UNHEALTHY} if given is None else set(given.split(","))
        if not healthy <= {*STATUSES}:
            self.refuse(400, f"ok takes some of these, with commas between: {', '.join(STATUSES)}")
        keys = ("name", "status", "detail", "lag_ms")
        jobs = [{"context": n, **{key: job[key] for key in keys}} for n, job in self.site.summaries().items()]
        status = min((job["status"] for job in jobs), key=STATUSES.index, default="starting")
        self.set_status(200 if status in healthy else 503)
        self.finish({"status": status, "jobs": jobs})

    head = get


class _Events(_Handler):
    """Server-sent events. They are pushed, so even a tab in the background hears how the job ended."""

    async def get(self) -> None:
        if len(self.site.streams) >= _MOST_STREAMS:
            self.refuse(503, f"{_MOST_STREAMS} browsers are looking already.")
        self.set_header("Content-Type", "text/event-stream")
        self.site.streams.add(task := asyncio.current_task())
        try:
            with contextlib.suppress(StreamClosedError, asyncio.CancelledError):
                await self._stream()
        finally:
            self.site.streams.discard(task)

    async def _stream(self) -> None:
        sent: dict[str, Any] = {}
        while "goodbye" not in sent:
            state = await self._state(self.site.closing.is_set())
            self.write(f"data: {json.dumps({key: now for key, now in state.items() if sent.get(key) != now})}\n\n")
            await self.flush()  # A browser that does not read is sent no more.
            sent = state
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.site.closing.wait(), _EVERY_SECONDS)

    async def _state(self, is_last: bool) -> dict[str, Any]:
        jobs, summaries = self.site.jobs(), self.site.summaries()
        if not jobs:
            waiting = {"heading": html.render("notice", "The program has not made a context yet.")}
            return {**waiting, "goodbye": "The program has ended."} if is_last else waiting
        asked = self.get_query_argument("job", "")
        shown = next((number for number in jobs if str(number) == asked), max(jobs))
        await _freshen([jobs[shown]])
        job = jobs[shown].details()
        state = {
            "title": f"{job['status']} · {job['name']}",
            "jobs": html.render("jobs", summaries, shown),
            "columns": charts.columns(job["batches"]),
            **{part: html.render(part, job).strip() for part in _PARTS},
        }
        if is_last:
            ending = f"has {job['status']}" if job["status"] in ("failed", "stopped", "finished") else "may go on"
            state["goodbye"] = f"The job {ending}, and this page is no longer served."
        return state


async def _freshen(jobs: Collection[Watched]) -> None:
    for job in jobs:
        job.refresh()
    while any(job.is_expecting for job in jobs):
        await asyncio.sleep(0.01)
