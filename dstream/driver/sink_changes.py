"""Refuses a start that would leave a gap in a sink's output, as when two jobs take turns on one checkpoint.

Input that has been read is not read again, so a sink never gets the batches that ran without it. Sinks are known by
their destinations. A commit's `sinks` has the batch at which those last `changed`, and for each one that is `gone`,
the first batch that it missed. A job with no sink is known by its `script` and its `callbacks`.
"""

import contextlib
from collections.abc import Collection

from dstream.checkpoint.log import Log
from dstream.checkpoint.records import Commit, Json
from dstream.core import codes
from dstream.core.errors import StateMismatch
from dstream.core.launch import LaunchOptions
from dstream.graph.graph import Graph
from dstream.graph.names import claim
from dstream.graph.sink import Callback, SinkNode

_REPLAYED = {"changed": -1, "gone": {}, "replayed": True}
"""A replay's sinks are stand-ins, so any job may go on from its checkpoint."""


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
    following, history, accepted_at = commit.batch + 1, _history(commit), launch.accept_sink_change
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
        return {"changed": -1, "gone": {}, **job} if job else None
    then, history, batch = set(_saved(previous).values()), _history(previous), previous.batch + 1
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


def _history(commit: Commit) -> Json:
    return commit.sinks or {"changed": -1, "gone": {}}


def _destinations(graph: Graph) -> set[str]:
    return {node.origin for node in graph.of_kind(SinkNode) if node.origin}


def _saved(commit: Commit) -> dict[str, str]:
    steps = {} if commit.sinks == _REPLAYED else commit.steps
    return {name: step.origins[0] for name, step in steps.items() if step.role == "sink"}
