"""The life of one batch, and recovery. The steps are numbered as in `docs/checkpoints.md`.

All that the driver holds is derived from the newest commit. Whenever it cannot be sure that a batch went through to
the end, it forgets what it holds and reads the log again, exactly as a new driver would.
"""

import contextlib
import functools
import threading
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dstream.checkpoint.records import Commit, Json, Plan
from dstream.checkpoint.writer import Writer
from dstream.core import codes
from dstream.core.clock import Clock
from dstream.core.errors import (
    BatchFailed,
    CheckpointError,
    DStreamError,
    InputError,
    StorageRefused,
    Unavailable,
    blame,
    one_line,
)
from dstream.core.launch import LaunchOptions
from dstream.core.messages import count, log
from dstream.core.progress import Progress
from dstream.core.secrets import scrub_label
from dstream.core.settings import Settings
from dstream.core.task import Attempt, BatchInfo, Task
from dstream.driver.background import Background, Inline
from dstream.driver.backpressure import RateEstimator, task_memory
from dstream.driver.maintenance import Cleaner, Compactions
from dstream.driver.planning import BatchRequest, BatchTimes, Trigger, make_plan, with_passive_inputs
from dstream.driver.resume import check_replans, check_sinks, record_dropped, replan_advice, resume, sink_history
from dstream.driver.retry import RetryPolicy, as_outage
from dstream.execution.dataset import made_by
from dstream.execution.engine import Engine
from dstream.execution.exchange import SCRATCH
from dstream.execution.formats import ROWS, TABLES, materialize
from dstream.graph.batch import Batch
from dstream.graph.event_time import EventTime
from dstream.graph.graph import Graph
from dstream.graph.names import record
from dstream.graph.nodes import Node
from dstream.graph.observer import Observer
from dstream.graph.rejects import REJECTS, UNMATCHED, WARNINGS
from dstream.graph.sink import ROWS_OUT, Callback, SinkNode, digests
from dstream.graph.source import ROWS_IN, SourceNode
from dstream.graph.stateful import Stateful, manifest_of

_MOST_STAGES = 8
_MOST_WARNINGS = 10


@dataclass(frozen=True)
class Outcome:
    """What an attempt produced. `counts` are the fields of `Progress` that tasks report."""

    values: dict[Node, Json]
    rejected_files: list[str]
    scratch_files: list[str]
    warnings: list[str]
    counts: dict[str, Any]
    digests: dict[str, Json]


def run_batch(graph: Graph, batch: Batch, observers: Sequence[Observer], dropped: Mapping[str, Json]) -> Outcome:
    """Steps 2 and 3, which count only once committed. `dropped` are the inputs that the user took out of the plan."""
    rows_out: Counter[str] = Counter()
    with batch.engine.batch(batch.info) as scope:
        graph.set_watermarks(batch)
        rejects = replanned = record_dropped(batch, dropped)
        for phase in graph.phases:
            batch.forced.clear()
            batch.rejected.update(rejects)
            graph.build(batch, phase=phase)
            with contextlib.ExitStack() as stack:
                for node in graph.outputs:
                    if node in phase and node in batch.computed:
                        stack.enter_context(_reported(graph, batch, node, observers))
                # These compute all that the batch must, and bring back nothing but notes.
                drains = [d.map("", _drain_table if d.format is TABLES else _drain_rows, ROWS) for d in batch.forced]
                batch.engine.run([(drain, range(drain.num_partitions)) for drain in drains])
                for sink in (sink for sink in graph.of_kind(SinkNode) if sink in phase):
                    sink.pre_commit(batch, scope)
            for callback in graph.of_kind(Callback):
                if callback in phase and (dataset := batch.computed.get(callback.parents[0])) is not None:
                    with _reported(graph, batch, callback, observers), made_by(graph.nodes.index(callback)):
                        try:
                            rows_out[callback.label] += callback.fn(batch, dataset) or 0
                        except Exception as error:
                            blame(callback.label, error)
            rejects = scope.notes(REJECTS)
            rejects |= {reason: [*rejects.get(reason, ()), *files] for reason, files in replanned.items()}
    rejected_files = {reason: [name for name, _ in files] for reason, files in rejects.items()}
    for observer in observers:
        observer.batch_ran(scope.stage_times, rejected_files)
    rows_in, staged, unmatched = (
        {name: sum(counts) for name, counts in scope.notes(channel).items() if name}
        for channel in (ROWS_IN, ROWS_OUT, UNMATCHED)
    )
    slowest = Counter(scope.stage_ms()).most_common(_MOST_STAGES)
    return Outcome(
        values={node: node.save(batch, scope) for node in batch.names},
        rejected_files=[name for names in rejected_files.values() for name in names],
        scratch_files=scope.notes(SCRATCH).get(None, []),
        warnings=list(scope.notes(WARNINGS)),
        counts={
            "rows_in": rows_in,
            "rows_out": {**+rows_out, **staged},
            "rejected": {reason: sum(count for _, count in files) for reason, files in rejects.items()},
            "unmatched": unmatched,
            "stage_ms": {scrub_label(stage): round(ms, 1) for stage, ms in slowest},
        },
        digests=digests(scope),
    )


