"""Replays the batches that a checkpoint retains, under the code that has built a job.

An ordinary driver runs them on a copy of the state before the first. It is given the old plans, under the names that
the steps have now, and stand-ins for the sources and sinks. The real checkpoint is only read.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Collection, Generator

from dstream.checkpoint.records import Commit
from dstream.checkpoint.writer import Writer
from dstream.core import codes
from dstream.core.durations import format_us
from dstream.core.errors import InputError, StateMismatch
from dstream.core.launch import LaunchOptions
from dstream.core.messages import log
from dstream.core.progress import Progress
from dstream.core.settings import Retention
from dstream.core.storage import Storage
from dstream.core.task import BatchInfo
from dstream.driver.driver import Driver
from dstream.driver.job import Job
from dstream.driver.startup import SharedStorageCheck
from dstream.graph.batch import Batch
from dstream.graph.contracts import EngineSink
from dstream.graph.graph import Graph
from dstream.graph.names import claim
from dstream.graph.nodes import Node
from dstream.graph.sink import Callback, SinkNode
from dstream.graph.source import SourceNode
from dstream.history.past import PastBatch
from dstream.history.retained import Retained, first_replayable
from dstream.history.savepoint import Copy, is_within, require_unused, without_receipts
from dstream.history.stand_ins import CALLBACK, CHECKPOINT, PastSource, Recorder, replayed, with_recorders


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
                plan = past.replanned(self._draft(driver, past), resets, self._resets, last_plan)
                try:
                    driver.rerun(plan)
                except InputError as error:  # The ways for a job to go on without that input are none for a replay.
                    cause = str(error).partition("\n")[0]
                    raise InputError(
                        f"batch {number}: {cause}", "A replay needs its input as it was.", code=error.code
                    ) from None
                assert driver.commit is not None
                yield past, driver.commit, driver.names

    def _stand_ins(self, node: Node, callbacks: bool) -> list[Node]:
        if isinstance(node, Callback):
            recorder = Recorder(node.label.partition("(")[0], CALLBACK, self.into, self.folders)
            return [SinkNode(node.label, node.parents[0], recorder), *([node] if callbacks else [])]
        if isinstance(node, SinkNode):  # In place, since other steps may know the node.
            self.real_sinks[node], node.origin = node.sink, replayed(node.sink.origin)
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
            raise StateMismatch(
                cause, "In a replay, --reset leaves the job's own checkpoint as it is.", code=error.code
            ) from None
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

    def _draft(self, driver: Driver, past: PastBatch) -> Batch:
        info = BatchInfo(driver.writer.job, past.plan.batch, past.plan.time_ms, self.storage, driver.settings)
        return Batch(info, past.plan, driver.engine, driver.names, driver.values, self._graph.required_columns)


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
