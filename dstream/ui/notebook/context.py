"""A context in a Jupyter kernel: its card, where its output goes, and its end when its cell runs again.

No job may outlive the user's means to stop it. Outside a kernel, none of this does anything.
"""

import asyncio
import contextlib
import functools
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dstream.checkpoint.records import Plan
from dstream.core.messages import format_time, log
from dstream.core.secrets import scrub
from dstream.core.task import running
from dstream.driver.explain import described, outline
from dstream.driver.job import Job
from dstream.graph.graph import Graph
from dstream.graph.names import claim
from dstream.graph.nodes import Node
from dstream.graph.observer import Observer
from dstream.ui import html
from dstream.ui.notebook.cells import Cell, current_cell, kernel_shell, name_cells, on_event
from dstream.ui.notebook.live import Feed, Live, Picture, redraw_idle
from dstream.ui.watch import ENDED, Watch, masked

_KEPT_CHARACTERS = 20_000
_SHOWN_LINES = 200
_COLOURS = re.compile(r"\x1b\[[0-9;]{0,30}[A-Za-z]")
_RERUN = "Out of date: this is from an earlier run of the job's cell. Run this cell again to show the new job."
_TAKEN_OVER = "Out of date: another context has gone on from this job's checkpoint."


@dataclass(eq=False)
class _Origin:
    """Where a job came from, and the variables that hold its context. Its displays keep this, but not the job."""

    cell: Cell
    kind: type
    context: Callable[[], Any]
    names: set[str] = field(default_factory=set)
    checkpoint: str | None = None
    hint: str = ""


class InNotebook(Observer):
    """Made with the context. `context` is anything that has `stop` as a `StreamingContext` does."""

    def __init__(self, context: Any, job: Job) -> None:
        self._context, self._job, self._printed, self._printing = context, job, "", threading.RLock()
        self._origin = _origin_of[job] = _Origin(current_cell(), type(context), weakref.ref(context))
        self._shown_in: Cell | None = None
        self._started_in: Cell | None = None
        _open.append(self)
        _origins.add(self._origin)
        on_event("pre_run_cell", _stop_those_of_this_cell)
        on_event("post_run_cell", _stop_the_replaced)

    def take_checkpoint(self) -> None:
        """Stop any other context of this kernel that has the checkpoint open. It would otherwise fail, superseded."""
        if self._job.storage is None or self._job.stopping.is_set():
            return
        mine = self._origin.checkpoint = self._job.storage.url
        for other in _still_open():
            if other._job.driver and other._job.storage:  # A standby opens it later, by itself.
                other._origin.checkpoint = other._job.storage.url
        for origin in list(_origins):
            if origin is not self._origin and origin.checkpoint == mine:
                origin.checkpoint = None
                _supersede(origin, "that had this checkpoint open", origin.hint or _TAKEN_OVER)

    def start(self, standby: bool) -> None:
        """Start the job, with its output going to its card, and show that."""
        if self._started_in is None:
            _divert()
            on_event("post_run_cell", _divert_again)
            self._job.observers.append(self)
        self._started_in = current_cell()
        self._job.start(standby)
        self.show_card()

    def show_card(self) -> None:
        """Display the card, and under it what the job prints, unless this cell has already."""
        if self._shown_in != (cell := current_cell()):
            self._shown_in = cell
            show_live(self._job, self._card)
            show_live(self._job, self._output, hinted=False)

    def batch_started(self, plan: Plan) -> None:
        publisher = kernel_shell().display_pub
        if self._job.started and hasattr(publisher, "register_hook"):  # Hooks hold for the calling thread alone.
            publisher.unregister_hook(self._to_starting_cell)
            publisher.register_hook(self._to_starting_cell)

    def _to_starting_cell(self, message: dict[str, Any]) -> dict[str, Any]:
        """A callback's `display` and `clear_output` must not act on whichever cell ran last."""
        if self._started_in and message["msg_type"] != "update_display_data":
            message["parent_header"] = self._started_in.header
        return message

    def _card(self) -> Picture:
        [watch] = Watch.of(self._job)
        job = watch.summary()
        is_at_rest = job["status"] in ENDED or (not job["live"] and job["status"] in ("starting", "idle"))
        as_of = None if is_at_rest else format_time(int(time.time()) * 10**6)
        status = f"{job['status']} as of {as_of} UTC" if as_of else job["status"]
        plain = [f"{job['name']}: {status}. {self._job.totals}", job["failure"]]
        return Picture({"text/plain": "\n".join(filter(None, plain)), "text/html": html.standalone("card", job, as_of)})

    def _output(self) -> Picture:
        text = self._printed
        if len(text) == _KEPT_CHARACTERS:  # What is left of the first word may be a password, with nothing to show it.
            text = re.sub(r"^\S*", "…", text)
        lines = name_cells(scrub(_COLOURS.sub("", text))).strip("\n").split("\n")
        text = "\n".join(lines if len(lines) <= _SHOWN_LINES else ["…", *lines[-_SHOWN_LINES:]])
        return Picture({"text/plain": text, "text/html": html.standalone("output", text) if text else "<div></div>"})

    def _owns_thread(self) -> bool:
        job, task = self._job, running.get()
        if not (job.started and job.driver):
            return job.started and job.driving
        return job.driving or bool(task and task.in_batch and task.in_batch.job == job.driver.writer.job)


