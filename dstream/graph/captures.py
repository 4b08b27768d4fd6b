"""The values that each saved step depends on, and what a commit holds of them so that look-alike steps stay apart."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from dstream.core.ordering import inputs_first
from dstream.core.secrets import scrub
from dstream.execution.functions import captured_by
from dstream.graph.captured import CaptureReader, Privacy, Value
from dstream.graph.nodes import Node

ABSENT = Value("absent")
ORDER = "@"
"""Ends the path at which the order of a value's dicts stands."""

_MOST_SHARED, _MOST_SHOWN, _LONGEST_SHOWN = 16, 3, 40


class Captures:
    """Read once, before the first batch. `twins` are the saved steps, grouped by their kind and their code."""

    def __init__(self, twins: Iterable[Sequence[Node]]) -> None:
        self._reader = CaptureReader()
        self._own: dict[Node, dict[str, Value]] = {}
        self._paths: dict[Node, dict[str, list[Value]]] = {}
        self._all: dict[Node, dict[str, Value]] = {}
        self._saved: dict[Node, str] = {}
        for group in twins:
            self._all |= {node: self._gather(node) for node in group}
            apart = [path for path in differences(map(self.of, group)) if self._tells_apart(group, path)]
            self._saved |= {node: _digests(self.of(node), apart) for node in group}

    def of(self, node: Node) -> Mapping[str, Value]:
        """What a step and those before it have captured, by a digest of each value's path."""
        return self._all[node]

    def saved(self, node: Node) -> str:
        """As `path=digest` pairs. A value that is not in the job's source is there only if a twin has another."""
        return self._saved[node]

    def describe(self, node: Node, others: Sequence[Node]) -> str:
        """Such as `level='INFO', password`: where a step differs from others. Only public values are shown."""
        apart, shown = set(differences(map(self.of, [node, *others]))), []
        for path, values in self._paths[node].items():
            if not apart.isdisjoint([_key(path), _key(path) + ORDER]):
                name, value = path.rpartition(".")[2], values[-1]
                is_plain = value.privacy is Privacy.PUBLIC and len(value.text) <= _LONGEST_SHOWN
                shown.append(scrub(f"{name}={value.order or value.text}") if is_plain else f"its own {name}")
        return ", ".join(shown[:_MOST_SHOWN])

    def _tells_apart(self, twins: Sequence[Node], path: str) -> bool:
        """The order of a dict counts only between twins whose dicts are equal."""
        pairs = {(self.of(node).get(path.removesuffix(ORDER)), self.of(node).get(path)) for node in twins}
        return not path.endswith(ORDER) or len(pairs) > len({value and value.text for value, _ in pairs})

    def _gather(self, node: Node) -> dict[str, Value]:
        found = self._paths[node] = defaultdict(list)
        for step in () if node.role == "sink" else inputs_first([node], lambda step: step.parents):
            if step not in self._own:
                given = captured_by(step.fingerprint).items()
                self._own[step] = {p: v for name, value in given for p, v in self._reader.read(value, name).items()}
            for path, value in self._own[step].items():
                found[path].append(value)
        nearest_first = sorted(found, key=lambda path: (path.count(".") or 2, path))
        values = {_key(path): Value.of(found[path]) for path in nearest_first}
        return values | {key + ORDER: Value(value.order, value.privacy) for key, value in values.items() if value.order}


def differences(captures: Iterable[Mapping[str, Value]]) -> list[str]:
    """The paths at which some steps' values are not all equal."""
    steps = list(captures)
    paths = sorted({path for values in steps for path in values})
    return [path for path in paths if len({values.get(path, ABSENT).text for values in steps}) > 1]


def _key(path: str) -> str:
    return hashlib.sha256(ascii(path).encode()).hexdigest()[:8]


def _digests(values: Mapping[str, Value], apart: list[str]) -> str:
    """Public values are for a twin that an edit may add."""
    public = [path for path, value in values.items() if value.privacy is Privacy.PUBLIC and ORDER not in path]
    public = public[:_MOST_SHARED]
    return " ".join(f"{path}={values.get(path, ABSENT).digest(path)}" for path in dict.fromkeys([*apart, *public]))
