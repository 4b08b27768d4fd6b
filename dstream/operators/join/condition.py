"""What a pair of rows must meet beside equal keys. Pairs are tested a bounded number at a time.

Where many rows have the same candidates, as in a join with no equality, DuckDB joins them, by sorting if it can.
"""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from dstream.core.errors import blame
from dstream.core.hashing import Indices
from dstream.core.matching import Mask, expand
from dstream.expr import udfs
from dstream.expr.database import SqlError, query
from dstream.expr.syntax import Expression, udfs_in

_PAIRS_PER_QUERY, _BYTES_PER_QUERY = 1 << 20, 32 << 20
_NONE = np.zeros(0, np.int64)
_PAIR, _PARTNER = "_ds_candidate", "_ds_partner"
# DuckDB takes an Arrow stream for a single row, and would try every pair.
_BY_SORTING = "SET SESSION nested_loop_join_threshold = 0; SET SESSION merge_join_threshold = 0;"


class Condition:
    """`lefts` are the left columns that it reads, and `rights` has its name for each right column that it reads."""

    def __init__(self, step: str, expression: Expression, lefts: Sequence[str], rights: Mapping[str, str]) -> None:
        self._label, self._sql = (
            f"{step} if {expression.text}",
            f"SELECT {_PAIR} FROM pairs WHERE {expression.sql} ORDER BY 1",
        )
        self._join = f"FROM lefts JOIN rights ON {expression.sql}"
        self.expression, self.udfs = expression, udfs_in(expression.tree)
        self.lefts = sorted(expression.mentions(lefts))
        self.rights = {column: name for column, name in rights.items() if expression.mentions([name])}

    def sift(
        self, lefts: pa.Table, rights: pa.Table, starts: Indices, ends: Indices, places: Indices
    ) -> tuple[Indices, Indices]:
        """The pairs that meet it, among each left row `i` and the right rows `places[starts[i]:ends[i]]`.

        The tables hold just the columns that it reads, in the order of `lefts` and `rights`.
        """
        totals, most = np.cumsum(np.maximum(ends - starts, 0)), _pairs_per_query(lefts, rights)
        count = int(totals[-1]) if len(totals) else 0
        if count > most and not (np.ptp(starts) or np.ptp(ends)):
            return self._joined(lefts, rights, np.arange(len(starts)), places[starts[0] : ends[0]], one=False)
        found = [(_NONE, _NONE)]
        for first in range(0, count, most):
            numbers = np.arange(first, min(first + most, count))
            ours = np.searchsorted(totals, numbers, "right")
            found.append(self._met(lefts, rights, ours, places[ends[ours] - (totals[ours] - numbers)]))
        return np.concatenate([ours for ours, _ in found]), np.concatenate([theirs for _, theirs in found])

    def exists(self, lefts: pa.Table, rights: pa.Table, starts: Indices, ends: Indices, places: Indices) -> Mask:
        """Which left rows are in one of `sift`'s pairs. A row's candidates are tested only until one has met it."""
        found, most = np.zeros(len(starts), bool), _pairs_per_query(lefts, rights)
        rows, starts = np.flatnonzero(starts < ends), starts.copy()
        while len(rows):
            some = rows[:most]
            share = most if (ends[some] - starts[some]).sum() <= most else most // len(some)
            reached = np.minimum(starts[some] + share, ends[some])
            ours, theirs = expand(starts[some], reached)
            found[self._met(lefts, rights, some[ours], places[theirs])[0]] = True
            starts[some] = reached
            rows = rows[~found[rows] & (starts[rows] < ends[rows])]
            if (ends[rows] - starts[rows]).sum() > most and not (np.ptp(starts[rows]) or np.ptp(ends[rows])):
                found[self._joined(lefts, rights, rows, places[starts[rows[0]] : ends[rows[0]]], one=True)[0]] = True
                break
        return found

    def mirrored(self) -> "Condition":
        """The same condition, for `exists` with the sides changed over."""
        mirror = copy.copy(self)
        mirror.lefts, mirror.rights = list(self.rights.values()), {name: name for name in self.lefts}
        return mirror

    def _met(self, lefts: pa.Table, rights: pa.Table, ours: Indices, theirs: Indices) -> tuple[Indices, Indices]:
        columns = [*(part.take(ours) for part in lefts.columns), *(part.take(theirs) for part in rights.columns)]
        pairs = pa.table([*columns, np.arange(len(ours))], names=[*self.lefts, *self.rights.values(), _PAIR])
        met = self._run(self._sql, pairs=pairs)[0].to_numpy()
        return ours[met], theirs[met]

    def _joined(
        self, lefts: pa.Table, rights: pa.Table, rows: Indices, places: Indices, *, one: bool
    ) -> tuple[Indices, Indices]:
        ours = pa.table([*(part.take(rows) for part in lefts.columns), rows], names=[*self.lefts, _PAIR])
        columns = [part.take(places) for part in rights.columns]
        theirs = pa.table([*columns, places], names=[*self.rights.values(), _PARTNER])
        pairs = f"min({_PARTNER}) {self._join} GROUP BY 1" if one else f"{_PARTNER} {self._join}"
        found = self._run(f"{_BY_SORTING} SELECT {_PAIR}, {pairs} ORDER BY 1, 2", lefts=ours, rights=theirs)
        return found[0].to_numpy(), found[1].to_numpy()

    def _run(self, sql: str, **tables: pa.Table) -> pa.Table:
        try:
            with udfs.scope(self.udfs, self._label):
                return query(sql, **tables)
        except SqlError as error:
            blame(self._label, error)


def _pairs_per_query(lefts: pa.Table, rights: pa.Table) -> int:
    pair_bytes = sum(side.nbytes // side.num_rows for side in (lefts, rights) if side.num_rows)
    return max(1, min(_PAIRS_PER_QUERY, _BYTES_PER_QUERY // max(pair_bytes, 1)))
