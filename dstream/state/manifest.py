"""An operator's state as a value: which runs hold it, for which hashes, and which is newer.

A run's layer is the last batch whose changes it holds. No two runs of one layer cover the same slot,
so for any key the highest layer has the newest version.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dstream.core.hashing import SLOTS, slots_of
from dstream.state.layout import CLOCKS


class RunRef(NamedTuple):
    """The slots `[low, high)` of one run. `span`, `rows`, `dead` and `size` describe the whole file.

    For each clock, `due` is the earliest time that has not been handled, and `bulk` the time by which a notable share
    of the file's rows will have fallen due at once, unless some are handled first.
    """

    name: str
    layer: int
    low: int
    high: int
    span: int
    rows: int
    dead: int
    size: int
    crc32: int
    event_due: int | None
    batch_due: int | None
    event_bulk: int | None = None
    batch_bulk: int | None = None

    def due(self, clock: str) -> int | None:
        return self.event_due if clock == CLOCKS[0] else self.batch_due

    def bulk(self, clock: str) -> int | None:
        return self.event_bulk if clock == CLOCKS[0] else self.batch_bulk

    def with_due(self, clock: str, due: int | None, bulk: int | None) -> "RunRef":
        """A copy with those times moved on."""
        if clock == CLOCKS[0]:
            return self._replace(event_due=due, event_bulk=bulk)
        return self._replace(batch_due=due, batch_bulk=bulk)


class Layer(NamedTuple):
    """The runs of one layer, with their estimated totals."""

    number: int
    runs: list[RunRef]
    rows: float
    dead: float
    size: float


@dataclass(frozen=True)
class Manifest:
    """Runs, oldest layer first."""

    runs: tuple[RunRef, ...] = ()

    @classmethod
    def of(cls, runs: Iterable[RunRef]) -> "Manifest":
        """Put runs in order, and rejoin neighbouring slices of one file."""
        joined: list[RunRef] = []
        for run in sorted(runs, key=lambda run: (run.layer, run.low)):
            if joined and (last := joined[-1]).name == run.name and last.high == run.low:
                for clock in CLOCKS:
                    due = _earliest([last.due(clock), run.due(clock)])
                    last = last.with_due(clock, due, _earliest([last.bulk(clock), run.bulk(clock)]))
                joined[-1] = last._replace(high=run.high)
            else:
                joined.append(run)
        return cls(tuple(joined))

    @classmethod
    def from_json(cls, saved: list[list[Any]]) -> "Manifest":
        return cls(tuple(RunRef(*run) for run in saved))

    def to_json(self) -> list[list[Any]]:
        return [list(run) for run in self.runs]

    def slice(self, low: int, high: int) -> "Manifest":
        """The state of the slots `[low, high)`. No file is touched."""
        inside = (run for run in self.runs if run.low < high and low < run.high)
        return Manifest(tuple(run._replace(low=max(run.low, low), high=min(run.high, high)) for run in inside))

    def partition(self, num_partitions: int) -> list["Manifest"]:
        """The slice for each of `num_partitions` partitions, at a cost that follows the size of the answer."""
        partitioned: list[list[RunRef]] = [[] for _ in range(num_partitions)]
        for run in self.runs:
            for index in range(run.low * num_partitions // SLOTS, (run.high - 1) * num_partitions // SLOTS + 1):
                partitioned[index].append(run)
        return [Manifest(tuple(runs)).slice(*slots_of(index, num_partitions)) for index, runs in enumerate(partitioned)]

    def layers(self) -> list[Layer]:
        """Oldest first. Hashes are uniform, so a slice is taken to hold its share of the file."""
        grouped: dict[int, list[RunRef]] = {}
        for run in self.runs:
            grouped.setdefault(run.layer, []).append(run)
        return [
            Layer(
                number,
                runs,
                *(sum(getattr(r, total) * (r.high - r.low) / r.span for r in runs) for total in Layer._fields[2:]),
            )
            for number, runs in grouped.items()
        ]

    def next_due(self, clock: str) -> int | None:
        """No row falls due on `clock` before this; `None` if none ever does."""
        return _earliest(run.due(clock) for run in self.runs)

    def due_size(self, clock: str, until: int) -> int:
        """The bytes of the runs of which much has fallen due, as it does when a long window closes."""
        return Manifest(tuple(r for r in self.runs if (bulk := r.bulk(clock)) is not None and bulk <= until)).size

    @property
    def files(self) -> list[str]:
        return sorted({run.name for run in self.runs})

    @property
    def size(self) -> int:
        """Roughly the bytes of state."""
        return round(sum(layer.size for layer in self.layers()))


def _earliest(times: Iterable[int | None]) -> int | None:
    return min((time for time in times if time is not None), default=None)
