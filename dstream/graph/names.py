"""Gives each node a stable name, like Flink's operator uid, so that it finds its state after the job is edited.

A step is known by the name that the user gave it; else by its kind, keys and window (its default name) and the sources
it reads; and among steps alike in those, by what it and the steps before it do, and the values that they use. A name,
once saved, stays with its step. When that leaves any doubt, or any state unclaimed, the job does not start.
Order alone never decides between steps that could differ.

A saved step's `traits` are its fingerprints: digests of its own code and of all the code before it, and then of the
values which that code uses, as `path=digest` pairs. Formats 1 and 2 have only the first two, made from bytecode.
"""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from dstream.checkpoint.records import Commit, Json, Saved
from dstream.core import codes
from dstream.core.ordering import inputs_first
from dstream.execution.functions import legacy_of
from dstream.graph.captured import ABSENT, ORDER, Privacy, differences
from dstream.graph.graph import Graph, digest
from dstream.graph.nodes import Node

_ENDS = ("source", "sink")

Options = dict[Node, list[str]]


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
    traits = [digest(node.fingerprint), graph.lineages[node], graph.captures.saved[node]]
    files = node.files(value) if value else []
    return Saved(node.role, node.default_name, origins, traits, node.signature(), value, files, node.can_drop(value))


def claim(graph: Graph, commit: Commit | None, resets: Collection[str] = ()) -> Claims:
    """Match the job's nodes with a commit's steps, leaving out the steps in `resets`."""
    steps = commit.steps if commit else {}
    nodes = {node: record(graph, node) for node in graph.nodes if node.role}
    for name, times in Counter(node.given_name for node in nodes if node.given_name).items():
        if times > 1:
            raise codes.DUPLICATE_NAME(f"{times} steps are named {name!r}.", "Give each a name of its own.")
    matches = _Matcher(graph, nodes, steps).match(resets)
    names = _name(nodes, matches, steps)
    known = sorted({*steps, *names.values()})
    for name in (name for name in resets if name not in known):
        raise codes.STEP_NOT_FOUND(f"cannot reset {name!r}: no such step.", f"The steps are: {', '.join(known)}")
    # In the graph's order, so that a step which starts afresh is known to do so before those that it feeds.
    saved = {node: steps[matches[node]] for node in nodes if node in matches and matches[node] not in resets}
    batch = commit.batch if commit else 0
    for node, step in list(saved.items()):
        reason = _incompatibility(node, nodes[node], step)
        if not reason and node.has_swapped_sides(step.value, matches):
            reason = "now has the sides of a join or union in another order than its saved rows"
        for producer in () if reason else (each for each in node.producers if each not in saved):
            reason = f'holds rows of step "{names[producer]}", which starts afresh and would never retract them'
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
    return _Matcher(graph, nodes, commit.steps).match(commit.steps)


def traits_like(graph: Graph, node: Node, saved: Saved) -> list[str]:
    """The digests of a node's code, made in the way that a saved step's were."""
    if len(saved.traits) > 2:
        return [digest(node.fingerprint), graph.lineages[node]]
    return [digest(legacy_of(node.fingerprint)), graph.legacy_lineages[node]]


def reset_command(name: str) -> str:
    return f"dstream run JOB.py --reset {name if ' ' not in name else repr(name)}"


