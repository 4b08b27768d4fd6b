"""The nodes of a logical plan. Each is frozen parameters, from which its properties are derived once.

A `label` is the step as its user wrote it. Saved state is recognised by labels, so their spelling never changes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from dstream.core.columns import TIME, visible
from dstream.core.durations import format_us
from dstream.expr.database import describe, query, quote_all
from dstream.expr.pipeline import ROWS
from dstream.expr.syntax import Expression
from dstream.graph.contracts import EngineSink
from dstream.graph.nodes import Node
from dstream.operators import windows
from dstream.operators.aggregate.plan import AggregateSpec, Copies
from dstream.operators.aggregate.results import WINDOW_END, WINDOW_START, result_schema
from dstream.operators.grouping import Key
from dstream.operators.join.nodes import LookupNode
from dstream.operators.join.spec import LEFT, RIGHT, JoinSpec
from dstream.operators.join.stream_base import format_bounds
from dstream.operators.mapping import Function
from dstream.operators.projection import bind, passed_through
from dstream.operators.results import Results
from dstream.operators.row_errors import Rejecting
from dstream.operators.timing import SAME_WINDOW, Timing, result_timings
from dstream.planner.properties import NO_KEY, Properties
from dstream.planner.times import timing_of


class PlanNode:
    """Nodes are told apart by identity, so that a stream with several readers is computed, and saved, once."""

    label: Any

    @property
    def inputs(self) -> tuple["PlanNode", ...]:
        """The nodes that it reads."""
        return tuple(value for value in vars(self).values() if isinstance(value, PlanNode))

    @cached_property
    def properties(self) -> Properties:
        """Those of its output."""
        return self.derive(*(node.properties for node in self.inputs))

    @property
    def schema(self) -> pa.Schema:
        """Its columns."""
        return self.properties.schema

    def derive(self, *given: Properties) -> Properties:
        """Its properties, from those of its inputs."""
        return given[0]


@dataclass(frozen=True, eq=False)
class Scan(PlanNode):
    """A source, or a DStream that has been turned into a table."""

    node: Node
    columns: pa.Schema

    @property
    def label(self) -> str:
        return self.node.label

    def derive(self, *given: Properties) -> Properties:
        return Properties(visible(self.columns))


@dataclass(frozen=True, eq=False)
class Lookup(Scan):
    """A table that is loaded again from time to time. Only a join can read it."""

    node: LookupNode


@dataclass(frozen=True, eq=False)
class Values(PlanNode):
    """A table that never changes. A join can read it, and `Static` makes a stream of it."""

    rows: pa.Table
    label = "table"

    def derive(self, *given: Properties) -> Properties:
        return Properties(self.rows.schema)


@dataclass(frozen=True, eq=False)
class Static(PlanNode):
    """A table that never changes, as an updating stream."""

    rows: pa.Table
    label = "table"

    def derive(self, *given: Properties) -> Properties:
        return Properties(self.rows.schema, NO_KEY)


@dataclass(frozen=True, eq=False)
class Filter(PlanNode):
    """The rows that meet a condition."""

    input: PlanNode
    condition: Expression
    label: str


@dataclass(frozen=True, eq=False)
class Project(PlanNode):
    """Other columns. With `finds_times`, one such as `time_bucket(...)` is known to follow event time."""

    input: PlanNode
    items: Sequence[Expression]
    label: str
    finds_times: bool = False

    @property
    def makes_rows(self) -> bool:
        """Whether it may turn one row into several."""
        return any(item.makes_rows for item in self.items)

    def derive(self, *given: Properties) -> Properties:
        [before] = given
        schema = bind(before.schema, self.items, self.label)
        if before.updates and self.makes_rows:
            return Properties(schema, NO_KEY, before.snapshots)
        timings = {new: timing for old, timing in before.timings.items() if (new := self._follow(old, schema))}
        if self.finds_times:
            found = (timing_of(item.tree, before.all_timings, before.schema) for item in self.items)
            timings = {name: timing for name, timing in zip(schema.names, found, strict=True) if timing}
        return replace(
            before,
            schema=schema,
            key=before.key and tuple(self._follow(column, schema) for column in before.key),
            time_column=self._follow(before.time_column, schema),
            window_columns=frozenset(filter(None, (self._follow(column, schema) for column in before.window_columns))),
            timings=timings,
        )

    def _follow(self, column: str | None, schema: pa.Schema) -> str | None:
        """The output column that is the input's `column`, untouched."""
        if column is None:
            return None
        for item in self.items:
            if item.column and item.column.lower() == column.lower():
                return item.alias or column
        stars = [item.tree for item in self.items if item.is_plain_star and not item.tree["qualified_exclude_list"]]
        changed = ([*star["exclude_list"], *(part["key"] for part in star["replace_list"])] for star in stars)
        starred = any(column.lower() not in map(str.lower, names) for names in changed)
        return column if starred and column in passed_through(self.items, self.input.schema, schema) else None


