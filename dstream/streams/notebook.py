"""A context in a Jupyter kernel: its card, where its output goes, and its end when its cell runs again.

No job may outlive the user's means to stop it. Outside a kernel, none of this does anything.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from dstream.checkpoint.records import Plan
from dstream.core.messages import log
from dstream.core.task import running
from dstream.graph.graph import Graph
from dstream.graph.names import claim
from dstream.graph.nodes import Node
from dstream.graph.observer import Observer
from dstream.streams.job import Job
from dstream.streams.watch import Watch, masked
from dstream.views import html
from dstream.views.explain import outline
from dstream.views.notebook.cells import Cell, current_cell, kernel_shell, on_event
from dstream.views.notebook.live import Live, Picture
from dstream.views.notebook.output import Tail


class InNotebook(Observer):
    """Made with the context. `context` is anything that has `stop` as a `StreamingContext` does."""

    def __init__(self, context: Any, job: Job) -> None:
        self._context, self._job, self._tail = context, job, Tail(self._owns_thread)
        self._made_in, self._names = current_cell(), set[str]()
        self._shown_in: Cell | None = None
        self._started_in: Cell | None = None
        _open.append(self)
        on_event("pre_run_cell", _stop_those_of_this_cell)
        on_event("post_run_cell", _stop_the_replaced)

    def take_checkpoint(self) -> None:
        """Stop any other context of this kernel that has the checkpoint open. It would otherwise fail, superseded."""
        mine = self._job.storage
        for other in _still_open():
            theirs = other._job.storage
            if other is not self and other._job.driver and mine and theirs and mine.url == theirs.url:
                other._stop("that had this checkpoint open")

    def start(self, standby: bool) -> None:
        """Start the job, with its output going to its card, and show that."""
        if self._started_in is None:
            self._tail.attach()
            self._job.observers.append(self)
        self._started_in = current_cell()
        self._job.start(standby)
        self.show_card()

    def show_card(self) -> None:
        """Display the card, unless this cell has already."""
        if self._shown_in != (cell := current_cell()):
            self._shown_in = cell
            show_live(self._job, self._card)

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
        job, output = watch.summary(), str(self._tail)
        plain = [f"{job['name']}: {job['status']}. {self._job.totals}", job["failure"], output]
        return Picture(
            {"text/plain": "\n".join(filter(None, plain)), "text/html": html.standalone("card", job, output)}
        )

    def _owns_thread(self) -> bool:
        job, task = self._job, running.get()
        if not (job.started and job.driver):
            return job.started and job.driving
        return job.driving or bool(task and task.in_batch and task.in_batch.job == job.driver.writer.job)

    def _stop(self, which: str) -> None:
        if self._job.started:
            log.info("stopping the job %s", which)
        self._context.stop(stopSparkContext=False)


_open: list[InNotebook] = []


def show_live(job: Job, draw: Callable[[], Picture], version: Callable[[], object] = object) -> None:
    """Display something that follows a job until it ends. By default it is drawn anew each time, as if changed."""
    Live(draw, version, job.ended.is_set, lambda: job.started and not job.ended.is_set()).show()


def stream_html(job: Job, node: Node, title: str, columns: Sequence[tuple[str, str]] = ()) -> str:
    """A stream's columns, and the stages that compute it."""
    graph = Graph([node])
    stages = outline(graph, claim(graph, None).names, job.engine, job.settings)
    return html.standalone("stream", title, columns, masked([stage._asdict() for stage in stages]))


def _still_open() -> list[InNotebook]:
    for ended in [each for each in _open if each._job.ended.is_set()]:
        ended._tail.detach()
        with contextlib.suppress(ValueError):
            _open.remove(ended)
    return list(_open)


def _stop_those_of_this_cell(info: object) -> None:
    """Before the cell's code runs, since that may clear the folders that the job is using."""
    for each in _still_open():
        if each._made_in.is_rerun_by(current_cell()):
            each._stop("that this cell made before")


def _stop_the_replaced(result: object) -> None:
    """Where cells have no ids, an edited cell is known by putting another context in the same variable."""
    variables = {name: value for name, value in list(kernel_shell().user_ns.items()) if not name.startswith("_")}
    for each in (each for each in _still_open() if each._made_in.id is None):
        names = {name for name, value in variables.items() if value is each._context}
        if not names and any(isinstance(variables.get(name), type(each._context)) for name in each._names):
            each._stop(f"that {min(each._names)} held before")
        each._names = names