class _Matcher:
    """Goes from the closest likeness to the loosest. Among equally alike steps, it looks for other evidence."""

    def __init__(self, graph: Graph, nodes: Mapping[Node, Saved], steps: Mapping[str, Saved]) -> None:
        self._graph, self._nodes, self._steps = graph, nodes, steps
        self._matches = {node: node.given_name for node in nodes if node.given_name and node.given_name in steps}
        self._by_place: set[Node] = set()  # Such a match says nothing about the steps around it.

    def match(self, resets: Collection[str]) -> dict[Node, str]:
        """The name of the saved step that each node is, if any. Doubt about state that is to be kept is an error."""
        for same_traits in (2, 1, 0, None):
            evidence: list[Callable[[list[Node], list[str]], Options]] = [dict.fromkeys]
            if same_traits is not None:
                evidence += [self._by_captures, self._by_neighbours]
            if same_traits == 2:
                evidence += [self._by_signature, self._by_order]
            while any(self._resolve(self._options(same_traits), narrow) for narrow in evidence):
                pass
            # The last first, since a name for it also resolves the steps that feed it.
            for rivals, names in reversed([*_groups(self._options(same_traits))]):
                if kept := [name for name in names if name not in resets and not self._steps[name].disposable]:
                    raise codes.AMBIGUOUS_STATE(
                        f"cannot tell which step of this job saved {' and '.join(map(repr, names))}: "
                        f"it could be {' or '.join(map(self._describe, rivals))}.",
                        f"Add {', '.join(f'.named({json.dumps(name)})' for name in kept)} to the right "
                        f"{'step' if len(kept) == 1 else 'steps, which the last run had in that order'}. "
                        f"In SQL, write: WITH {json.dumps(kept[0])} AS MATERIALIZED (...). "
                        f"Or drop the state with: {reset_command(kept[0])}",
                    )
        return self._matches

    def _describe(self, node: Node) -> str:
        """Steps that a loop has built share their label."""
        alike = [other for other in self._nodes if other.label == node.label]
        values = self._graph.captures.describe(node, alike)
        place = f"number {alike.index(node) + 1} of {len(alike)} in the order of the outputs"
        return f"{node.label} [{place}{values and f', with {values}'}]" if alike[1:] else node.label

    def _options(self, same_traits: int | None) -> Options:
        """The free steps that each free node is like: in so many fingerprints, or with `None` in just one source."""

        def is_alike(node: Node, now: Saved, then: Saved) -> bool:
            if (now.role, now.base) != (then.role, then.base):
                return False
            if same_traits is None:
                return now.role not in _ENDS and not set(now.origins).isdisjoint(then.origins)
            traits = traits_like(self._graph, node, then)
            return now.origins == then.origins and traits[:same_traits] == then.traits[:same_traits]

        taken = set(self._matches.values())
        free = {name: step for name, step in self._steps.items() if name not in taken}
        return {
            node: [name for name, then in free.items() if is_alike(node, now, then)]
            for node, now in self._nodes.items()
            if node not in self._matches
        }

    def _resolve(self, options: Options, narrow: Callable[[list[Node], list[str]], Options]) -> bool:
        """Match each node that is left with one step which no other could be. Returns whether there was any."""
        before = len(self._matches)
        for rivals, names in _groups(options):
            for few, theirs in _groups(narrow(rivals, names)):
                if len(few) == len(theirs) == 1 and not self._may_be_new(few[0], theirs[0]):
                    self._matches[few[0]] = theirs[0]
        return len(self._matches) > before

    def _may_be_new(self, node: Node, name: str) -> bool:
        """Whether a node lacks a value that set a step apart from its twins. One may have gone and another come."""
        step, now = self._steps[name], self._graph.captures.of
        twins = {other: theirs for other, theirs in self._matches.items() if _kind(self._steps[theirs]) == _kind(step)}
        then, is_unedited = _captures(step), traits_like(self._graph, node, step) == step.traits[:2]
        saved = {other: _captures(self._steps[theirs]) for other, theirs in twins.items()}
        apart = [path for path, own in then.items() if any(theirs.get(path, own) != own for theirs in saved.values())]
        compared = [path for path in apart if then[path] != "?" and (is_unedited or path in now(node))]
        changed = [path for path in compared if not self._agrees(node, then, path)]
        # A value that is new at every start has changed for the twins too.
        is_lasting = any(self._agrees(other, saved[other], path) for other in twins for path in changed)
        if not changed or (changed != compared and not is_lasting):
            return False
        known = self._matches.keys() - self._by_place
        return not any(_linked(node, other) and not any(_linked(twin, other) for twin in twins) for other in known)

    def _agrees(self, node: Node, saved: Mapping[str, str], path: str) -> bool:
        return path in saved and self._graph.captures.of(node).get(path, ABSENT).has_digest(saved[path], path)

    def _by_captures(self, rivals: list[Node], names: list[str]) -> Options:
        """A value that no rival has kept, such as the time of the start, says nothing. All the others must agree."""
        now, then = self._graph.captures.of, {name: _captures(self._steps[name]) for name in names}
        paths = {path for saved in then.values() for path in saved}
        pairs = list(itertools.product(rivals, then.values()))
        kept = [path for path in paths if any(self._agrees(node, saved, path) for node, saved in pairs)]
        # What a step has not saved, having had no twin to differ from, could be all that matters.
        unsaved = [path for path in differences(map(now, rivals)) if path not in paths and ORDER not in path]
        unseen = (now(node).get(path, ABSENT) for node in rivals for path in unsaved)
        if not kept or any(value.privacy is Privacy.PRIVATE for value in unseen):
            return {}
        options = {
            node: [name for name in names if all(self._agrees(node, then[name], path) for path in kept)]
            for node in rivals
        }
        for few, theirs in _groups(options):
            if len(few) == len(theirs) > 1:
                options |= self._by_neighbours(few, theirs) or self._by_order(few, theirs)
        return options

    def _by_neighbours(self, rivals: list[Node], names: list[str]) -> Options:
        """Each rival alone feeds a step that is known, or alone is fed by one. A commit lists feeders first."""
        if len(rivals) != len(names) or len(rivals) < 2:
            return {}
        places = {name: place for place, name in enumerate(self._steps)}
        known = {node: places[name] for node, name in self._matches.items() if node not in self._by_place}
        above = {node: set(inputs_first([node], lambda step: step.parents)) for node in (*rivals, *known)}
        for is_feeder in (True, False):
            beside: dict[Node, int] = {}
            for other in sorted(known, key=known.__getitem__, reverse=is_feeder):  # The nearest comes last.
                linked = [node for node in rivals if (node in above[other] if is_feeder else other in above[node])]
                beside |= {linked[0]: known[other]} if len(linked) == 1 else {}
            pairs = list(zip(sorted(beside, key=beside.__getitem__), names, strict=False))
            order = [place for node, name in pairs for place in (places[name], beside[node])[:: 1 if is_feeder else -1]]
            if len(pairs) == len(rivals) and order == sorted(order):
                return {node: [name] for node, name in pairs}
        return {}

    def _by_signature(self, rivals: list[Node], names: list[str]) -> Options:
        then = {name: _signature(self._steps[name]) for name in names}
        return {node: [name for name in names if then[name] == _signature(self._nodes[node])] for node in rivals}

    def _by_order(self, rivals: list[Node], names: list[str]) -> Options:
        """Twins that agree in everything, and did so then, if none came or went."""
        now, then = [self._nodes[node] for node in rivals], [self._steps[name] for name in names]
        if len(now) != len(then) or differences(map(self._graph.captures.of, rivals)):
            return {}
        if any("?" in _captures(step).values() for step in then):
            return {}
        if any(len({(*step.traits, _signature(step)) for step in side}) > 1 for side in (now, then)):
            return {}
        self._by_place.update(rivals)
        return {node: [name] for node, name in zip(rivals, names, strict=True)}