@dataclass(frozen=True, eq=False)
class UniqueKey(PlanNode):
    """The same updating rows, which these columns are known to tell apart."""

    input: PlanNode
    columns: tuple[str, ...]
    label = "key"

    def derive(self, *given: Properties) -> Properties:
        return replace(given[0], key=self.columns)


@dataclass(frozen=True)
class ViewOrder:
    """`rows` are a query's result, with any further columns that the ORDER BY list `by` reads."""

    rows: PlanNode
    by: str


@dataclass(frozen=True, eq=False)
class Query(PlanNode):
    """The result of `ssc.sql`, in which any column that equals event time counts as that. Only a view has `order`."""

    input: PlanNode
    order: ViewOrder | None = None
    label = "sql"

    def derive(self, *given: Properties) -> Properties:
        [rows], timings = given, given[0].all_timings
        times = (name for name in rows.schema.names if (own := timings.get(name)) and own.is_event_time)
        closed = {name for name, timing in timings.items() if timing.closed and timing.is_exact}
        return replace(
            rows, time_column=next(times, None), window_columns=rows.window_columns | closed, timings=timings
        )


@dataclass(frozen=True, eq=False)
class Watermark(PlanNode):
    """Takes a column as event time."""

    input: PlanNode
    column: str
    delay_us: int
    idle_ms: int | None
    lateness_us: int = 0

    @property
    def label(self) -> str:
        lateness = f", allowedLateness={format_us(self.lateness_us)}" if self.lateness_us else ""
        return f"withWatermark({self.column}, {format_us(self.delay_us)}{lateness})"

    def derive(self, *given: Properties) -> Properties:
        zoned = getattr(given[0].schema.field(self.column).type, "tz", None) is not None
        return Properties(
            given[0].schema, timed=True, zoned=zoned, time_column=self.column, lateness_us=self.lateness_us
        )


@dataclass(frozen=True, eq=False)
class Upsert(PlanNode):
    """The latest row of each key, by `orders` and then by arrival, unless it meets the condition for a `deletion`."""

    input: PlanNode
    keys: Sequence[str]
    orders: Sequence[Expression]
    deletion: Expression | None
    label: str

    @property
    def by_event_time(self) -> bool:
        """Whether rows are ordered first by their event time."""
        given = self.input.properties
        return bool(given.timed and given.time_column and self.orders and self.orders[0].column == given.time_column)

    def derive(self, *given: Properties) -> Properties:
        return Properties(given[0].schema, tuple(self.keys))


@dataclass(frozen=True, eq=False)
class ChangeEvents(Upsert):
    """The table behind a source whose rows say for themselves which of them delete, and where they stand in a log."""

    name: str
    fails: bool


@dataclass(frozen=True, eq=False)
class Changelog(PlanNode):
    """The table behind a source that marks its retractions. A batch of those may span several versions of a row."""

    input: Scan
    label = "current rows"

    def derive(self, *given: Properties) -> Properties:
        return Properties(given[0].schema, NO_KEY)


