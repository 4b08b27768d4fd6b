"""What the built-in steps of a DStream do with a batch's RDD. `name` is shown in errors, stages and the dashboard."""

import operator
import os
import traceback
from datetime import datetime

from dstream.rdd import loops
from dstream.rdd.partitions import size
from dstream.rdd.rdd import RDD

_RULE = "-" * 43


def calling_line() -> str:
    """The nearest line outside dstream that has led to this call, such as `job.py:12`."""
    stack = traceback.walk_stack(None)
    frame, line = next(at for at in stack if not at[0].f_globals.get("__name__", "").startswith("dstream."))
    return f"{os.path.basename(frame.f_code.co_filename)}:{line}"


def under_one_key(name: str, rdd: RDD) -> RDD:
    """`(None, row)` for each row."""
    return rdd._own(name, loops.mapped, lambda row: (None, row))


def ones(name: str, rdd: RDD) -> RDD:
    """`(row, 1)` for each row."""
    return rdd._own(name, loops.mapped, lambda row: (row, 1))


def in_lists(name: str, rdd: RDD) -> RDD:
    """`(key, [value])` for each pair."""
    return rdd._own(name, loops.values_mapped, lambda value: [value], keeps_keys=True)


def nonzero_sizes(name: str, rdd: RDD) -> RDD:
    """The size of each partition that has rows."""
    return rdd._whole(name, lambda rows: [found] if (found := size(rows)) else [])


def reduce(func: loops.Function, name: str, rdd: RDD) -> RDD:
    """All the rows merged into one."""
    return under_one_key(name, rdd).reduceByKey(func, 1).values()


def count(name: str, rdd: RDD) -> RDD:
    """The number of rows."""
    return rdd._whole(name, lambda rows: [(None, size(rows))]).reduceByKey(operator.add, 1).values()


def count_by_value(num_partitions: int, name: str, rdd: RDD) -> RDD:
    """`(row, count)` for each distinct row."""
    return ones(name, rdd).reduceByKey(operator.add, num_partitions)


def print_batch(num: int, time: datetime, rdd: RDD) -> None:
    """The time and the first `num` rows, as PySpark prints them."""
    rows = rdd.take(num + 1)
    more = ["..."] if len(rows) > num else []
    print(_RULE, f"Time: {time}", _RULE, *rows[:num], *more, "", sep="\n", flush=True)