_open: list[InNotebook] = []
_origins: weakref.WeakSet[_Origin] = weakref.WeakSet()
_origin_of: weakref.WeakKeyDictionary[Job, _Origin] = weakref.WeakKeyDictionary()


def show_live(
    job: Job, draw: Callable[[], Picture], version: Callable[[], object] = object, *, hinted: bool = True
) -> None:
    """Display something that follows a job until it ends. By default it is drawn anew each time, as if changed."""
    origin = _origin_of.get(job) if hinted else None
    Live(Feed(job, draw, version), lambda: origin.hint if origin else "").show()


def stream_html(job: Job, node: Node, title: str, columns: Sequence[tuple[str, str]] = ()) -> str:
    """A stream's columns, and the stages that compute it."""
    graph = Graph([node])
    stages = outline(graph, claim(graph, None).names, job.engine, job.settings)
    return html.standalone("stream", title, columns, masked(described(stages)))


def _still_open() -> list[InNotebook]:
    for ended in [each for each in _open if each._job.ended.is_set()]:
        with contextlib.suppress(ValueError):
            _open.remove(ended)
    return list(_open)


def _supersede(origin: _Origin, which: str, hint: str) -> None:
    """Stop a job if it still runs, and mark its displays as out of date."""
    origin.hint = hint
    for each in _still_open():
        if each._origin is origin:
            if each._job.started:
                log.info("stopping the job %s", which)
            each._context.stop(stopSparkContext=False)
    redraw_idle()


def _stop_those_of_this_cell(info: object) -> None:
    """Before the cell's code runs, since that may clear the folders that the job is using."""
    for origin in list(_origins):
        if origin.hint != _RERUN and origin.cell.is_rerun_by(current_cell()):
            _supersede(origin, "that this cell made before", _RERUN)


def _stop_the_replaced(result: object) -> None:
    """Where cells have no ids, an edited cell is known by putting another context in the same variable."""
    _still_open()
    variables = {name: value for name, value in list(kernel_shell().user_ns.items()) if not name.startswith("_")}
    for origin in [origin for origin in _origins if origin.cell.id is None]:
        context = origin.context()
        names = {name for name, value in variables.items() if context and value is context}
        if not names and any(isinstance(variables.get(name), origin.kind) for name in origin.names):
            _supersede(origin, f"that {min(origin.names)} held before", _RERUN)
        origin.names = names


def _write(write: Callable[[str], int], text: str) -> int:
    """What a job prints would land in whichever cell ran last, and grow the notebook. Its card keeps the end of it."""
    owner = next((each for each in list(_open) if each._owns_thread()), None)
    if owner is None:
        return write(text)
    with owner._printing:
        owner._printed = (owner._printed + text[-_KEPT_CHARACTERS:])[-_KEPT_CHARACTERS:]
    return len(text)


def _divert() -> None:
    """Only `write` is replaced. The stream itself stays, as the kernel and logging handlers hold on to it."""
    streams: list[Any] = [sys.stdout, sys.stderr]
    for stream in streams:
        if getattr(stream.write, "func", None) is not _write:
            stream.write = functools.partial(_write, stream.write)


def _divert_again(result: object) -> None:
    """IPython wraps `write` for each cell, and puts back what it found only after this event."""
    with contextlib.suppress(RuntimeError):  # The cell was not run by the kernel's loop.
        asyncio.get_running_loop().call_soon(_divert)
