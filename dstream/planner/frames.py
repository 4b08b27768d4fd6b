"""Which rows a call with `OVER` reads, where its order is event time and it can do without the whole partition.

Nothing here may claim too much. A call that is not understood is run over whole partitions, which is always right.
"""

from dstream.expr.syntax import Tree
from dstream.expr.trees import function_of, whole_number
from dstream.operators.aggregate.grids import DAY_US
from dstream.operators.over.calls import RANKS, VALUES, counts_rows, excludes_peers
from dstream.operators.over.ordered import Reach
from dstream.planner.properties import Properties
from dstream.planner.times import interval, timing_of

_MOST_ROWS = 2**60


def reach_of(call: Tree, rows: Properties) -> Reach | None:
    """What the call reads, if it can append each of these rows once the watermark settles it."""
    if rows.updates or not call["orders"] or (slack_us := _slack_us(call["orders"][0], rows)) is None:
        return None
    function, arguments = function_of(call)
    is_aggregate = call["type"] == "WINDOW_AGGREGATE" and function not in ("fill", "ntile", "percent_rank", "cume_dist")
    if not is_aggregate and (call["arg_orders"] or any(argument["name"] for argument in call["arguments"])):
        return None
    if function in RANKS:
        return Reach()
    present = arguments[0] if call["ignore_nulls"] and not is_aggregate else None
    count = _count(arguments[1]) if arguments[1:] and not is_aggregate else 1
    if count is None:
        return None
    if function in ("lag", "lead"):
        return Reach(last=count, present=present) if function == "lag" else Reach(next=count, present=present)
    if not (is_aggregate or function in VALUES) or (bounds := _bounds(call, slack_us)) is None:
        return None
    if present and bounds["next"]:  # A frame counts the rows with nulls too.
        return None
    is_open = call["start"] == "UNBOUNDED_PRECEDING"
    if is_open and not is_aggregate:
        bounds["last" if function == "last_value" else "first"] = count
    return Reach(**bounds, present=present, is_running=is_open and is_aggregate)


def _slack_us(order: Tree, rows: Properties) -> int | None:
    """If the order is that of event time, by how much two values' distance may differ from their event times'."""
    timing = timing_of(order["expression"], rows.all_timings, rows.schema)
    if not (rows.timed and timing) or order["type"] == "DESCENDING":
        return None
    is_in_step = timing.is_exact or timing.is_event_time or (timing.closed and timing.window)
    return timing.high - timing.low if is_in_step else None


def _bounds(call: Tree, slack_us: int) -> dict[str, int] | None:
    """How far a frame goes each way, leaving aside a start at the partition's first row."""
    if call["end"] == "UNBOUNDED_FOLLOWING" or (counts_rows(call) and excludes_peers(call)):
        return None
    bounds = dict.fromkeys(["rows_before", "next", "us_before", "us_after"], 0)
    for kind, amount in ((call["start"], call["start_expr"]), (call["end"], call["end_expr"])):
        if not kind.startswith("EXPR_"):
            continue
        if kind.endswith("_ROWS") and (size := _count(amount)) is not None:
            name = "rows_before" if "PRECEDING" in kind else "next"
        elif kind.endswith("_RANGE") and (length := interval(amount, or_text=True)) and min(length) >= 0:
            name, size = (
                "us_before" if "PRECEDING" in kind else "us_after",
                length[0] * 31 * DAY_US + length[1] + slack_us,
            )
        else:
            return None
        bounds[name] = max(bounds[name], size)
    return bounds


def _count(tree: Tree) -> int | None:
    number = whole_number(tree)
    return number if number is not None and 0 <= number <= _MOST_ROWS else None
