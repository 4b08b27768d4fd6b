"""Everything that a plan may not combine, stated once. A node is checked as it is built, on the line that builds it."""

import re
from collections.abc import Sequence
from typing import TypeVar

import pyarrow as pa

from dstream.core import codes
from dstream.core.hashing import hashable
from dstream.expr.database import SqlError
from dstream.expr.schemas import check_names, format_schema, sql_type
from dstream.expr.syntax import Expression, Tree, is_aggregate, walk
from dstream.graph.contracts import IS_DELETED
from dstream.operators import windows
from dstream.operators.grouping import bind_orders, require_scalar
from dstream.operators.join.spec import RIGHT
from dstream.operators.projection import bind, check_types
from dstream.planner import nodes
from dstream.planner.nodes import PlanNode

N = TypeVar("N", bound=PlanNode)

_FINAL = 'aggregate over a window, with emit="final", so that each row comes once.'
MOVE_BEFORE = f"Move this step before the aggregate or top that updates its input. Or {_FINAL}"
CALL_CHANGES = (
    f"For a log with every version of each row, which is wrong to sum or count, call changes() first. Or {_FINAL}"
)
"""Only for a step that takes each row alone. One that combines rows would count every version."""

TAKE_WINDOWS_FIRST = (
    'Take windows first, and aggregate those. A window that feeds another needs emit="final". '
    "For windows of changing rows, which never close, use tumble() or hop() in SQL, "
    "or a key such as time_bucket(INTERVAL 1 HOUR, t)."
)

_MOST_TOP = 10**9
_BY_ARRIVAL = re.compile("first|last|list|array_agg|string_agg|group_concat|listagg|json_group_array|json_group_object")


def checked(node: N) -> N:
    """The node, unless it cannot be run or would give a wrong answer."""
    match node:
        case nodes.Filter(given, condition, label):
            _check_row_wise(given, [condition], label)
            _check_condition(given, condition, label)
            if given.properties.updates and condition.varies:
                raise codes.UPDATING_INPUT_UNSUPPORTED(
                    f"{label} cannot follow an updating stream, as its value would change while the row does not.",
                    "To test each version of a row once, make the value a column first, with withColumn().",
                )
        case nodes.Project(given, items, label):
            _check_row_wise(given, items, label)
            check_names(node.schema.names)
            check_types(given.schema, items, label)
        case nodes.Watermark(given, column):
            require_appending(given, "withWatermark")
            if not (pa.types.is_timestamp(kind := given.schema.field(column).type) or pa.types.is_date32(kind)):
                raise codes.TYPE_MISMATCH(
                    f"withWatermark needs a timestamp or a date, and {column} is {sql_type(kind).lower()}.",
                    f'Make one first, with withColumn("t", "epoch_ms({column}::bigint)") or "{column}::timestamptz".',
                )
        case nodes.Upsert():
            _check_upsert(node)
        case nodes.Changes() | nodes.Predict() | nodes.RowIds():
            check_names(node.schema.names)
        case nodes.Union():
            _check_union(node)
        case nodes.Aggregate():
            _check_aggregate(node)
        case nodes.Distinct(given, _, within_us) if within_us is not None:
            require_appending(given, "dropDuplicates with within", "Leave within out.")
            require_time(given, "dropDuplicates with within")
        case nodes.TopN(given, n, orders, per, rank, label):
            if n > _MOST_TOP:
                raise codes.INVALID_ARGUMENT(f"top's n can be up to {_MOST_TOP:,}, not {n:,}.")
            check_names([rank])
            bind_orders(given.schema, orders, per, label)
        case nodes.Join() | nodes.AsofJoin():
            _check_join(node)
        case nodes.ProcessingTimeJoin(left, _, spec):
            require_appending(left, "the left side of a lookup join", "Use a plain join, whose result updates.")
            if spec.keeps_unmatched(RIGHT):
                raise codes.UNSUPPORTED_JOIN(
                    f"a lookup join emits rows only for its left side, so it cannot be a {spec.how} join.",
                    "Make it an inner, left, semi or anti join. Or use a plain join, whose result updates.",
                )
        case nodes.Map(given) if node.preserves_key and given.properties.updates:
            _check_preserved_key(node)
        case nodes.Process(given) | nodes.Export(given):
            require_appending(given, node.label.partition("(")[0])
    _ = node.properties  # What cannot be bound fails here.
    return node


