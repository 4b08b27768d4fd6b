"""What a pair of rows must meet beside equal keys. Pairs are tested a bounded number at a time."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from dstream.core.errors import blame
from dstream.core.hashing import Indices
from dstream.kernel.database import SqlError, query
from dstream.kernel.syntax import parse_one

_PAIRS_PER_QUERY = 1 << 20
_PAIR = "_ds_candidate"


class Condition:
    """`lefts` are the left columns that it reads, and `rights` has its name for each right column that it reads."""

    def __init__(self, step: str, sql: str, lefts: Sequence[str], rights: Mapping[str, str]) -> None:
        expression = parse_one(sql, step)
        self._label, self._sql = f"{step} if {sql}", f"SELECT {_PAIR} FROM pairs WHERE {expression.sql} ORDER BY 1"
        self.lefts = sorted(expression.mentions(lefts))
        self.rights = {column: name for column, name in rights.items() if expression.mentions([name])}

    def sift(
        self, lefts: pa.Table, rights: pa.Table, starts: Indices, ends: Indices, places: Indices
    ) -> tuple[Indices, Indices]:
        """The pairs that meet it, among each left row `i` and the right rows `places[starts[i]:ends[i]]`.

        The tables hold just the columns that it reads, in the order of `lefts` and `rights`.
        """
        totals = np.cumsum(np.maximum(ends - starts, 0))
        count, none = int(totals[-1]) if len(totals) else 0, np.zeros(0, np.int64)
        found = [(none, none)]
        for first in range(0, count, _PAIRS_PER_QUERY):
            numbers = np.arange(first, min(first + _PAIRS_PER_QUERY, count))
            ours = np.searchsorted(totals, numbers, "right")
            theirs = places[ends[ours] - (totals[ours] - numbers)]
            columns = [*(part.take(ours) for part in lefts.columns), *(part.take(theirs) for part in rights.columns)]
            pairs = pa.table([*columns, numbers - first], names=[*self.lefts, *self.rights.values(), _PAIR])
            try:
                met = query(self._sql, pairs=pairs)[0].to_numpy()
            except SqlError as error:
                blame(self._label, error)
            found.append((ours[met], theirs[met]))
        return np.concatenate([ours for ours, _ in found]), np.concatenate([theirs for _, theirs in found])
