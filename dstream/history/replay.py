"""Replays the batches that a checkpoint retains, under the code that has built a job.

An ordinary driver runs them on a copy of the state before the first. It is given the old plans, under the names that
the steps have now, and stand-ins, so that no source or sink touches anything outside. The real checkpoint is only read.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Collection, Generator
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Commit, Json, Plan
from dstream.checkpoint.writer import Writer
from dstream.connectors.files.sink.formats import Parquet
from dstream.connectors.files.sink.recall import read_back, read_lines
from dstream.core import codes
from dstream.core.durations import format_us
from dstream.core.errors import InputError, JobError, StateMismatch
from dstream.core.launch import LaunchOptions
from dstream.core.messages import log
from dstream.core.progress import Progress
from dstream.core.settings import Retention
from dstream.core.storage import Storage
from dstream.core.task import BatchInfo, Task
from dstream.driver.driver import Driver
from dstream.driver.job import Job
from dstream.driver.startup import SharedStorageCheck
from dstream.execution.dataset import Dataset
from dstream.expr.database import query, quote
from dstream.graph.batch import Batch
from dstream.graph.contracts import EngineSink, EngineSource, Request, RequiredColumns, Slice
from dstream.graph.event_time import EventTime
from dstream.graph.graph import Graph
from dstream.graph.names import claim, counterparts
from dstream.graph.nodes import Node
from dstream.graph.row_fingerprints import output_of
from dstream.graph.sink import Callback, SinkNode
from dstream.graph.source import SourceNode
from dstream.history.rejected import folder_name
from dstream.history.retained import Retained, files_in, first_replayable, is_within, require_unused
from dstream.history.savepoint import Copy, without_receipts
from dstream.operators.join.nodes import LookupNode

CHECKPOINT = "checkpoint"
"""The replay's own, beside the folders of its sinks."""

_READ_ONLY = (
    *("default_name", "origin", "schema", "passive"),
    *("signature", "incompatibility", "source_partitions", "files", "describe"),
)
_REPLAY_OF = "a replay of "
CALLBACK = f"{_REPLAY_OF}a callback"
"""The origin of a sink that records what a callback would be given."""


class PastSource(EngineSource):
    """Reads the ranges of old plans. It is never opened or advanced: its `position` is what the old commit has.

    Only a passive source that has no usable past, such as a table whose loader is new, is asked to plan.
    """

    def __init__(self, real: EngineSource) -> None:
        self._real = real
        for name in _READ_ONLY:
            setattr(self, name, getattr(real, name))
        self.position: Json = None

    def __getattr__(self, name: str) -> Any:
        """What a kind of source adds to the contract for its own node."""
        return getattr(vars(self).get("_real"), name)

    def plan(self, position: Json, request: Request) -> Slice | None:
        return self._real.plan(position, request) if self.passive else None

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        return self._real.read(range, columns, num_partitions)

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return self._real.advance(position, range, task) if self.passive and self.position is None else self.position


class Recorder(EngineSink):
    """Writes `<sink>/batch-<number>-<partition>`: Parquet for tables, and a line for each Python row.

    A receipt is `[partition, staged file]`. Its origin is not the real sink's, so no job can ever hand it to that sink.
    """

    folder: str

    def __init__(self, default_name: str, origin: str, into: Storage, folders: dict[str, str]) -> None:
        self.default_name, self.origin, self._into, self._folders = default_name, origin, into, folders

    def attach(self, name: str, checkpoint: Storage) -> None:
        folder = folder_name(name)
        while folder == CHECKPOINT or self._folders.setdefault(folder.lower(), name) != name:
            folder += "-2"
        self.folder = folder

    def stage(self, rows: Any, task: Task) -> Json:
        if isinstance(rows, pa.Table):
            return [task.partition, task.write("parquet", memoryview(_parquet(output_of(rows))))]
        lines = (row if isinstance(row, bytes) else str(row).encode(errors="backslashreplace") for row in rows)
        return [task.partition, task.write("txt", b"\n".join([*lines, b""]))]

    def publish(self, job: str, batch: int, receipts: list[Json]) -> None:
        staged = (f"{CHECKPOINT}/{name}" for _, name in receipts)
        self._into.publish(zip(staged, self._names(batch, receipts), strict=True))

    def recall(self, batch: int, receipts: list[Json]) -> Any:
        names = self._names(batch, receipts)
        is_text = names[0].endswith(".txt")
        return read_lines(self._into, names) if is_text else read_back(self._into, names, pa.schema([]))

    def _names(self, batch: int, receipts: list[Json]) -> list[str]:
        return [f"{self.folder}/batch-{batch:010}-{at:05}.{name.rpartition('.')[2]}" for at, name in receipts]