def require_appending(node: PlanNode, step: str, remedy: str = CALL_CHANGES) -> None:
    """Refuse an updating input."""
    if node.properties.updates:
        raise codes.UPDATING_INPUT_UNSUPPORTED(f"{step} does not support an updating input (retractions).", remedy)


def require_time(node: PlanNode, step: str) -> None:
    """Refuse an input with no watermark."""
    if not node.properties.timed:
        raise codes.MISSING_WATERMARK(
            f"{step} needs event time.",
            'Call withWatermark("time_column", "10s") first. A union needs it on both sides.',
        )


def check_window(node: PlanNode, window: windows.Window | None) -> None:
    """Refuse an input whose rows cannot be put in this window."""
    if window is not None:
        require_appending(node, window.text, TAKE_WINDOWS_FIRST)
        if not isinstance(window, windows.CountedWindow):
            require_time(node, window.text)


def check_emit(emit: str | None) -> None:
    """Refuse what is not an output mode."""
    if emit not in (None, "final", "updates"):
        raise codes.INVALID_ARGUMENT(f'emit is "final" or "updates", not {emit!r}.')


def minds_arrival(node: Tree) -> bool:
    """Whether an expression is an aggregate whose value depends on the order in which rows come."""
    return is_aggregate(node) and bool(_BY_ARRIVAL.fullmatch(node["function_name"])) and not node["order_bys"]["orders"]


def upsert_key(node: PlanNode, step: str) -> tuple[str, ...] | None:
    """The columns by which a sink finds a row, or `None` if the stream appends. A total has none, and one row."""
    if not node.properties.updates:
        return None
    if (key := node.properties.unique_key) is None:
        raise codes.MISSING_UPSERT_KEY(
            f"{step} finds a row by its key, and a part of this stream's key is dropped, changed or not a column.",
            "Keep the keys, window_start, and top's rank and per as plain columns; they may be renamed. "
            "In SQL, a top's rank is the row_number() of QUALIFY. "
            "After a union or a join that has no key, group the rows again. "
            "Or append changes(), for a log of every version.",
        )
    check_deletion_column(node, step)
    return key


def check_deletion_column(node: PlanNode, step: str) -> None:
    """Refuse a column with the name of the one that a sink gets if it upserts."""
    if IS_DELETED in map(str.lower, node.schema.names):
        raise codes.DUPLICATE_COLUMN(
            f"{step} marks deleted rows in a column named {IS_DELETED}.", "Rename the stream's own."
        )


def _check_row_wise(given: PlanNode, items: Sequence[Expression], label: str) -> None:
    for item in items:
        if any(map(is_aggregate, walk(item.tree))):
            raise codes.INVALID_EXPRESSION(
                f"{label} has an aggregate, which would cover only the rows that share a batch.",
                "Use groupBy(...).agg(...), with no keys for a total.",
            )


def _check_condition(given: PlanNode, condition: Expression, label: str) -> None:
    if condition.alias or bind(given.schema, [condition], label).types not in ([pa.bool_()], [pa.null()]):
        raise codes.TYPE_MISMATCH(f"{label} needs a condition that is true or false.", 'For example: "price > 10".')


def _check_preserved_key(node: nodes.Map) -> None:
    given, key = node.input.schema, node.input.properties.unique_key
    if key is None or any(given.field(name) not in node.columns for name in key):
        cause = (
            "its input has no unique key"
            if key is None
            else f"its schema lacks ({format_schema(pa.schema(map(given.field, key)))})"
        )
        raise codes.MISSING_UPSERT_KEY(f"{node.label} has preservesKey=True, and {cause}.", "Leave that out.")