def _kind(step: Saved) -> object:
    """Equal for twins."""
    return step.role, step.base, step.origins, step.traits[:2]


def _linked(one: Node, other: Node) -> bool:
    return any(a in inputs_first([b], lambda step: step.parents) for a, b in ((one, other), (other, one)))


def _groups(options: Options) -> Iterator[tuple[list[Node], list[str]]]:
    """Each list of steps that some node could be, with all the nodes that could be any of them."""
    for names in dict.fromkeys(tuple(names) for names in options.values() if names):
        yield [node for node, theirs in options.items() if not set(theirs).isdisjoint(names)], list(names)


def _captures(step: Saved) -> dict[str, str]:
    return dict(pair.split("=") for pairs in step.traits[2:] for pair in pairs.split())


def _signature(step: Saved) -> str:
    return json.dumps(step.signature, sort_keys=True)


def _incompatibility(node: Node, now: Saved, then: Saved) -> str | None:
    if now.role != then.role:
        return f"is now a {now.role} step, and was a {then.role} step"
    is_same_kind = now.base.partition("-")[0] == then.base.partition("-")[0]
    return node.incompatibility(then.signature) if is_same_kind else "is now another kind of step"


def _name(nodes: Collection[Node], matches: Mapping[Node, str], steps: Collection[str]) -> dict[Node, str]:
    names = {node: name for node in nodes if (name := node.given_name or matches.get(node))}
    for node in nodes:
        choices = (f"{node.default_name}-{n}" if n > 1 else node.default_name for n in itertools.count(1))
        names.setdefault(node, next(name for name in choices if name not in steps and name not in names.values()))
    return {node: names[node] for node in nodes}  # Matching relies on a commit's steps being in the graph's order.