@dataclass(frozen=True, eq=False)
class RowIds(PlanNode):
    """Adds a column that is a unique key."""

    input: PlanNode
    column = "_row_id"
    label = "row ids"

    def derive(self, *given: Properties) -> Properties:
        return Properties(given[0].schema.append(pa.field(self.column, pa.string())), (self.column,))


@dataclass(frozen=True, eq=False)
class Changes(PlanNode):
    """A stream's changelog, as an appending stream."""

    input: PlanNode
    label = "changes"

    def derive(self, *given: Properties) -> Properties:
        return Properties(pa.schema([*given[0].schema, ("_batch", pa.int64()), ("_deleted", pa.bool_())]))


@dataclass(frozen=True, eq=False)
class Union(PlanNode):
    """Columns are matched by name. It updates, with no key, if a side does. It has event time only if both do."""

    left: PlanNode
    right: PlanNode
    label = "union"

    def derive(self, *given: Properties) -> Properties:
        left, right = given
        names = quote_all(left.schema.names)
        schema = describe(f"SELECT {names} FROM l UNION ALL SELECT {names} FROM r", l=left.schema, r=right.schema)
        if left.updates or right.updates:
            return Properties(schema, NO_KEY, all(side.updates and side.snapshots for side in given))
        return Properties(
            schema,
            timed=left.timed and right.timed,
            zoned=left.zoned or right.zoned,
            time_column=left.time_column if left.time_column == right.time_column else None,
            timings={name: own for name, own in left.all_timings.items() if right.all_timings.get(name) == own},
            lateness_us=min(left.lateness_us, right.lateness_us),
        )


@dataclass(frozen=True, eq=False)
class Aggregate(PlanNode):
    """A row for each group: its window's bounds, its keys, then the `items`.

    `emit` is the output mode, if the user has chosen one. A key is forgotten `ttl_us` after its last row.
    """

    input: PlanNode
    keys: Sequence[Key]
    window: windows.Window | None
    items: Sequence[Expression]
    emit: str | None
    label: str
    ttl_us: int | None = None
    copies: Copies | None = None

    @property
    def lateness_us(self) -> int:
        """The allowed lateness, if the step acts on time, and does not just keep its windows open for longer."""
        is_corrected = self.emit is None and not isinstance(self.window, windows.CountedWindow | None)
        is_trailing = isinstance(self.window, windows.TrailingWindow)
        return self.input.properties.lateness_us if is_corrected or is_trailing else 0

    @property
    def updates(self) -> bool:
        """Whether it retracts rows."""
        return self.bounds is None or self.emit == "updates" or self.lateness_us > 0

    @cached_property
    def spec(self) -> AggregateSpec:
        """What its aggregates need."""
        given = self.input.properties
        return self.spec_over(given.schema.append(pa.field(TIME, pa.int64())) if given.timed else given.schema)

    def spec_over(self, schema: pa.Schema) -> AggregateSpec:
        """The same, for rows with other hidden columns."""
        # Where groups overlap or merge, a value that is new to one may be known to another.
        tallies = self.updates and not isinstance(self.window, windows.SlidingWindow | windows.SessionWindow)
        return AggregateSpec(schema, self.keys, self.items, self.label, tallies=tallies)

    @property
    def bounds(self) -> pa.DataType | None:
        """The type of its windows' start and end, if they have them."""
        if self.window is None or isinstance(self.window, windows.TrailingWindow):
            return None
        is_counted = isinstance(self.window, windows.CountedWindow)
        return pa.int64() if is_counted else pa.timestamp("us", "UTC" if self.input.properties.zoned else None)

    def derive(self, *given: Properties) -> Properties:
        closes = self.bounds is not None and pa.types.is_timestamp(self.bounds)
        fixed = [WINDOW_START, WINDOW_END] if closes else []
        if isinstance(self.window, windows.SessionWindow):  # Its end moves while it is open, and its event time too.
            fixed = [] if self.updates else [WINDOW_END]
        key = (*([] if self.bounds is None else [WINDOW_START]), *(key.field.name for key in self.keys))
        return Properties(
            result_schema(self.spec, self.bounds),
            key=key if self.updates else None,
            snapshots=self.bounds is None,
            timed=closes,
            zoned=given[0].zoned,
            window_columns=frozenset(fixed),
            timings={} if self.updates else result_timings(self.window),
        )


