"""The join of a stream with a table. It keeps no state, and moves no row to another partition.

The table is indexed once. From then on a batch touches only the table's rows that it matches.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dstream.core.columns import hidden
from dstream.core.hashing import Indices, with_hash
from dstream.core.matching import by_hash, expand, hashes_of, match
from dstream.core.task import Task
from dstream.execution.formats import materialize
from dstream.graph.contracts import RequiredColumns
from dstream.graph.rejects import UNMATCHED
from dstream.operators.join.spec import LEFT, RIGHT, JoinSpec


class Index:
    """A table's `rows`, and their keys in order of hash."""

    def __init__(self, rows: pa.Table, spec: JoinSpec) -> None:
        self.rows = rows.select(spec.reads).combine_chunks()  # Each `take` would join the chunks again.
        keys = spec.keys(rows, RIGHT)
        usable = np.flatnonzero(spec.can_match(keys))
        if not (spec.gives_pairs or spec.condition) and len(usable):
            usable = usable[_distinct(keys.take(usable))[0]]
        hashed = with_hash(keys.take(usable), keys.column_names)
        order = by_hash(hashes_of(hashed))
        self._keys, self._places = hashed.take(order).combine_chunks(), usable[order]

    def find(self, keys: pa.Table) -> tuple[Indices, Indices, Indices]:
        """`(starts, counts, places)`: row `i` of `keys` matches the `counts[i]` rows from `places[starts[i]]` on."""
        examples, groups = _distinct(keys)  # Streams repeat their keys, so each is hashed and sought once.
        asked, found = match(self._keys, with_hash(keys.take(examples), keys.column_names), keys.column_names)
        counts = np.bincount(asked, minlength=len(examples))
        return (np.cumsum(counts) - counts)[groups], counts[groups], self._places[found]


class Indexed(Protocol):
    """A table as a task gets it. It is pickled with every batch, so it only says where the rows are."""

    def index(self, task: Task, spec: JoinSpec) -> Index:
        """The table's index, which this process makes or receives only once."""


@dataclass(frozen=True)
class TableJoin:
    """One batch's join. Columns outside `required` are left null."""

    spec: JoinSpec
    table: Indexed
    required: RequiredColumns

    def __call__(self, task: Task, partition: int, data: Any) -> pa.Table:
        rows, spec = materialize(data), self.spec
        schema = pa.schema([*spec.schema, *map(rows.schema.field, hidden(rows.schema))])
        if not rows.num_rows:
            return schema.empty_table()
        index = self.table.index(task, spec)
        starts, counts, places = index.find(spec.keys(rows, LEFT))
        if test := spec.condition:
            tested = rows.select(test.lefts), index.rows.select(list(test.rights))
            if spec.gives_pairs:
                owners, places = test.sift(*tested, starts, starts + counts, places)
                counts = np.bincount(owners, minlength=rows.num_rows)
                starts = np.cumsum(counts) - counts
            else:
                counts = test.exists(*tested, starts, starts + counts, places).astype(np.int64)
        if unmatched := int(np.count_nonzero(counts == 0)):
            task.note(UNMATCHED, spec.label, unmatched)
        if not spec.gives_pairs:
            return rows.filter((counts > 0) == (spec.how == "semi")).select(schema.names)
        if unmatched and spec.keeps_unmatched(LEFT):  # Each is given one partner, at a place that is null.
            starts, counts = np.where(counts == 0, len(places), starts), np.maximum(counts, 1)
            partners = pa.concat_arrays([pa.array(places), pa.nulls(1, pa.int64())])
        else:
            partners = pa.array(places)
        if not (counts == 1).all():
            repeats, starts = expand(starts, starts + counts)
            rows = rows.take(repeats)
        partners = partners.take(starts)
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        for column, name in spec.renamed.items():
            values, wanted = index.rows[column], self.required is None or name in self.required
            columns[name] = values.take(partners) if wanted else pa.nulls(len(partners), values.type)
        return pa.table([columns[name] for name in schema.names], schema=schema)


def _distinct(keys: pa.Table) -> tuple[Indices, Indices]:
    """One row for each distinct key, and for every row, which of those it repeats."""
    groups, count = _codes(keys[0])
    for column in keys.columns[1:]:
        codes, kinds = _codes(column)
        groups, count = _codes(pa.chunked_array([groups * kinds + codes]))
    examples = np.empty(count, np.int64)
    examples[groups] = np.arange(len(groups))
    return examples, groups


def _codes(values: pa.ChunkedArray) -> tuple[Indices, int]:
    encoded = pc.dictionary_encode(values, null_encoding="encode")
    codes = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks], dtype=np.int64)
    return codes, int(codes.max()) + 1
