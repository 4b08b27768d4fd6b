"""The life of one batch, and recovery. The steps are numbered as in `docs/checkpoints.md`.

All that the driver holds is derived from the newest commit. Whenever it cannot be sure that a batch went through to
the end, it forgets what it holds and reads the log again, exactly as a new driver would.
"""

import dataclasses
import threading
from collections import deque
from collections.abc import Collection, Sequence

from dstream.checkpoint.log import PUBLISHED, entry
from dstream.checkpoint.records import Commit, Json, Plan
from dstream.checkpoint.writer import Writer
from dstream.core.errors import BatchFailed, DivergedTask, DStreamError, JobError, StateMismatch, UserCodeError
from dstream.core.messages import count, log
from dstream.core.progress import Progress
from dstream.core.settings import Settings
from dstream.core.task import BatchInfo
from dstream.core.world import Clock
from dstream.dataset.engine import Engine
from dstream.driver.merges import Merges
from dstream.driver.planning import Call, Occasion, make_plan, with_passive_inputs
from dstream.driver.rate import Rate
from dstream.driver.running import Outcome, run_batch
from dstream.driver.timing import Timing
from dstream.graph.batch import Batch
from dstream.graph.event_time import EventTime
from dstream.graph.graph import Graph
from dstream.graph.names import claim, record
from dstream.graph.nodes import Node
from dstream.graph.observer import Observer
from dstream.graph.sink import SinkNode
from dstream.graph.source import SourceNode
from dstream.graph.stateful import Stateful, manifest_of

_FIRST_BACK_OFF_MS = 100
_MOST_WARNINGS = 10


