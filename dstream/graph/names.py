"""Which saved step each node of the job is, whatever has been added, moved or edited since.

A step is known by the name that the user gave it; else by its kind, keys and window (its base) and the sources it
reads; and among steps alike in those, by what it and the steps before it do. A name, once saved, stays with its step.
When that leaves any doubt, or any state unclaimed, the job does not start.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from dstream.checkpoint.records import Commit, Json, Saved
from dstream.core.errors import JobError, StateMismatch
from dstream.graph.graph import Graph, digest
from dstream.graph.nodes import Node

_ENDS = ("source", "sink")

Likeness = Callable[[Saved, Saved], bool]

_LIKENESSES: list[Likeness] = [
    lambda now, then: now.origins == then.origins and now.traits[:2] == then.traits[:2],
    lambda now, then: now.origins == then.origins and now.traits[0] == then.traits[0],
    lambda now, then: now.origins == then.origins,
    lambda now, then: now.role not in _ENDS and not set(now.origins).isdisjoint(then.origins),
]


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
    traits = [digest(node.trait), graph.lineages[node]]
    files = node.files(value) if value else []
    return Saved(node.role, node.base, origins, traits, node.signature(), value, files, node.can_drop(value))


def claim(graph: Graph, commit: Commit | None, resets: Collection[str] = ()) -> Claims:
    """Match the job's nodes with a commit's steps, leaving out the steps in `resets`."""
    steps = commit.steps if commit else {}
    nodes = {node: record(graph, node) for node in graph.nodes if node.role}
    _check_given_names(nodes)
    matches = _match(nodes, steps, resets)
    names = _name(nodes, matches, steps)
    known = sorted({*steps, *names.values()})
    for name in (name for name in resets if name not in known):
        raise JobError(f"cannot reset {name!r}: no step has that name.", f"The steps are: {', '.join(known)}")
    saved = {node: steps[name] for node, name in matches.items() if name not in resets}
    batch = commit.batch if commit else 0
    for node, step in list(saved.items()):
        misfit = f"is now a {node.role} step, and was a {step.role} step" if step.role != node.role else None
        misfit = misfit or (
            "is now another kind of step" if _kind(step) != _kind(nodes[node]) else node.misfit(step.signature)
        )
        is_stale = any(original not in saved or step.traits != nodes[node].traits for original in node.originals)
        if (node.role == "sink" and step.origins != nodes[node].origins) or (misfit and step.disposable) or is_stale:
            del saved[node]
        elif misfit:
            raise StateMismatch(
                f'step "{names[node]}" {misfit} (batch {batch}).',
                f"Restore the old step, or start it afresh with: {_reset_command(matches[node])}",
            )
    claimed = {matches[node] for node in saved}
    left = {name: step for name, step in steps.items() if name not in claimed}
    for name, step in left.items():
        if name not in resets and step.role != "sink" and not step.disposable:
            raise StateMismatch(
                f'no step of this job claims the saved {step.role} "{name}" '
                f"(batch {batch}, reading {', '.join(step.origins)}).",
                f'If the step is still there, add .named("{name}") to it. Or drop it with: {_reset_command(name)}',
            )
    return Claims(
        names, saved, {name: step for name, step in left.items() if step.role == "sink" and name not in resets}
    )


def counterparts(graph: Graph, commit: Commit) -> dict[Node, str]:
    """The name under which a commit saved each node that can be recognised in it, whether or not that still fits."""
    return _match({node: record(graph, node) for node in graph.nodes if node.role}, commit.steps, commit.steps)


def _kind(step: Saved) -> str:
    return step.base.partition("-")[0]


def _reset_command(name: str) -> str:
    return f"dstream run JOB.py --reset {name if ' ' not in name else repr(name)}"


def _check_given_names(nodes: Collection[Node]) -> None:
    for name, times in Counter(node.given_name for node in nodes if node.given_name).items():
        if times > 1:
            raise JobError(f"{times} steps are named {name!r}.", "Give each a name of its own.")


def _match(nodes: Mapping[Node, Saved], steps: Mapping[str, Saved], resets: Collection[str]) -> dict[Node, str]:
    matches = {node: node.given_name for node in nodes if node.given_name in steps and node.given_name}
    for rank, alike in enumerate(_LIKENESSES):
        free = {name: step for name, step in steps.items() if name not in matches.values()}
        options = {
            node: [
                name
                for name, then in free.items()
                if (now.role, now.base) == (then.role, then.base) and alike(now, then)
            ]
            for node, now in nodes.items()
            if node not in matches
        }
        for node, names in options.items():
            rivals = [other for other, theirs in options.items() if not set(theirs).isdisjoint(names)]
            # Twins that agree in everything that can be seen are told apart by order alone, if none came or went.
            if names and len(rivals) == len(names) and (rank == 0 or len(names) == 1):
                matches[node] = names[rivals.index(node)]
            elif any(name not in resets and not steps[name].disposable for name in names):
                raise StateMismatch(
                    f"cannot tell which step of this job saved {' and '.join(map(repr, names))}: "
                    f"it could be {' or '.join(other.label for other in rivals)}.",
                    f'Add .named("{names[0]}") to the right one, or drop it with: {_reset_command(names[0])}',
                )
    return matches


def _name(nodes: Collection[Node], matches: Mapping[Node, str], steps: Collection[str]) -> dict[Node, str]:
    names = {node: name for node in nodes if (name := node.given_name or matches.get(node))}
    for node in nodes:
        choices = itertools.chain([node.base], (f"{node.base}-{number}" for number in itertools.count(2)))
        names.setdefault(node, next(name for name in choices if name not in steps and name not in names.values()))
    return names
