"""What may change when a job resumes from a commit: the plan that an earlier run left, and the job's sinks.

A batch departs from its plan only by the user's `--reset` and `--replan`.
The plan's file stays as it is. The commit lists the inputs that were dropped, and the rejected rows keep them for good.

A start is refused if it would leave a gap in a sink's output, as when two jobs take turns on one checkpoint.
Input that has been read is not read again, so a sink never gets the batches that ran without it. Sinks are known by
their destinations. A commit's `sinks` has the batch at which those last `changed`, and for each one that is `gone`,
the first batch that it missed. A job with no sink is known by its `script` and its `callbacks`.
"""

import contextlib
import dataclasses
import json
import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from dstream.checkpoint.log import PUBLISHED, Log, entry
from dstream.checkpoint.records import Commit, Json, Plan
from dstream.core import codes
from dstream.core.errors import CheckpointError, StateMismatch
from dstream.core.launch import LaunchOptions
from dstream.core.messages import log
from dstream.core.storage import Storage
from dstream.core.task import FILES
from dstream.graph.batch import Batch
from dstream.graph.graph import Graph
from dstream.graph.names import Claims, claim
from dstream.graph.rejects import reject
from dstream.graph.sink import Callback, SinkNode

_UNCHANGED: Json = {"changed": -1, "gone": {}}
_REPLAYED = {**_UNCHANGED, "replayed": True}
"""A replay's sinks are stand-ins, so any job may go on from its checkpoint."""


def resume(
    graph: Graph,
    storage: Storage,
    commit: Commit | None,
    plan: Plan | None,
    resets: Collection[str],
    replans: Collection[tuple[str, int]],
) -> tuple[Claims, Plan | None, dict[str, Json]]:
    """The saved state that each step takes, the plan to run after `commit`, and the inputs dropped from it."""
    following, planned_resets = commit.batch + 1 if commit else 0, plan.resets if plan else []
    resets = [name for name in resets if name not in planned_resets]
    claims = claim(graph, commit, [*planned_resets, *resets])
    for name, sink in claims.dropped_sinks.items():
        if sink.value and not storage.exists(entry(PUBLISHED, following - 1)):
            raise codes.SINK_CHANGED(
                f'sink "{name}" is gone or moved, but may not have written batch {following - 1} to {sink.origins[0]}.',
                f"Run the job once more with it, and stop gracefully. "
                f"To give up that output: --reset {shlex.quote(name)}",
            )
    if plan is None:
        return claims, None, {}
    replanned = [name for name, batch in replans if batch == following]
    dropped = {
        name: {**planned, "replanned": name in replanned}
        for name, planned in plan.inputs.items()
        if name in resets or name in replanned  # What was planned for a reset step followed from its state.
    }
    inputs = {name: planned for name, planned in plan.inputs.items() if name not in dropped}
    watermarks = {name: mark for name, mark in plan.watermarks.items() if name not in resets}
    return claims, dataclasses.replace(plan, inputs=inputs, watermarks=watermarks), dropped


def check_replans(replans: Collection[tuple[str, int]], next_batch: int, dropped: Collection[str]) -> None:
    """An option that names its batch does no harm if it is left in a service's command line."""
    for name, batch in replans:
        if batch < next_batch:
            log.info("--replan %s:%d has no effect, as that batch is committed", name, batch)
        elif batch > next_batch or name not in dropped:
            raise codes.STEP_NOT_FOUND(
                f"cannot replan {name!r}: no input of that name is planned for batch {batch}.",
                f"The job goes on from batch {next_batch}. Copy the option from the error that stopped it.",
            )


def record_dropped(batch: Batch, dropped: Mapping[str, Json]) -> dict[str, list[Any]]:
    """Stage a rejected row for each input that was replanned. Returns the notes on those files, by reason."""
    if not (replanned := {name: planned for name, planned in dropped.items() if planned["replanned"]}):
        return {}
    task, details = batch.task(), [f'batch {batch.plan.batch} ran without this range of "{name}"' for name in replanned]
    origins, ranges = zip(*((each["origin"], json.dumps(each["range"])) for each in replanned.values()), strict=True)
    reject(task, "replanned", list(origins), details, list(ranges))
    return {reason: [file] for _, reason, file in task.notes}


def replan_advice(plan: Plan, error: Exception) -> str:
    """A further line for an error that a planned batch cannot get past. Giving up input repairs no file of state."""
    of_content = (codes.SCHEMA_MISMATCH, codes.HISTORY_MISSING, codes.MALFORMED_RECORD, codes.UNSUPPORTED_CHANGE)
    if getattr(error, "code", None) in [code.name for code in of_content]:
        return ""  # A new plan would take the same input.
    names = list(plan.inputs)
    if isinstance(error, CheckpointError):
        files = re.findall(rf"{FILES}/[\w-]+", str(error))
        names = [name for name in names if any(file in json.dumps(plan.inputs[name]) for file in files)]
    options = " or ".join(f"--replan {shlex.quote(f'{name}:{plan.batch}')}" for name in names)
    return options and f"\n  If planned input is gone for good, go on with what is left of it: {options}"