class Driver:
    """Runs one job's batches, one at a time. Making one recovers the job; the caller decides when each batch is cut."""

    clean_every = 10
    """Cleaning lists folders, so it waits for this many batches."""

    names: dict[Node, str]
    values: dict[Node, Json]
    _plan: Plan | None

    def __init__(
        self,
        graph: Graph,
        engine: Engine,
        writer: Writer,
        settings: Settings,
        clock: Clock,
        interval_ms: int,
        observers: Sequence[Observer] = (),
        resets: Collection[str] = (),
    ) -> None:
        self.graph, self.engine, self.writer, self.settings, self.clock = graph, engine, writer, settings, clock
        self.observers, self.timing = observers, Timing(interval_ms, graph.ticks)
        self._rate, self._merges = Rate(settings, interval_ms), Merges(engine.executor)
        self._first_totals = engine.accumulators.totals()
        self.commit = writer.newest()
        self._resets, self._reset_at = resets, self.next_batch
        self._warned: deque[str] = deque(maxlen=1000)
        self._cleaned_at: int | None = None
        self._adopt(self.commit)
        for node in graph.of_kind(SinkNode):
            try:
                node.sink.open(writer.job, self.next_batch, resumed=node in self.values)
            except DStreamError:
                writer.check()  # The output that it did not expect may be a newer driver's.
                raise
        self._publish(self.commit)
        self._unsure = False
        for observer in observers:
            observer.opened(self.commit)

    @property
    def next_batch(self) -> int:
        """The number of the next batch."""
        return self.commit.batch + 1 if self.commit else 0

    @property
    def sealed(self) -> bool:
        """Whether the job has finished for good."""
        return self.commit is not None and self.commit.sealed

    @property
    def has_plan(self) -> bool:
        """Whether an earlier attempt has planned the next batch, which then runs as planned, whatever the call."""
        return self._plan is not None

    def run(self, call: Call) -> Progress | None:
        """Run one batch through publishing, if there is anything to do. A batch that keeps failing stops the job."""
        number, attempts = self.next_batch, self.settings.retries + 1
        for attempt in range(1, attempts + 1):
            try:
                if self._unsure:
                    self.recover()
                if self.commit and self.commit.batch >= number:  # The failure came after the commit.
                    return self._report(self.commit)
                return self._attempt(call)
            except Exception as error:
                self._check_quietly()  # A newer driver's cleaning can cause any error here.
                if isinstance(error, DStreamError) and not isinstance(error, UserCodeError | DivergedTask):
                    raise
                if attempt == attempts:
                    raise self._failure(number, attempts, error) from error
                log.warning("batch %d failed, and will be tried again: %s", number, _one_line(error))
                self.clock.wait(_FIRST_BACK_OFF_MS * 2 ** min(attempt - 1, 8), threading.Event())
        raise AssertionError("unreachable")

    def recover(self) -> None:
        """Forget everything, read the newest commit, and publish it."""
        self._merges.forget()
        self._adopt(self.writer.newest())
        self._publish(self.commit)
        self._unsure = False

    def close(self) -> None:
        """Let go of sources and merges. The checkpoint is whole whether or not this is called."""
        for node in self.graph.of_kind(SourceNode):
            node.source.close()
        self._merges.close()
        if self.commit and not self._unsure:
            self.writer.mark_published(self.commit.batch)

    def _attempt(self, call: Call) -> Progress | None:
        self._unsure, started_ms = True, self.clock.now_ms()
        # 1. Plan. After a crash from here on, the batch runs again with the same input.
        batch = self._planned(call, started_ms)
        if batch is None:
            self._unsure = False
            return None
        for observer in self.observers:
            observer.batch_started(batch.plan)
        # 2. Run, and 3. call back. A crash leaves files that nothing names.
        outcome = run_batch(self.graph, batch, self.observers)
        for warning in [text for text in outcome.warnings if text not in self._warned][:_MOST_WARNINGS]:
            self._warned.append(warning)
            log.warning("%s", warning)
        # 4. Commit. After a crash from here on, the batch has happened.
        commit = self._make_commit(batch, outcome, started_ms)
        if not self._create(commit):
            self.recover()
            return self._report(self.commit or commit)
        self.commit, self.values, self._plan = commit, outcome.values, None
        self.timing.passed(commit.time_ms, self.clock.now_ms())
        # 5. Publish. After a crash, recovery does the rest.
        self._publish(commit)
        self._merges.start(commit, batch.info)
        # 6. Clean. After a crash, a later batch does the rest.
        self.writer.storage.delete(outcome.scratch_files)
        if self._cleaned_at is None or commit.batch - self._cleaned_at >= self.clean_every or commit.sealed:
            self._clean(commit)
        self._unsure = False
        return self._report(commit)

    def _adopt(self, commit: Commit | None) -> None:
        following = commit.batch + 1 if commit else 0
        plan = self.writer.pending_plan(following)
        planned_resets = plan.resets if plan else []
        resets = [name for name in self._resets_for(following) if name not in planned_resets]
        claims = claim(self.graph, commit, [*planned_resets, *resets])
        for name, sink in claims.dropped_sinks.items():
            if sink.value and not self.writer.storage.exists(entry(PUBLISHED, following - 1)):
                raise StateMismatch(
                    f'sink "{name}" has gone or moved, but may owe batch {following - 1} to {sink.origins[0]}.',
                    f"Run the job once more with it, and stop gracefully. To give up that output: --reset {name}",
                )
        if plan and resets:  # What it planned for those steps followed from what is being dropped.
            inputs = {name: planned for name, planned in plan.inputs.items() if name not in resets}
            watermarks = {name: mark for name, mark in plan.watermarks.items() if name not in resets}
            plan = dataclasses.replace(plan, inputs=inputs, watermarks=watermarks)
        self.commit, self.names, self._plan = commit, claims.names, plan
        self.values = {node: saved.value for node, saved in claims.saved.items()}
        self.engine.accumulators.restore({**self._first_totals, **(commit.accumulators if commit else {})})
        if commit:
            self.timing.passed(commit.time_ms, commit.progress["started_ms"] + round(commit.progress["duration_ms"]))
        for node in self.graph.of_kind(SourceNode):
            node.source.open()

    def _resets_for(self, batch: int) -> list[str]:
        return list(self._resets) if batch == self._reset_at else []

    def _planned(self, call: Call, now_ms: int) -> Batch | None:
        if self._plan is None:
            interval_ms, tick_ms = self.timing.interval_ms, self.timing.next_tick(now_ms)
            zero_ms = self.commit.zero_ms // interval_ms * interval_ms if self.commit else tick_ms - interval_ms
            if self.sealed:
                call = Call(Occasion.BACKLOG, final=True)
            draft = self._batch(Plan(self.next_batch, tick_ms, zero_ms, resets=self._resets_for(self.next_batch)))
            batch = make_plan(self.graph, draft, call, self._rate.max_bytes, self.timing.next_instant(now_ms))
            if self.sealed and batch and batch.plan.inputs:
                raise JobError(
                    f"this job finished at batch {self.next_batch - 1}, but has new input: {self._describe(batch)}.",
                    "Its windows are closed for good. Give it a new checkpoint and output to run it again.",
                )
            if batch is None or self.sealed:
                if call.occasion is Occasion.TICK:
                    self.timing.passed(tick_ms, now_ms)
                return None
            self._plan = self.writer.create_plan(with_passive_inputs(self.graph, batch, self._rate.max_bytes))
            if self._plan.resets != batch.plan.resets:  # It is an older driver's, made just now.
                self._adopt(self.commit)
        assert self._plan is not None
        return self._batch(self._plan)

    def _batch(self, plan: Plan) -> Batch:
        info = BatchInfo(self.writer.job, plan.batch, plan.time_ms, self.writer.storage, self.settings)
        return Batch(info, plan, self.engine, self.names, self.values, self.graph.demands, self._merges.frozen())

    def _make_commit(self, batch: Batch, outcome: Outcome, started_ms: int) -> Commit:
        plan = batch.plan
        merges = [] if plan.finish else self._merges.before_commit(outcome.values, batch.info, self.commit)
        progress = Progress(
            plan.batch,
            plan.time_ms,
            started_ms,
            self.clock.now_ms() - started_ms,
            **outcome.counts,
            input_bytes=sum(planned["size"] for planned in plan.inputs.values()),
            backlog_bytes=sum(planned["backlog"] for planned in plan.inputs.values()),
            watermark_us=EventTime.least(plan),
            interval_ms=self.timing.interval_ms,
            state_bytes={
                self.names[node]: manifest_of(outcome.values[node]).size for node in self.graph.of_kind(Stateful)
            },
        )
        return Commit(
            batch=plan.batch,
            time_ms=plan.time_ms,
            zero_ms=plan.zero_ms,
            epoch=self.writer.epoch,
            oldest=self.writer.oldest_after(self.commit, plan, self.settings.retain),
            sealed=plan.finish,
            steps={name: record(self.graph, node, outcome.values[node]) for node, name in self.names.items()},
            accumulators=self.engine.accumulators.totals(),
            merges=merges,
            rejected_files=outcome.rejected_files,
            progress=vars(progress),
        )

    def _create(self, commit: Commit) -> bool:
        try:
            self.writer.create_commit(commit)
        except FileExistsError:  # By an older driver, or by a repeat of this very request.
            return False
        return True

    def _publish(self, commit: Commit | None) -> None:
        if commit:
            self.writer.publish_rejected(commit)
            for node in self.graph.of_kind(SinkNode):
                if receipts := self.values.get(node):
                    node.sink.publish(self.writer.job, commit.batch, receipts)

    def _clean(self, commit: Commit) -> None:
        self.writer.clean(commit)
        for node in self.graph.of_kind(SinkNode):
            node.sink.clean(self.writer.job, commit.batch)
        self._cleaned_at = commit.batch

    def _report(self, commit: Commit) -> Progress:
        progress = Progress.from_json(commit.progress)
        self._rate.observe(progress)
        for observer in self.observers:
            observer.batch_committed(progress)
        return progress

    def _check_quietly(self) -> None:
        try:
            self.writer.check()
        except OSError:
            log.debug("could not check for a newer driver", exc_info=True)

    def _describe(self, batch: Batch) -> str:
        planned = ((node, node.planned(batch)) for node in self.graph.of_kind(SourceNode))
        return "; ".join(node.source.describe(taken["range"]) for node, taken in planned if taken) or "none"

    def _failure(self, number: int, attempts: int, error: Exception) -> BatchFailed:
        given = f"Input: {self._describe(self._batch(self._plan))}. " if self._plan else ""
        return BatchFailed(
            f"batch {number} failed {count(attempts, 'time')}: {_one_line(error)}",
            f"{given}Nothing is lost: mend the cause and start the job again, and it goes on from this batch.",
        )


def _one_line(error: Exception) -> str:
    return str(error) if isinstance(error, DStreamError) else f"{type(error).__name__}: {error}"
