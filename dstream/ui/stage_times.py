"""The times of the stages that recent batches ran, under the numbers of the stages that are drawn.

The two differ: a small batch runs several drawn stages as one, and users' functions of whole RDDs add stages of their
own. Names do not tell stages apart, so steps are matched by where they were made.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Any

from dstream.execution.call_sites import CallSite
from dstream.execution.engine import StageTimes
from dstream.execution.stages import Outline
from dstream.ui.recent import BATCHES_FOR_STAGES


class RecentStages:
    """The driver's thread adds, and others read."""

    def __init__(self) -> None:
        self._batches: deque[StageTimes] = deque(maxlen=BATCHES_FOR_STAGES)

    def add(self, times: StageTimes) -> None:
        """A batch has committed."""
        self._batches.append(times)

    def means(self, drawn: Sequence[Outline], labels: Sequence[str]) -> list[dict[str, Any]]:
        """Slowest first. What is drawn goes by the drawn steps, and a callback's actions by its label in `labels`."""
        batches, numbers = self._batches.copy(), _Numbers(drawn)
        sums: dict[tuple[str, tuple[int, ...]], float] = defaultdict(float)
        for times in batches if drawn else ():
            for (name, sites), ms in times.items():
                if stages := numbers.of(sites):
                    name = " -> ".join(drawn[number - 1].name for number in stages)
                elif sites:
                    name = f"{labels[sites[-1].node]}: {name}"
                sums[name, stages] += ms
        slowest = Counter(sums).most_common()
        return [{"name": name, "stages": stages, "ms": ms / len(batches)} for (name, stages), ms in slowest]


class _Numbers:
    def __init__(self, drawn: Sequence[Outline]) -> None:
        self._of_site = {site: number for number, stage in enumerate(drawn, 1) for site in stage.sites if site.name}
        self._of_node: dict[int, set[int]] = defaultdict(set)
        for number, stage in enumerate(drawn, 1):
            for site in stage.sites:
                self._of_node[site.node].add(number)

    def of(self, sites: Sequence[CallSite]) -> tuple[int, ...]:
        """A step that is not drawn belongs to its node's stage, or to its last if nothing else places the stage."""
        found, likely = set(), set()
        for site in sites:
            of_node = self._of_node[site.node]
            if site in self._of_site:
                found.add(self._of_site[site])
            elif len(of_node) == 1:
                found |= of_node
            elif of_node:
                likely.add(max(of_node))
        return tuple(sorted(found or likely))
