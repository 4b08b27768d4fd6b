"""What a pair of rows must meet beside equal keys. Pairs are tested a bounded number at a time.

Where many rows have the same candidates, as in a join with no equality, DuckDB joins them, by sorting if it can.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from dstream.core.errors import blame
from dstream.core.hashing import Indices
from dstream.kernel.database import SqlError, query
from dstream.kernel.syntax import parse_one

_PAIRS_PER_QUERY = 1 << 20
_PAIR, _PARTNER = "_ds_candidate", "_ds_partner"
# DuckDB takes an Arrow stream for a single row, and would try every pair.
_BY_SORTING = "SET SESSION nested_loop_join_threshold = 0; SET SESSION merge_join_threshold = 0;"


class Condition:
    """`lefts` are the left columns that it reads, and `rights` has its name for each right column that it reads."""

    def __init__(self, step: str, sql: str, lefts: Sequence[str], rights: Mapping[str, str]) -> None:
        expression = parse_one(sql, step)
        self._label, self._sql = f"{step} if {sql}", f"SELECT {_PAIR} FROM pairs WHERE {expression.sql} ORDER BY 1"
        self._join = f"FROM lefts JOIN rights ON {expression.sql}"
        self.lefts = sorted(expression.mentions(lefts))
        self.rights = {column: name for column, name in rights.items() if expression.mentions([name])}

    def sift(
        self, lefts: pa.Table, rights: pa.Table, starts: Indices, ends: Indices, places: Indices, *, one: bool = False
    ) -> tuple[Indices, Indices]:
        """The pairs that meet it, among each left row `i` and the right rows `places[starts[i]:ends[i]]`.

        The tables hold just the columns that it reads, in the order of `lefts` and `rights`. With `one`, some pairs
        may be left out, but never all of a left row's.
        """
        totals = np.cumsum(np.maximum(ends - starts, 0))
        count, none = int(totals[-1]) if len(totals) else 0, np.zeros(0, np.int64)
        if count > _PAIRS_PER_QUERY and not (np.ptp(starts) or np.ptp(ends)):
            return self._joined(lefts, rights, len(starts), places[starts[0] : ends[0]], one)
        found = [(none, none)]
        for first in range(0, count, _PAIRS_PER_QUERY):
            numbers = np.arange(first, min(first + _PAIRS_PER_QUERY, count))
            ours = np.searchsorted(totals, numbers, "right")
            theirs = places[ends[ours] - (totals[ours] - numbers)]
            columns = [*(part.take(ours) for part in lefts.columns), *(part.take(theirs) for part in rights.columns)]
            pairs = pa.table([*columns, numbers - first], names=[*self.lefts, *self.rights.values(), _PAIR])
            met = self._run(self._sql, pairs=pairs)[0].to_numpy()
            met = met[np.diff(ours[met], prepend=-1) > 0] if one else met
            found.append((ours[met], theirs[met]))
        return np.concatenate([ours for ours, _ in found]), np.concatenate([theirs for _, theirs in found])

    def _joined(
        self, lefts: pa.Table, rights: pa.Table, count: int, places: Indices, one: bool
    ) -> tuple[Indices, Indices]:
        ours = pa.table([*lefts.columns, np.arange(count)], names=[*self.lefts, _PAIR])
        columns = [part.take(places) for part in rights.columns]
        theirs = pa.table([*columns, places], names=[*self.rights.values(), _PARTNER])
        pairs = f"min({_PARTNER}) {self._join} GROUP BY 1" if one else f"{_PARTNER} {self._join}"
        found = self._run(f"{_BY_SORTING} SELECT {_PAIR}, {pairs} ORDER BY 1, 2", lefts=ours, rights=theirs)
        return found[0].to_numpy(), found[1].to_numpy()

    def _run(self, sql: str, **tables: pa.Table) -> pa.Table:
        try:
            return query(sql, **tables)
        except SqlError as error:
            blame(self._label, error)
