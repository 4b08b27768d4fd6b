"""The only ways in which a batch departs from a plan that an earlier run left: the user's `--reset` and `--replan`.

The plan's file stays as it is. The commit lists the inputs that were dropped, and the rejected rows keep them for good.
"""

import dataclasses
import json
import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from dstream.checkpoint.log import PUBLISHED, entry
from dstream.checkpoint.records import Commit, Json, Plan
from dstream.core import codes
from dstream.core.errors import CheckpointError
from dstream.core.messages import log
from dstream.core.storage import Storage
from dstream.core.task import FILES
from dstream.graph.batch import Batch
from dstream.graph.graph import Graph
from dstream.graph.names import Claims, claim
from dstream.graph.rejects import reject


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
    if getattr(error, "code", None) == codes.SCHEMA_MISMATCH.name:  # The input is there, and needs another option.
        return ""
    names = list(plan.inputs)
    if isinstance(error, CheckpointError):
        files = re.findall(rf"{FILES}/[\w-]+", str(error))
        names = [name for name in names if any(file in json.dumps(plan.inputs[name]) for file in files)]
    options = " or ".join(f"--replan {shlex.quote(f'{name}:{plan.batch}')}" for name in names)
    return options and f"\n  If planned input is gone for good, go on with what is left of it: {options}"
