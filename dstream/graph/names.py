"""Gives each node a stable name, like Flink's operator uid, so that it finds its state after the job is edited.

A step is known by the name that the user gave it; else by its kind, keys and window (its default name) and the sources
it reads; and among steps alike in those, by what it and the steps before it do, and the values that they use. A name,
once saved, stays with its step. When that leaves any doubt, or any state unclaimed, the job does not start.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dstream.checkpoint.records import Commit, Json, Saved
from dstream.core import codes
from dstream.graph.graph import Graph, digest
from dstream.graph.matching import match, reset_command, traits_like
from dstream.graph.nodes import Node


@dataclass(frozen=True)
class Claims:
    """Each saved node's name, and the step of the commit that it goes on from, if any."""

    names: dict[Node, str]
    saved: dict[Node, Saved]
    dropped_sinks: dict[str, Saved]


def record(graph: Graph, node: Node, value: Json = None) -> Saved:
    """A node as a commit holds it."""
    assert node.role is not None
    origins = [node.origin] if node.origin else sorted(source.source.origin for source in graph.sources[node])
    traits = [digest(node.fingerprint), graph.lineages[node], graph.captures.saved(node)]
    files = node.files(value) if value else []
    return Saved(node.role, node.default_name, origins, traits, node.signature(), value, files, node.can_drop(value))


def claim(graph: Graph, commit: Commit | None, resets: Collection[str] = ()) -> Claims:
    """Match the job's nodes with a commit's steps, leaving out the steps in `resets`."""
    steps = commit.steps if commit else {}
    nodes = {node: record(graph, node) for node in graph.nodes if node.role}
    _check_given_names(nodes)
    matches = match(graph, nodes, steps, resets)
    names = _name(nodes, matches, steps)
    known = sorted({*steps, *names.values()})
    for name in (name for name in resets if name not in known):
        raise codes.STEP_NOT_FOUND(f"cannot reset {name!r}: no such step.", f"The steps are: {', '.join(known)}")
    saved = {node: steps[name] for node, name in matches.items() if name not in resets}
    batch = commit.batch if commit else 0
    for node, step in list(saved.items()):
        reason = _incompatibility(node, nodes[node], step)
        is_edited = step.traits[:2] != traits_like(graph, node, step)
        is_stale = any(original not in saved or is_edited for original in node.originals)
        has_moved = node.role == "sink" and step.origins != nodes[node].origins
        if has_moved or is_stale or (reason and step.disposable):
            del saved[node]
        elif reason:
            raise codes.INCOMPATIBLE_STATE(
                f'step "{names[node]}" {reason} (batch {batch}).',
                f"Restore the old step, or start it afresh with: {reset_command(matches[node])}",
            )
    claimed = {matches[node] for node in saved}
    left = {name: step for name, step in steps.items() if name not in claimed}
    for name, step in left.items():
        if name not in resets and step.role != "sink" and not step.disposable:
            raise codes.UNCLAIMED_STATE(
                f'no step of this job claims the saved {step.role} "{name}" '
                f"(batch {batch}, reading {', '.join(step.origins)}).",
                f'If the step is still there, add .named("{name}") to it. Or drop it with: {reset_command(name)}',
            )
    dropped_sinks = {name: step for name, step in left.items() if step.role == "sink" and name not in resets}
    return Claims(names, saved, dropped_sinks)


def counterparts(graph: Graph, commit: Commit) -> dict[Node, str]:
    """The name under which a commit saved each node that can be recognised in it, whether or not that still fits."""
    nodes = {node: record(graph, node) for node in graph.nodes if node.role}
    return match(graph, nodes, commit.steps, commit.steps)


def _incompatibility(node: Node, now: Saved, then: Saved) -> str | None:
    if now.role != then.role:
        return f"is now a {now.role} step, and was a {then.role} step"
    is_same_kind = now.base.partition("-")[0] == then.base.partition("-")[0]
    return node.incompatibility(then.signature) if is_same_kind else "is now another kind of step"


def _check_given_names(nodes: Collection[Node]) -> None:
    for name, times in Counter(node.given_name for node in nodes if node.given_name).items():
        if times > 1:
            raise codes.DUPLICATE_NAME(f"{times} steps are named {name!r}.", "Give each a name of its own.")


def _name(nodes: Collection[Node], matches: Mapping[Node, str], steps: Collection[str]) -> dict[Node, str]:
    names = {node: name for node in nodes if (name := node.given_name or matches.get(node))}
    for node in nodes:
        choices = (f"{node.default_name}-{n}" if n > 1 else node.default_name for n in itertools.count(1))
        names.setdefault(node, next(name for name in choices if name not in steps and name not in names.values()))
    return {node: names[node] for node in nodes}  # Matching relies on a commit's steps being in the graph's order.