def with_recorders(commit: Commit) -> Commit:
    """A commit in which the stand-ins recognise the real sinks as themselves."""
    sinks = {name: step for name, step in commit.steps.items() if step.role == "sink"}
    renamed = {name: dataclasses.replace(step, origins=[_REPLAY_OF + step.origins[0]]) for name, step in sinks.items()}
    return dataclasses.replace(commit, steps={**commit.steps, **renamed})


def _parquet(rows: pa.Table) -> pa.Buffer:
    """A column that Parquet cannot hold, such as an interval, is written as text."""
    for at, field in enumerate(rows.schema):
        try:
            Parquet(pa.schema([field]))
        except JobError:
            rows = rows.set_column(at, field.name, query(f"SELECT {quote(field.name)}::varchar FROM t", t=rows)[0])
    return Parquet(pa.schema([])).encode(rows)


class PastBatch:
    """A committed batch in the terms of a job that may have been edited since.

    `was` has the name under which the batch knew each node, and `inputs` the entry of each source that had one.
    """

    def __init__(self, live: Retained, number: int, graph: Graph) -> None:
        with live.reading(number):
            self.commit, self.plan = with_recorders(live.log.commit(number)), live.log.plan(number)
        self._graph, self.was = graph, counterparts(graph, self.commit)
        # One sink that has gone and one that has come count as the same, as when a careful user names another path.
        come = [node for node in graph.of_kind(SinkNode) if node not in self.was and node.origin != CALLBACK]
        sinks = (name for name, step in self.commit.steps.items() if step.role == "sink")
        if len(come) == len(gone := [name for name in sinks if name not in self.was.values()]) == 1:
            self.was[come[0]] = gone[0]
        self.inputs = {node: entry for node in graph.of_kind(SourceNode) if (entry := self._input(node))}

    @property
    def files(self) -> set[str]:
        """The checkpoint files that its input needs, and the positions after it."""
        positions = (self.commit.steps[self.was[node]].files for node in self.inputs)
        return files_in(list(self.inputs.values())).union(*positions)

    def position(self, node: SourceNode) -> Json:
        """Where a source stood after the batch; `None` if it had no input."""
        return self.commit.steps[self.was[node]].value if node in self.inputs else None

    def require_readers(self, given_up: Collection[str]) -> None:
        """Without this, a job that is run from another directory would replay nothing, and not say so."""
        read = {self.was[node] for node in self.inputs}
        for name, entry in self.plan.inputs.items():
            step = self.commit.steps.get(name)
            if step and not step.disposable and name not in (*read, *given_up, *self.commit.dropped):
                raise codes.INCOMPATIBLE_STATE(
                    f"batch {self.plan.batch} read {entry['origin']}, which this job does not read.",
                    "Replay with the arguments and from the directory that the job ran with. "
                    f"To leave that input out: --reset {name}",
                )

    def replanned(self, draft: Batch, resets: list[str], anew: Collection[str], before: Plan | None) -> Plan:
        """Its plan under the names in `draft`. A watermark that it lacks, or that is in `anew`, is worked out now."""
        backlogs = {entry["origin"] for entry in (before.inputs.values() if before else ()) if entry["backlog"]}
        slices = {
            node: Slice(entry["range"], continues=entry["origin"] in backlogs) for node, entry in self.inputs.items()
        }
        marks, flushing = {}, self.plan.flush and not self.plan.finish
        for clock in self._graph.of_kind(EventTime):
            name = self.was.get(clock)
            if name is None or name in anew:
                marks[draft.names[clock]] = clock.mark(draft, slices, self.plan.time_ms, flushing=flushing)
            else:  # As it was used, which a reset can make another than was planned.
                marks[draft.names[clock]] = self.commit.steps[name].value["watermark"]
        inputs = {draft.names[node]: entry for node, entry in self.inputs.items()}
        return dataclasses.replace(self.plan, inputs=inputs, watermarks=marks, resets=resets)

    def _input(self, node: SourceNode) -> Json:
        if (name := self.was.get(node)) is None:
            return None
        step = self.commit.steps[name]
        if isinstance(node, LookupNode):  # Its snapshot may be older than the plan, or have been loaded after it.
            fits = step.value and not node.incompatibility(step.signature)
            return {"origin": node.origin, "range": step.value, "size": 0, "backlog": 0} if fits else None
        entry = self.plan.inputs.get(name)
        return entry if entry and entry["origin"] == node.origin and name not in self.commit.dropped else None