@dataclass(frozen=True, eq=False)
class Distinct(PlanNode):
    """The first row for each value of `columns`; with `within_us`, of those that are so near in event time.

    The rows of an updating stream have no order of arrival, so the first is the least, column by column.
    """

    input: PlanNode
    columns: Sequence[str]
    within_us: int | None = None

    @property
    def label(self) -> str:
        return f"dropDuplicates({', '.join(sorted(self.columns))})"  # Their order means nothing, so it may be edited.

    def derive(self, *given: Properties) -> Properties:
        [rows] = given
        return (
            Properties(rows.schema, tuple(name for name in rows.schema.names if name in self.columns))
            if rows.updates
            else rows
        )


@dataclass(frozen=True, eq=False)
class TopN(PlanNode):
    """The first `n` rows of each group, by `orders` of a value and a direction, with their places in `rank`."""

    input: PlanNode
    n: int
    orders: Sequence[tuple[Expression, str]]
    per: Sequence[Key]
    rank: str
    label: str
    rank_in_key: bool = True

    @property
    def expires(self) -> bool:
        """Whether each group is a window, which is forgotten once it closes."""
        return any(key.expression.column in self.input.properties.window_columns for key in self.per)

    def derive(self, *given: Properties) -> Properties:
        schema = given[0].schema
        key = [key.expression.column if key.expression.column in schema.names else None for key in self.per]
        key += [self.rank] if self.rank_in_key else []
        return Properties(schema.append(pa.field(self.rank, pa.int64())), tuple(key), snapshots=not self.expires)


@dataclass(frozen=True, eq=False)
class Over(PlanNode):
    """Adds calls with `OVER`, each partitioned by the window and by `keys` at least."""

    input: PlanNode
    window: windows.TumblingWindow
    keys: Sequence[Key]
    calls: Sequence[Expression]
    label: str

    def derive(self, *given: Properties) -> Properties:
        [rows], timings = given, given[0].all_timings
        if self.window != SAME_WINDOW:  # The rows now have their window's event time.
            bounds = result_timings(self.window)
            timings = {name: bounds[old.bound] for name, old in timings.items() if old.window == self.window}
        schema = describe(f"SELECT *, {', '.join(call.text for call in self.calls)} FROM {ROWS}", **{ROWS: rows.schema})
        return Properties(schema, timed=True, zoned=rows.zoned, timings=timings)


