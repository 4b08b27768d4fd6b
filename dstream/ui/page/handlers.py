"""What the page's server answers. Only GET and HEAD are served, and nothing here changes a job.

Another site that the user has open must learn nothing: no CORS header is sent, the page cannot be framed or loaded as
a resource, and on loopback a request for any other host name is refused, which defeats DNS rebinding.
"""

import asyncio
import contextlib
import ipaddress
import json
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from bokeh.util.paths import static_path
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from tornado import web
from tornado.iostream import StreamClosedError

from dstream.core.messages import format_time
from dstream.ui import html
from dstream.ui.page import charts, metrics
from dstream.ui.watch import ENDED, STATUSES, UNHEALTHY, Watch

_MOST_JOBS = 20
_MOST_STREAMS = 3
_EVERY_SECONDS, _RECONNECT_SECONDS, _TAB_GONE_SECONDS = 1, 0.25, 4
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
    """What the handlers share. `failure` is the traceback that has ended the program.

    Tabs that are looking are owed a last word: `streams` counts those with a connection, and `polls` has the others.
    """

    watched: Callable[[], Sequence[Watch]]
    is_local: bool
    closing: asyncio.Event = field(default_factory=asyncio.Event)
    failure: str | None = None
    streams: int = 0
    polls: dict[str, float] = field(default_factory=dict)
    states: dict[tuple[int | None, bool], tuple[float, dict[str, Any]]] = field(default_factory=dict)

    @property
    def has_viewers(self) -> bool:
        """Whether a tab has yet to hear the last state."""
        return bool(self.streams) or any(time.monotonic() < gone_at for gone_at in self.polls.values())

    def note_poll(self, tab: str, *, is_last: bool) -> None:
        """Expect a tab to ask again soon, or not."""
        now = time.monotonic()
        self.polls = {other: gone_at for other, gone_at in self.polls.items() if now < gone_at}
        self.polls[tab] = now if is_last else now + _TAB_GONE_SECONDS

    def jobs(self) -> dict[int, Watch]:
        """The newest jobs, by number."""
        return dict(list(enumerate(self.watched()))[-_MOST_JOBS:])

    def summaries(self) -> dict[int, dict[str, Any]]:
        return {number: self.with_failure(job.summary()) for number, job in self.jobs().items()}

    def with_failure(self, job: dict[str, Any]) -> dict[str, Any]:
        """A job fails with its program."""
        if self.failure is None or job["failure"]:
            return job
        return {**job, "status": "failed", "detail": "the program raised an error", "failure": self.failure}


def application(site: Site) -> web.Application:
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
        self.finish({"jobs": [{"context": n, **self.site.with_failure(job.details())} for n, job in jobs.items()]})


class _Metrics(_Handler):
    def get(self) -> None:
        self.send(CONTENT_TYPE_PLAIN_0_0_4, generate_latest(metrics.Metrics(self.site.summaries())))


class _Health(_Handler):
    def get(self) -> None:
        given = self.get_query_argument("ok", None)
        healthy = {*STATUSES} - {*UNHEALTHY} if given is None else set(given.split(","))
        if not healthy <= {*STATUSES}:
            self.refuse(400, f"ok takes some of these, with commas between: {', '.join(STATUSES)}")
        keys = ("name", "status", "detail", "lag_ms")
        jobs = [{"context": n, **{key: job[key] for key in keys}} for n, job in self.site.summaries().items()]
        no_job = "failed" if self.site.failure else "starting"
        status = min((job["status"] for job in jobs), key=STATUSES.index, default=no_job)
        self.set_status(200 if status in healthy else 503)
        self.finish({"status": status, "jobs": jobs})

    head = get


class _Events(_Handler):
    """Server-sent events, at least one a second, so that silence means trouble.

    The first few tabs keep their connection, and hear how the job ended even if the browser has put them to sleep.
    A browser has only six connections for all of its tabs, so each further tab gets one event, and asks again.
    """

    async def get(self) -> None:
        self.set_header("Content-Type", "text/event-stream")
        site, tab, asked = self.site, self.get_query_argument("tab", "")[:40], self.get_query_argument("job", "")
        if site.streams >= _MOST_STREAMS:
            state = await _state(site, asked)
            await self.finish(_event(state, _EVERY_SECONDS))
            site.note_poll(tab, is_last="goodbye" in state)
            return
        site.note_poll(tab, is_last=True)
        site.streams += 1
        try:
            with contextlib.suppress(StreamClosedError, asyncio.CancelledError):
                await self._stream(asked)
        finally:
            site.streams -= 1

    async def _stream(self, asked: str) -> None:
        sent: dict[str, Any] = {}
        while "goodbye" not in sent:
            state = await _state(self.site, asked)
            self.write(_event({key: now for key, now in state.items() if sent.get(key) != now}, _RECONNECT_SECONDS))
            await self.flush()  # A browser that does not read is sent no more.
            sent = state
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.site.closing.wait(), _EVERY_SECONDS)


def _event(data: dict[str, Any], retry_seconds: float) -> str:
    return f"data: {json.dumps(data)}\nretry: {round(retry_seconds * 1000)}\n\n"


async def _state(site: Site, asked: str) -> dict[str, Any]:
    """Every part of the page, so that nothing is left of an earlier run. Tabs share it, so many cost little more."""
    is_last, jobs = site.closing.is_set(), site.jobs()
    shown = next((number for number in jobs if str(number) == asked), max(jobs, default=None))
    site.states = {key: kept for key, kept in site.states.items() if time.monotonic() - kept[0] < _EVERY_SECONDS / 2}
    if (kept := site.states.get((shown, is_last))) is not None:
        return kept[1]
    if shown is None:
        state = _without_a_job(site.failure, is_last)
    else:
        for _ in range(1 + is_last):  # What was being fetched already may be from before the last batch.
            await _freshen([jobs[shown]])
        state = _of_a_job(site.with_failure(jobs[shown].details()), is_last)
    state.update(jobs=html.render("jobs", site.summaries(), shown), at=format_time(int(time.time()) * 10**6))
    site.states[shown, is_last] = time.monotonic(), state
    return state


def _without_a_job(failure: str | None, is_last: bool) -> dict[str, Any]:
    status = "failed" if failure else "stopped" if is_last else "starting"
    detail = "before it made a context" if status in ENDED else "it has not made a context yet"
    program = {"name": "The program", "status": status, "detail": detail, "failure": failure, "last": None}
    state = {"title": f"{status} · dstream", "columns": charts.columns([]), **dict.fromkeys(_PARTS, "")}
    goodbye = {"goodbye": f"The program has {status}, and this page is no longer served."} if is_last else {}
    return {**state, "heading": html.render("heading", program), **goodbye}


def _of_a_job(job: dict[str, Any], is_last: bool) -> dict[str, Any]:
    state = {"title": f"{job['status']} · {job['name']}", "columns": charts.columns(job["batches"])}
    ending = f"has {job['status']}" if job["status"] in ENDED else "may go on"
    goodbye = {"goodbye": f"The job {ending}, and this page is no longer served."} if is_last else {}
    return {**state, **{part: html.render(part, job).strip() for part in _PARTS}, **goodbye}


async def _freshen(jobs: Collection[Watch]) -> None:
    for job in jobs:
        job.refresh()
    while any(job.is_expecting for job in jobs):
        await asyncio.sleep(0.01)