def _drain_table(task: Task, index: int, data: Any) -> list[Any]:
    materialize(data)
    return []


def _drain_rows(task: Task, index: int, data: Any) -> list[Any]:
    return []  # A held partition is computed by a task of its own, and a sink has done its work by now.


@contextlib.contextmanager
def _reported(graph: Graph, batch: Batch, node: Node, observers: Sequence[Observer]) -> Iterator[None]:
    event, failure = (batch.plan, graph.outputs.index(node), node.label), None
    for observer in observers:
        observer.output_started(*event)
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        for observer in observers:
            observer.output_ended(*event, failure)


class Driver:
    """Runs one job's batches, one at a time. Making one recovers the job; the caller decides when each batch is cut."""

    names: dict[Node, str]
    values: dict[Node, Json]
    _plan: Plan | None
    _is_retry: bool
    _dropped: dict[str, Json]

    def __init__(
        self,
        graph: Graph,
        engine: Engine,
        writer: Writer,
        settings: Settings,
        clock: Clock,
        interval_ms: int,
        launch: LaunchOptions,
        observers: Sequence[Observer] = (),
        retry_policy: RetryPolicy | None = None,
        background: Background | None = None,
    ) -> None:
        self.graph, self.engine, self.writer, self.settings, self.clock = graph, engine, writer, settings, clock
        self.observers, self.timing = observers, BatchTimes(interval_ms, graph.ticks)
        self._retry_policy = retry_policy or RetryPolicy(settings, clock, threading.Event())
        self._background = background or Inline()
        self._rate, self._compactions = RateEstimator(settings, interval_ms), Compactions(engine.executor)
        self.cleaner = Cleaner(writer, [node.sink for node in graph.of_kind(SinkNode)], self._background)
        self._first_totals = engine.accumulators.totals()
        self.commit, self._launch = writer.newest(), launch
        clock.resume(self.commit and self.commit.clock)
        self._reset_at = self.next_batch
        self._live_sources = () if launch.replaying else graph.of_kind(SourceNode)
        self._warned: deque[str] = deque(maxlen=1000)
        self._needs_recovery = True
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._open()
            on_failure.pop_all()
        for observer in observers:
            observer.opened(self.commit)

    @property
    def next_batch(self) -> int:
        return self.commit.batch + 1 if self.commit else 0

    @property
    def sealed(self) -> bool:
        """Whether the job has finished for good."""
        return self.commit is not None and self.commit.sealed

    @property
    def has_plan(self) -> bool:
        """Whether an earlier attempt has planned the next batch, which then runs as planned, whatever is requested."""
        return self._plan is not None

    def run(self, request: BatchRequest) -> Progress | None:
        """Run one batch through publishing, if there is anything to do. A batch that keeps failing stops the job."""
        number = self.next_batch
        attempt, failure = functools.partial(self._try, request, number), functools.partial(self._failure, number)
        return self._retry_policy.run(f"batch {number}", attempt, failure)

    def rerun(self, plan: Plan) -> None:
        """Run the next batch as another checkpoint has planned it."""
        self._plan = self.writer.create_plan(plan)
        if plan.resets:
            self._compactions.forget()
            self._adopt(self.commit)
        self.run(BatchRequest(Trigger.BACKLOG))

    def recover(self) -> None:
        """Forget everything, read the newest commit and publish it, and delete what failed attempts have left."""
        self._compactions.forget()
        self._adopt(self.writer.newest())
        self._publish(self.commit)
        self._abort()
        self._needs_recovery = False

    def close(self) -> None:
        """Close sources, sinks and compactions. The checkpoint is whole whether or not this is called."""
        with contextlib.ExitStack() as stack:
            for sink in self.graph.of_kind(SinkNode):
                stack.callback(sink.sink.close)
            for source in self.graph.of_kind(SourceNode):
                source.source.close()
            self._compactions.close()
            with contextlib.suppress(DStreamError):  # A later run meets whatever it was.
                self.cleaner.wait()
        if self.commit and not self._needs_recovery:
            with contextlib.suppress(Unavailable):
                self.writer.mark_published(self.commit.batch)

    def _open(self) -> None:
        self._adopt(self.commit)
        check_replans(self._launch.replans, self.next_batch, self._dropped)
        task = self._batch(Plan(self.next_batch, self.clock.now_ms(), 0)).task()
        for source in self._live_sources:
            source.source.attach(self.names[source])
            source.source.begin(self.values.get(source), task)
        is_savepoint = bool(self.commit and self.commit.author)
        for node in self.graph.of_kind(SinkNode):
            try:
                node.sink.attach(self.names[node], self.writer.storage)
                node.sink.fence_with(self.writer.check)
                node.sink.open(self.writer.job, self.next_batch, resumed=node in self.values and not is_savepoint)
            except DStreamError:
                self.writer.check()  # The output that it did not expect may be a newer driver's.
                raise
        self._publish(self.commit)
        if self._is_retry:
            self._abort()
        self._needs_recovery = False

    def _try(self, request: BatchRequest, number: int) -> Progress | None:
        try:
            if self.writer.is_superseded:  # An idle job would never find out otherwise.
                self.writer.check()
            if self._needs_recovery:
                self._retry_policy.doing = "recovering"
                self.recover()
            if self.commit and self.commit.batch >= number:  # The failure came after the commit.
                return self._report(self.commit)
            try:
                return self._attempt(request)
            except Exception:
                with contextlib.suppress(DStreamError):  # Recovery does it again, but the job may stop first.
                    self._abort()
                raise
        except Exception as error:
            if as_outage(error) is None:  # After an outage, recovery checks.
                with contextlib.suppress(Unavailable, StorageRefused):
                    self.writer.check()  # A newer driver's cleanup can cause any error here.
            if self._plan and isinstance(error, InputError | CheckpointError):
                error.args = (f"{error}{replan_advice(self._plan, error)}",)
            raise

    def _attempt(self, request: BatchRequest) -> Progress | None:
        self._needs_recovery, started_ms, retry_policy = True, self.clock.now_ms(), self._retry_policy
        # 1. Plan. After a crash from here on, the batch runs again with the same input.
        retry_policy.doing = "looking for input"
        batch = self._planned(request, started_ms)
        if batch is None:
            self._needs_recovery = False
            return None
        for observer in self.observers:
            observer.batch_started(batch.plan)
        # 2. Run, and 3. call back. A crash leaves files that nothing names.
        retry_policy.doing = "running its tasks and callbacks"
        outcome = run_batch(self.graph, batch, self.observers, self._dropped)
        for warning in [text for text in outcome.warnings if text not in self._warned][:_MOST_WARNINGS]:
            self._warned.append(warning)
            log.warning("%s", warning)
        # 4. Commit. After a crash from here on, the batch has happened.
        retry_policy.doing = "compacting state, or committing"
        draft = self._make_commit(batch, outcome, started_ms)
        try:
            commit = self.writer.create_commit(draft, self.commit, batch.task())
        except FileExistsError:  # By an older driver, or by a repeat of this very request.
            self.recover()
            return self._report(self.commit or draft)
        self.commit, self.values, self._plan, self._dropped = commit, outcome.values, None, {}
        retried, self._is_retry = batch.plan if self._is_retry else None, False
        self.timing.passed(commit.time_ms, self.clock.now_ms())
        # 5. Publish. After a crash, recovery does the rest.
        retry_policy.doing = "publishing"
        self._publish(commit)
        self._compactions.start(commit, batch.info)
        # 6. Clean. After a crash, a later batch does the rest.
        self.cleaner.after(commit, outcome.scratch_files, retried)
        self._needs_recovery = False
        return self._report(commit)

    def _adopt(self, commit: Commit | None) -> None:
        following = commit.batch + 1 if commit else 0
        plan = self.writer.pending_plan(following)
        storage, resets = self.writer.storage, self._resets_for(following)
        check_sinks(self.graph, commit, [*resets, *(plan.resets if plan else ())], self._launch)
        claims, plan, self._dropped = resume(self.graph, storage, commit, plan, resets, self._launch.replans)
        self.commit, self.names, self._plan, self._is_retry = commit, claims.names, plan, plan is not None
        self.values = {node: saved.value for node, saved in claims.saved.items()}
        self.engine.accumulators.restore({**self._first_totals, **(commit.accumulators if commit else {})})
        if commit:
            self.timing.passed(commit.time_ms, commit.progress["started_ms"] + round(commit.progress["duration_ms"]))
        for node in self.graph.of_kind(SourceNode):
            node.source.open()

    def _abort(self) -> None:
        self.cleaner.abort(self._batch(Plan(self.next_batch, 0, 0)).info, self.engine.executor)

    def _resets_for(self, batch: int) -> list[str]:
        return list(self._launch.resets) if batch == self._reset_at else []

    def _planned(self, request: BatchRequest, now_ms: int) -> Batch | None:
        memory_bytes = task_memory(self.engine.executor, self.settings.partitions)
        max_bytes = self._rate.cap(live=request.live, memory_bytes=memory_bytes)
        if self._plan is None:
            interval_ms, tick_ms = self.timing.interval_ms, self.timing.next_tick(now_ms)
            zero_ms = self.commit.zero_ms // interval_ms * interval_ms if self.commit else tick_ms - interval_ms
            if self.sealed:
                request = BatchRequest(Trigger.BACKLOG, final=True)
            resets, clock_ms = self._resets_for(self.next_batch), self.clock.machine_ms()
            draft = self._batch(Plan(self.next_batch, tick_ms, zero_ms, resets=resets, clock_ms=clock_ms))
            last_rows = self.commit.progress.get("rows_in", {}) if self.commit else {}
            batch = make_plan(self.graph, draft, request, max_bytes, self.timing.next_instant(now_ms), last_rows)
            if self.sealed and batch and batch.plan.inputs:
                raise codes.JOB_FINISHED(
                    f"this job finished at batch {self.next_batch - 1}, but has new input: {self._describe(batch)}.",
                    "Its windows are closed for good. Give it a new checkpoint and output to run it again.",
                )
            if batch is None or self.sealed:
                if request.trigger is Trigger.TICK:
                    self.timing.passed(tick_ms, now_ms)
                return None
            self._plan = self.writer.create_plan(with_passive_inputs(self.graph, batch, max_bytes))
            if self._plan.resets != batch.plan.resets:  # It is an older driver's, made just now.
                self._adopt(self.commit)
        assert self._plan is not None
        if self._dropped:  # A lookup table that was dropped is needed now.
            self._plan = with_passive_inputs(self.graph, self._batch(self._plan), max_bytes)
        return self._batch(self._plan)

    def _batch(self, plan: Plan) -> Batch:
        attempt = Attempt(self.writer.epoch, self._is_retry)
        info = BatchInfo(self.writer.job, plan.batch, plan.time_ms, self.writer.storage, self.settings, attempt)
        frozen = self._compactions.frozen()
        return Batch(info, plan, self.engine, self.names, self.values, self.graph.required_columns, frozen)

    def _make_commit(self, batch: Batch, outcome: Outcome, started_ms: int) -> Commit:
        plan = batch.plan
        merges = [] if plan.finish else self._compactions.before_commit(outcome.values, batch.info, self.commit)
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
            state_bytes={self.names[n]: manifest_of(outcome.values[n]).size for n in self.graph.of_kind(Stateful)},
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
            dropped=sorted(self._dropped),
            digests=outcome.digests,
            resets=sorted({*plan.resets, *self._resets_for(plan.batch)}),
            clock=self.clock.save(),
            sinks=sink_history(self.graph, self.commit, self._launch),
        )

    def _publish(self, commit: Commit | None) -> None:
        if commit:
            publish(self.graph, self.writer, commit, self.values, self._background)
            for source in self._live_sources:
                if self.values.get(source) is not None:
                    source.source.committed(self.values[source])

    def _report(self, commit: Commit) -> Progress:
        progress = Progress.from_json(commit.progress)
        self._rate.observe(progress)
        for observer in self.observers:
            observer.batch_committed(progress)
        return progress

    def _describe(self, batch: Batch) -> str:
        planned = ((node, node.planned(batch)) for node in self.graph.of_kind(SourceNode))
        return "; ".join(node.source.describe(taken["range"]) for node, taken in planned if taken) or "none"

    def _failure(self, number: int, attempts: int, error: Exception) -> BatchFailed:
        given = f"Input: {self._describe(self._batch(self._plan))}. " if self._plan else ""
        return codes.BATCH_FAILED(
            f"batch {number} failed {count(attempts, 'time')}: {one_line(error)}",
            f"{given}{self._retry_policy.advice}",
        )


def publish(graph: Graph, writer: Writer, commit: Commit, values: Mapping[Node, Json], background: Background) -> None:
    """Make a commit's output visible. Any driver may do it again, at any time.

    Where each request is a round trip, sinks publish at once. None is still at work when this returns or fails.
    """
    steps = [functools.partial(writer.publish_rejected, commit)] if commit.rejected_files else []
    for sink in graph.of_kind(SinkNode):
        if receipts := values.get(sink):
            steps.append(functools.partial(sink.sink.publish, commit.author or writer.job, commit.batch, receipts))
    if writer.storage.local or len(steps) == 1:
        for step in steps:
            step()
    else:
        errors = []
        for work in [background.submit(step) for step in steps]:
            try:
                work.result()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