@dataclass(frozen=True, eq=False)
class Join(PlanNode):
    """Between streams, `bounds` are those of the right event time minus the left; without them, any times match."""

    left: PlanNode
    right: PlanNode
    spec: JoinSpec
    bounds: tuple[int, int] | None = None
    is_cross: bool = False
    """Whether its key is a constant, for lack of an equality."""
    has_grace: bool = True
    """Whether a row behind the watermark is still taken in for as long as a partner of it could come."""

    @property
    def has_table(self) -> bool:
        """Whether its right side is a table, and not a stream."""
        return isinstance(self.right, Values | Lookup)

    @property
    def is_regular(self) -> bool:
        """Whether it is a join of two streams that retracts rows."""
        appends = not any(side.properties.updates for side in self.inputs) and self.spec.how in ("inner", "semi")
        return not (self.has_table or self.bounds or appends)

    @cached_property
    def multiplies(self) -> bool:
        """Whether its right side is a table in which one row could match several."""
        if not (isinstance(self.right, Values) and self.spec.gives_pairs):
            return False
        key = self.spec.on[RIGHT]
        present = " AND ".join(f"{quote_all([name])} IS NOT NULL" for name in key)
        repeated = f"SELECT 1 FROM t WHERE {present} GROUP BY {quote_all(key)} HAVING count(*) > 1 LIMIT 1"
        return bool(query(repeated, t=self.right.rows))

    @property
    def label(self) -> str:
        reach = f" within {format_bounds(*self.bounds)}" if self.bounds else " at any time, keeping every row"
        return self.spec.label + ("" if self.has_table else reach)

    def derive(self, *given: Properties) -> Properties:
        """A pair has the left row's event time, or in a right join the right row's. A nullable column has no timing."""
        (left, right), spec = given, self.spec
        if left.updates and self.multiplies:
            return Properties(spec.schema, NO_KEY, left.snapshots)
        if left.updates and self.has_table and spec.how != "inner" and spec.condition and spec.condition.udfs:
            return Properties(spec.schema, left.key, left.snapshots)  # It becomes a regular join.
        if self.has_table:
            return replace(left, schema=spec.schema)
        if self.is_regular:
            return Properties(spec.schema, self._key(left.unique_key, right.unique_key))
        if self.bounds is None:
            return Properties(spec.schema)
        theirs = {spec.renamed[name]: own for name, own in right.all_timings.items() if name in spec.renamed}
        time_column, timings = left.time_column, left.all_timings
        if spec.how == "right":
            shown = spec.renamed | {other: own for own, other in spec.merged.items()}
            time_column, timings = shown.get(right.time_column or ""), theirs
        elif spec.how == "full":
            time_column, timings = None, {}
        elif spec.how == "inner":
            low, high = self.bounds
            shifted = {name: Timing(own.low + low, own.high + high) for name, own in theirs.items()}
            timings = {**timings, **(shifted if low or high else theirs)}
        zoned, lateness_us = left.zoned or right.zoned, min(left.lateness_us, right.lateness_us)
        return Properties(spec.schema, None, True, True, zoned, time_column, timings=timings, lateness_us=lateness_us)

    def _key(self, ours: tuple[str, ...] | None, theirs: tuple[str, ...] | None) -> tuple[str | None, ...]:
        """A side keeps its key if its rows have at most one partner each. Otherwise a pair has both keys."""
        spec = self.spec
        equals = {} if spec.how == "left" else dict(zip(spec.on[RIGHT], spec.on[LEFT], strict=True))
        equals = {old: name for old, name in equals.items() if spec.how == "inner" or name in spec.merged}
        shown = None if theirs is None else tuple(equals.get(name) or spec.renamed.get(name) for name in theirs)
        if spec.how == "full":
            return NO_KEY
        if not spec.gives_pairs or (spec.how != "right" and theirs is not None and {*theirs} <= {*spec.on[RIGHT]}):
            return NO_KEY if ours is None else ours
        if spec.how != "left" and ours is not None and {*ours} <= {*spec.on[LEFT]}:
            return NO_KEY if shown is None else shown
        if ours is None or theirs is None or shown is None:
            return NO_KEY
        if spec.how == "left":  # A merged key is the left row's, and says nothing more of the right one.
            shown = tuple(name for name, old in zip(shown, theirs, strict=True) if old not in spec.merged.values())
        return tuple(dict.fromkeys([*ours, *shown]))


@dataclass(frozen=True, eq=False)
class AsofJoin(PlanNode):
    """Gives each left row the latest right row that is at least `lag_us` older, and at most `within_us`.

    If the right rows are a versioned table's, `log` has the whole log, followed by what orders it, and `keys` has the
    log's column for each right column that is a part of the table's key.
    """

    left: PlanNode
    right: PlanNode
    spec: JoinSpec
    within_us: int | None
    lag_us: int = 0
    log: Project | None = None
    keys: Mapping[str, str] | None = None

    @property
    def label(self) -> str:
        return f"{self.spec.label} {'at any age' if self.within_us is None else f'within {format_us(self.within_us)}'}"

    def derive(self, *given: Properties) -> Properties:
        left, right = given[:2]
        zoned = left.zoned or right.zoned
        return replace(left, schema=self.spec.schema, zoned=zoned, window_columns=frozenset(), lateness_us=0)