def check_saved_sinks(graph: Graph, saved: Log, launch: LaunchOptions) -> None:
    """`check_sinks` against the newest commit, before anything is written to the checkpoint."""
    if commit := saved.newest():
        resets = [*launch.resets]
        with contextlib.suppress(FileNotFoundError):
            resets += saved.plan(commit.batch + 1).resets
        check_sinks(graph, commit, resets, launch)


def check_sinks(graph: Graph, commit: Commit | None, resets: Collection[str], launch: LaunchOptions) -> None:
    """The user confirms with a batch's number, which covers one change and so may be left in the script."""
    if commit is None or launch.replaying:
        return
    following, history, accepted_at = commit.batch + 1, commit.sinks or _UNCHANGED, launch.accept_sink_change
    if accepted_at is not None and history["changed"] < accepted_at <= following:
        return
    now, then = _destinations(graph), _saved(commit)
    confirm = f"pass acceptSinkChangeAt={following} to StreamingContext, or run with --accept-sink-change {following}"
    lost = sorted({origin for name, origin in then.items() if name not in resets})
    if lost and now.isdisjoint(then.values()) and not commit.author:  # A savepoint is there to begin another job.
        raise codes.SINK_CHANGED(
            f"this job keeps none of the checkpoint's sinks: up to batch {commit.batch} it wrote to "
            f"{' and '.join(lost)}, which would miss the input that this run takes."
            f"{_incompatibility(graph, commit, resets)}",
            f"If this is another job, give it a checkpoint of its own. If its output has moved on purpose, {confirm}",
        )
    if not commit.author and _is_another_job(graph, history):
        raise codes.SINK_CHANGED(
            f"this job keeps none of the checkpoint's outputs: up to batch {commit.batch}, {history['script'][0]} ran "
            f"{' and '.join(history['callbacks'])}, which would miss the input that this run takes.",
            f"If this is another job, give it a checkpoint of its own. If it is the same job, {confirm}",
        )
    for origin in sorted(now & set(history["gone"])):
        first = history["gone"][origin]
        missed = f"batch {first}" if first == commit.batch else f"batches {first} to {commit.batch}"
        raise codes.SINK_CHANGED(
            f"the sink {origin} has missed {missed}, which ran without it. That input will not be read again.",
            f"For whole output, give this job a new checkpoint and a new destination. To go on with the gap, {confirm}",
        )


def sink_history(graph: Graph, previous: Commit | None, launch: LaunchOptions) -> Json:
    """What the commit after `previous` saves as `sinks`."""
    if launch.replaying:
        return _REPLAYED
    now, callbacks = _destinations(graph), _callbacks(graph)
    job = {"script": graph.script, "callbacks": callbacks} if graph.script and callbacks and not now else {}
    if previous is None:
        return {**_UNCHANGED, **job} if job else None
    then, history, batch = set(_saved(previous).values()), previous.sinks or _UNCHANGED, previous.batch + 1
    if now == then and all(history.get(key) == job.get(key) for key in ("script", "callbacks")):
        return previous.sinks
    gone = history["gone"] | dict.fromkeys(sorted(then), batch)
    return {"changed": batch, "gone": {origin: first for origin, first in gone.items() if origin not in now}, **job}


def _is_another_job(graph: Graph, history: Json) -> bool:
    """No callback is left, and neither an edit of the script nor a new name for it explains that."""
    if not graph.script or "script" not in history or set(history["callbacks"]) & set(_callbacks(graph)):
        return False
    (name, checksum), (old_name, old_checksum) = graph.script, history["script"]
    if name != old_name:
        return checksum != old_checksum
    return checksum == old_checksum and all(f" at {name}:" in label for label in history["callbacks"])


def _callbacks(graph: Graph) -> list[str]:
    """Each label has the function's name, file and line. Printing loses nothing by missing a batch."""
    return sorted({node.label for node in graph.of_kind(Callback) if node.label.startswith("foreach")})


def _incompatibility(graph: Graph, commit: Commit, resets: Collection[str]) -> str:
    """A further sign that it is another job. Its remedy, a reset, would harm the job that owns the checkpoint."""
    try:
        claim(graph, commit, resets)
    except StateMismatch as error:
        return f" Also, {str(error).splitlines()[0]}"
    return ""


def _destinations(graph: Graph) -> set[str]:
    return {node.origin for node in graph.of_kind(SinkNode) if node.origin}


def _saved(commit: Commit) -> dict[str, str]:
    steps = {} if commit.sinks == _REPLAYED else commit.steps
    return {name: step.origins[0] for name, step in steps.items() if step.role == "sink"}