def _check_upsert(node: nodes.Upsert) -> None:
    given, label, deletion = node.input, node.label, [node.deletion] if node.deletion else []
    require_appending(given, "upsertBy", "For one row of each key, use top(1, by=..., per=...).")
    _check_row_wise(given, [*node.orders, *deletion], label)
    for item in (*node.orders, *deletion):
        require_scalar(item, label)
    for condition in deletion:
        _check_condition(given, condition, f"{label}'s deleteWhen")
    orders = bind(given.schema, node.orders, label) if node.orders else []
    for field in (field for field in [*map(given.schema.field, node.keys), *orders] if not hashable(field.type)):
        raise codes.UNSUPPORTED_TYPE(
            f"{label} cannot compare {field.name}, which is {sql_type(field.type).lower()}.", "Use its parts instead."
        )


def _check_union(node: nodes.Union) -> None:
    left, right = node.left.properties, node.right.properties
    if left.timed and right.timed and not (left.updates or right.updates) and left.lateness_us != right.lateness_us:
        raise codes.INCOMPATIBLE_UNION(
            "the sides of the union differ in their allowedLateness, so a later window could not honour both.",
            "Give both the same, or call withWatermark after the union instead.",
        )
    both = f"The streams have ({format_schema(left.schema)}) and ({format_schema(right.schema)})."
    theirs = {field.name.lower(): field.type for field in right.schema}
    if {name.lower() for name in left.schema.names} != set(theirs):
        raise codes.INCOMPATIBLE_UNION("union needs the same columns in both streams.", both)
    for field in left.schema:  # SQL's own UNION would turn numbers into text.
        kinds = [kind for kind in (field.type, theirs[field.name.lower()]) if not pa.types.is_null(kind)]
        if len(set(map(pa.types.is_string, kinds))) > 1:
            raise codes.INCOMPATIBLE_UNION(f"union has {field.name} as text in only one stream.", both)
    try:
        _ = node.properties
    except SqlError as error:
        raise codes.INCOMPATIBLE_UNION(f"union: {error}", both) from None


def _check_aggregate(node: nodes.Aggregate) -> None:
    check_emit(node.emit)
    if node.bounds is None and node.emit == "final":
        raise codes.INVALID_WINDOW(
            'emit="final" needs a window that closes.', "Group by tumbling(), sliding(), session() or counted()."
        )
    if node.ttl_us:
        if node.window or not node.keys:
            raise codes.INVALID_ARGUMENT(
                "ttl forgets the keys of an aggregate with no window, and this one has a window or no keys.",
                "Leave it out. For results over recent rows alone, group by trailing().",
            )
        remedy = "Leave it out: a group goes with its last row. Give it to the aggregate that reads appended rows."
        require_appending(node.input, "agg with a ttl", remedy)
    check_window(node.input, node.window)
    if node.updates and node.spec.varies:
        raise codes.NONDETERMINISTIC_EXPRESSION(
            f"{node.label} has a result that would change while its group does not, and this stream updates.",
            "Work that out after changes().",
        )
    for item in (*node.items, *(key.expression for key in node.keys)) if node.input.properties.updates else ():
        if item.varies:
            cause = f"{node.label} cannot use {item.text}, which would change while its row does not."
            raise codes.NONDETERMINISTIC_EXPRESSION(cause)
        if any(map(minds_arrival, walk(item.tree))):
            raise codes.NONDETERMINISTIC_EXPRESSION(
                f"{item.text} depends on the order of rows, and those of an updating input have none.",
                "Give it one, as in list(x ORDER BY t).",
            )


def _check_join(node: nodes.Join | nodes.AsofJoin) -> None:
    spec, step = node.spec, "asofJoin" if isinstance(node, nodes.AsofJoin) else "a join within a time"
    if isinstance(node, nodes.Join) and node.has_table:
        if spec.keeps_unmatched(RIGHT):
            raise codes.UNSUPPORTED_JOIN(
                f"a {spec.how} join cannot keep the unmatched rows of an ssc.table(), which is loaded again.",
                "Put the stream on the left of an inner, left, semi or anti join, or pass the table itself.",
            )
        if not isinstance(node.right, nodes.Values):
            remedy = "Join a pandas or Arrow table, or an updating stream, instead. Or join before the stream updates."
            require_appending(node.left, "a join with ssc.table()", remedy)
        return
    if isinstance(node, nodes.AsofJoin) or node.bounds:
        for side, given in (("left", node.left), ("right", node.right)):
            require_appending(given, f"the {side} side of {step}", "Use join() with no bound in time.")
            require_time(given, f"the {side} side of {step}")