@dataclass(frozen=True, eq=False)
class Versions(PlanNode):
    """The `log` of a versioned `table`, for an as-of join. One that starts afresh also gets the table's rows."""

    log: PlanNode
    table: Upsert

    @property
    def label(self) -> str:
        return f"versions of {self.table.label}"


@dataclass(frozen=True, eq=False)
class ProcessingTimeJoin(PlanNode):
    """Matches each left row once, with the right rows that stand at the end of its batch."""

    left: PlanNode
    right: PlanNode
    spec: JoinSpec

    @property
    def label(self) -> str:
        return self.spec.label + ("" if self.spec.how == "inner" else f", {self.spec.how}")

    def derive(self, *given: Properties) -> Properties:
        return replace(given[0], schema=self.spec.schema)


@dataclass(frozen=True, eq=False)
class Map(PlanNode):
    """The rows that a user's function makes of any share of its input. Its `columns` may have been `inferred`."""

    input: PlanNode
    function: Function
    columns: pa.Schema
    inferred: bool
    rejecting: Rejecting | None
    preserves_key: bool = False

    @property
    def label(self) -> str:
        return self.function.label

    @cached_property
    def results(self) -> Results:
        """Event time carries on through the column that holds it, or through a window's end."""
        if (given := self.input.properties).updates:
            return Results(self.columns, None)
        by_window = WINDOW_END in given.window_columns
        return Results.of(self.columns, WINDOW_END, 1) if by_window else Results.of(self.columns, given.time_column)

    def derive(self, *given: Properties) -> Properties:
        [rows] = given
        if not rows.updates:
            return replace(_of_results(self.results, rows), lateness_us=rows.lateness_us)
        if not self.preserves_key:
            return Properties(self.columns, NO_KEY, rows.snapshots)
        windows = rows.window_columns.intersection(rows.unique_key or ())
        return replace(rows, schema=self.columns, time_column=None, window_columns=windows, timings={})


@dataclass(frozen=True, eq=False)
class Process(PlanNode):
    """The rows that a user's processor makes of each key's rows, state and timers."""

    input: PlanNode
    keys: Sequence[str]
    processor: Any
    columns: pa.Schema
    ttl_us: int | None
    label: str

    @cached_property
    def results(self) -> Results:
        """Event time carries on through the column that holds it."""
        return Results.of(self.columns, self.input.properties.time_column)

    def derive(self, *given: Properties) -> Properties:
        return _of_results(self.results, given[0])


@dataclass(frozen=True, eq=False)
class Predict(PlanNode):
    """Adds a model's answer. `build(parent, schema)` makes the step, whose output has that schema."""

    input: PlanNode
    column: pa.Field
    build: Callable[[Node, pa.Schema], Node]
    label: str

    def derive(self, *given: Properties) -> Properties:
        return replace(given[0], schema=given[0].schema.append(self.column))


@dataclass(frozen=True, eq=False)
class Write(PlanNode):
    """Output to a sink, after `screen` has rejected the rows that it cannot take. It may wait for `every_ms`."""

    input: PlanNode
    sink: EngineSink
    label: str
    screen: Callable[..., Any] | None = None
    every_ms: int | None = None


@dataclass(frozen=True, eq=False)
class View(PlanNode):
    """Keeps a stream's rows for the driver to read. The `sort_columns` are not shown."""

    input: PlanNode
    max_rows: int | None
    sort_columns: frozenset[str] = frozenset()
    label = "toMemory"


@dataclass(frozen=True, eq=False)
class Export(PlanNode):
    """Hands appended rows to a callback, a DStream or a model. `build(parent)` makes that step."""

    input: PlanNode
    build: Callable[[Node], Node]
    label: str


def as_stream(node: PlanNode) -> PlanNode:
    """A table that never changes as a stream. Any other node stays as it is."""
    return Static(node.rows) if isinstance(node, Values) else node


def _of_results(results: Results, given: Properties) -> Properties:
    time_column = None if results.before_us else results.time_column
    return Properties(results.columns, timed=bool(results.time_column), zoned=given.zoned, time_column=time_column)