class Replay:
    """Making one takes the job's graph over, so the job itself must never run afterwards.

    Steps in `resets` start afresh. A source among them keeps its old input, and a watermark is worked out anew.
    """

    def __init__(
        self, job: Job, live: Retained, into: str, *, callbacks: bool = False, resets: Collection[str] = ()
    ) -> None:
        self._job, self._live, self._resets = job, live, resets
        self.into, self.storage = Storage(into), Storage(f"{into.rstrip('/')}/{CHECKPOINT}")
        self.real_sinks: dict[SinkNode, EngineSink] = {}
        self.folders: dict[str, str] = {}
        self._graph = Graph([stand_in for node in job.outputs for stand_in in self._stand_ins(node, callbacks)])
        self._sources = {node: PastSource(node.source) for node in self._graph.of_kind(SourceNode)}
        for node, stand_in in self._sources.items():
            node.source = stand_in
        for origin in [*(s.origin for s in self._sources.values()), *(s.origin for s in self.real_sinks.values())]:
            if is_within(self.into.url, origin):
                raise codes.OUTPUT_EXISTS(f"{self.into.url} is inside {origin}, which the job uses.", "Choose another.")
        require_unused(self.into, live.storage)

    def run(self, numbers: range) -> Generator[tuple[PastBatch, Commit, dict[Node, str]], None, None]:
        """Each batch as it was committed, and as it has just been replayed, with the name of each step."""
        past, before = PastBatch(self._live, numbers[0], self._graph), None
        if numbers[0]:
            with self._live.reading(numbers[0] - 1):
                before = with_recorders(self._live.log.commit(numbers[0] - 1))
        resets = sorted(name for name in {*self._resets, *past.commit.resets} if before and name in before.steps)
        self._check(past, before, resets)
        copy = Copy(self._live, self.storage)
        with copy.undone_on_error(), self._live.reading(max(numbers[0] - 1, 0)):
            copy.add(before.files if before else ())
            copy.complete(before and without_receipts(before))
        with contextlib.ExitStack() as stack:
            driver, last_plan = self._start(stack, resets), self._live.plan(numbers[0] - 1) if before else None
            for number in numbers:
                if number > past.plan.batch:
                    was, last_plan, past = past.was, past.plan, PastBatch(self._live, number, self._graph)
                    resets = sorted(driver.names[node] for node, name in was.items() if name in past.commit.resets)
                    past.require_readers(self._resets)
                with self._live.reading(number):
                    copy.add(past.files)
                driver.cleaner.copied = past.files
                for node, stand_in in self._sources.items():
                    stand_in.position = past.position(node)
                info = BatchInfo(driver.writer.job, number, past.plan.time_ms, self.storage, driver.settings)
                draft = Batch(info, past.plan, driver.engine, driver.names, driver.values, self._graph.required_columns)
                plan = past.replanned(draft, resets, self._resets, last_plan)
                try:
                    driver.rerun(plan)
                except InputError as error:  # The ways for a job to go on without that input are none for a replay.
                    cause = f"batch {number}: {str(error).splitlines()[0]}"
                    raise InputError(cause, "A replay needs its input as it was.", code=error.code) from None
                assert driver.commit is not None
                yield past, driver.commit, driver.names

    def _stand_ins(self, node: Node, callbacks: bool) -> list[Node]:
        if isinstance(node, Callback):
            recorder = Recorder(node.label.partition("(")[0], CALLBACK, self.into, self.folders)
            return [SinkNode(node.label, node.parents[0], recorder), *([node] if callbacks else [])]
        if isinstance(node, SinkNode):  # In place, since other steps may know the node.
            self.real_sinks[node], node.origin = node.sink, _REPLAY_OF + node.sink.origin
            node.sink = Recorder(node.default_name, node.origin, self.into, self.folders)
        return [node]

    def _check(self, past: PastBatch, before: Commit | None, resets: list[str]) -> None:
        """Before anything is written, so that the command can be corrected and given again."""
        known = sorted({*past.commit.steps, *(before.steps if before else ()), *_newest(self._live).steps})
        for name in (name for name in self._resets if name not in known):
            raise codes.STEP_NOT_FOUND(f"cannot reset {name!r}: no such step.", f"The steps are: {', '.join(known)}")
        past.require_readers(self._resets)
        try:
            names = claim(self._graph, before, resets).names
        except StateMismatch as error:
            cause = str(error).replace("dstream run JOB.py --reset", "--reset")
            remedy = "In a replay, --reset leaves the job's own checkpoint as it is."
            raise StateMismatch(cause, remedy, code=error.code) from None
        interval_ms = Progress.from_json(past.commit.progress).interval_ms
        if self._graph.ticks and interval_ms != self._job.interval_ms:
            raise codes.INVALID_DURATION(
                f"batch {past.plan.batch} was planned at an interval of {format_us(interval_ms * 1000)}, "
                "and a DStream job runs only at the ticks of its own.",
                "Replay with that batchDuration.",
            )
        for node, source in self._sources.items():
            if source.passive and node not in past.inputs:
                log.info('"%s" is new or has another loader, so it is loaded once, as it is now', names[node])
            elif node not in past.was:
                log.info('source "%s" was not in batch %d, so that has no input for it', names[node], past.plan.batch)

    def _start(self, stack: contextlib.ExitStack, resets: list[str]) -> Driver:
        job = self._job
        writer = Writer(self.storage, job.engine.executor.ids)
        check = stack.enter_context(contextlib.closing(SharedStorageCheck(job.engine.executor)))
        check.require_checkpoint(self.storage, writer.job, writer.epoch)
        settings = dataclasses.replace(job.settings, retain=Retention(batches=sys.maxsize))
        launch = LaunchOptions(resets=resets, replaying=True)
        driver = Driver(self._graph, job.engine, writer, settings, job.clock, job.interval_ms, launch)
        return stack.enter_context(contextlib.closing(driver))


def _newest(live: Retained) -> Commit:
    return live.newest() or live.commit()


def replayable(live: Retained, first: int, last: int | None) -> range:
    """The batches from `first` to `last`, by default the newest, if all of them can be run again."""
    newest = _newest(live)
    least, numbers = first_replayable(newest), range(first, (newest.batch if last is None else last) + 1)
    if not numbers or numbers[0] < least or numbers[-1] > newest.batch:
        able = f"batches {least} to {newest.batch}" if least <= newest.batch else "no batch"
        raise codes.BATCH_NOT_RETAINED(
            f"cannot replay from batch {first}{'' if last is None else f' to {last}'}: "
            f"the checkpoint at {live.storage.url} can replay {able}.",
            "A batch needs the state before it. The setting dstream.retain keeps more." if first < least else None,
        )
    return numbers
