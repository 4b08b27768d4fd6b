"""The members of `pyspark.sql.functions` that only pass their arguments on to a definition.

Each entry has a list of parameters, and the names that share it. `a=b` is a function whose definition has another name.
For a plain parameter a string names a column, and for one marked `'` it is a literal. `>` marks a lambda, and `!` a
parameter that we lack. One whose default is None is left out of the call unless it is given.
"""

import ast
import inspect
import re
from collections.abc import Callable
from typing import Any

from dstream.spark.errors import unsupported
from dstream.spark.sql.column import Column, call, lambda_of, operand

_SIGNATURES = [
    # Aggregates and window functions
    ("col", "count count_if sum try_sum avg mean=avg min max median product collect_list collect_set array_agg"),
    ("col", "stddev std stddev_samp stddev_pop variance var_samp var_pop skewness kurtosis"),
    ("col", "every bool_and some bool_or bit_and bit_or bit_xor"),
    ("col, rsd=None", "approx_count_distinct approxCountDistinct=approx_count_distinct"),
    ("col, ignorenulls=False", "first last"),
    ("col, ignoreNulls=None", "first_value last_value any_value"),
    ("col, !deterministic=False", "mode"),
    ("col, ord, !k=None", "max_by min_by"),
    ("col1, col2", "corr covar_pop covar_samp"),
    ("col, percentage, frequency=1", "percentile"),
    ("col, percentage, accuracy=10000", "percentile_approx approx_percentile"),
    ("", "row_number rank dense_rank percent_rank cume_dist"),
    ("n", "ntile"),
    ("col, offset=1, 'default=None", "lag lead"),
    # Arrays, maps and structs
    ("col", "explode explode_outer posexplode posexplode_outer inline inline_outer"),
    ("col", "size cardinality array_size array_min array_max array_distinct array_compact flatten reverse"),
    ("col", "map_keys map_values map_entries map_from_entries"),
    ("*cols", "array struct create_map=map map_concat named_struct arrays_zip stack concat"),
    ("col1, col2", "map_from_arrays array_union array_intersect array_except"),
    ("col, 'value", "array_contains array_position array_prepend array_append map_contains_key"),
    ("a1, a2", "arrays_overlap"),
    ("x, start, length", "slice"),
    ("col, 'delimiter, 'null_replacement=None", "array_join"),
    ("col, 'extraction", "element_at"),
    ("col, extraction", "try_element_at"),
    ("col, index", "get"),
    ("col, 'element", "array_remove"),
    ("col, asc=True", "sort_array"),
    ("col, !comparator=None", "array_sort"),
    ("col, count", "array_repeat"),
    ("start, stop, step=None", "sequence"),
    ("col, >f", "transform filter exists forall transform_keys transform_values map_filter"),
    ("col, initialValue, >merge, >finish=None", "aggregate reduce"),
    ("left, right, >f", "zip_with"),
    ("text, pairDelim=None, keyValueDelim=None", "str_to_map"),
    # Conditions
    ("col", "isnull isnotnull isnan typeof nullifzero zeroifnull"),
    ("*cols", "coalesce greatest least"),
    ("col1, col2", "nvl ifnull nullif nanvl equal_null"),
    ("col1, col2, col3", "nvl2"),
    ("col, 'errMsg=None", "assert_true"),
    ("'errMsg", "raise_error"),
    # Dates and times
    ("", "current_date curdate current_timestamp now localtimestamp current_timezone"),
    ("col", "year quarter month day dayofmonth dayofweek dayofyear weekday weekofyear dayname monthname"),
    ("col", "hour minute second unix_date unix_seconds unix_millis unix_micros"),
    ("col", "timestamp_seconds timestamp_millis timestamp_micros"),
    ("col, 'format=None", "to_date try_to_date to_timestamp"),
    ("col, format=None", "try_to_timestamp"),
    ("timestamp, format=None", "to_unix_timestamp to_timestamp_ltz to_timestamp_ntz"),
    ("timestamp, 'format='yyyy-MM-dd HH:mm:ss'", "from_unixtime"),
    ("timestamp, 'tz", "from_utc_timestamp to_utc_timestamp"),
    ("date, 'format", "date_format trunc"),
    ("'format, timestamp", "date_trunc"),
    ("field, source", "extract date_part datepart"),
    ("year, month, day", "make_date"),
    ("years, months, days, hours, mins, secs, timezone=None", "make_timestamp"),
    ("start, days", "date_add dateadd date_sub"),
    ("end, start", "datediff date_diff"),
    ("start, months", "add_months"),
    ("date1, date2, roundOff=True", "months_between"),
    ("date, 'dayOfWeek", "next_day"),
    ("date", "last_day"),
    ("days", "date_from_unix_date"),
    ("'unit, quantity, ts", "timestamp_add=timestampadd"),
    ("'unit, start, end", "timestamp_diff=timestampdiff"),
    ("timeColumn, 'gapDuration", "session_window"),
    ("windowColumn", "window_time"),
    # Numbers
    ("col", "abs sqrt cbrt exp expm1 ln log2 log10 log1p rint sign signum factorial negative negate=negative positive"),
    ("col", "sin cos tan asin acos atan sinh cosh tanh degrees radians bitwise_not=~ bitwiseNOT=~"),
    ("col1, col2", "pow=power power atan2 hypot"),
    ("", "e pi"),
    ("col, scale=None", "round bround"),
    ("col, !scale=None", "floor ceil ceiling"),
    ("dividend, divisor", "pmod"),
    ("left, right", "try_divide"),
    ("col, numBits", "shiftleft shiftright shiftrightunsigned"),
    ("!seed=None", "rand randn uuid"),
    # Text
    ("col", "upper lower initcap length octet_length bit_length ascii char"),
    ("str", "ucase lcase char_length character_length url_encode url_decode"),
    ("n", "chr"),
    ("'sep, *cols", "concat_ws"),
    ("'format, *cols", "format_string"),
    ("format, *cols", "printf"),
    ("col, d", "format_number"),
    ("str, pos, len", "substring"),
    ("str, pos, len=None", "substr"),
    ("str, len", "left right"),
    ("str, 'delim, count", "substring_index"),
    ("src, delimiter, partNum", "split_part"),
    ("str, 'substr, !start=None, !occurrence=None", "instr"),
    ("'substr, str, pos=1", "locate"),
    ("substr, str, start=None", "position"),
    ("col, len, 'pad", "lpad rpad"),
    ("str, trim=None", "btrim"),
    ("col, n", "repeat"),
    ("srcCol, 'matching, 'replace", "translate"),
    ("src, search, replace=None", "replace"),
    ("src, replace, pos, len=-1", "overlay"),
    ("left, right, !threshold=None", "levenshtein"),
    ("*inputs", "elt"),
    ("left, right", "contains"),
    ("str, prefix", "startswith"),
    ("str, suffix", "endswith"),
    ("str, pattern, escapeChar=None", "like ilike"),
    ("str, regexp", "rlike regexp regexp_like regexp_count regexp_substr"),
    ("str, 'pattern, limit=-1", "split"),
    ("str, 'pattern, idx", "regexp_extract"),
    ("str, regexp, idx=None", "regexp_extract_all"),
    ("string, 'pattern, 'replacement, !position=None", "regexp_replace"),
    # Encodings and JSON
    ("col", "base64 unbase64 hex unhex bin md5 sha sha1 crc32 json_array_length json_object_keys"),
    ("col, numBits", "sha2"),
    ("col, 'charset", "encode decode"),
    ("*cols", "hash"),
    ("col, 'path", "get_json_object"),
]
_TAKE_A_LIST = ("array", "struct", "create_map", "map_concat")


def _function(name: str, definition: str, parameters: str) -> Callable[..., Column]:
    found = re.findall(r"(['>!*]?)(\w+)(?:=([^,]+))?", parameters)
    marks, kind = {each: mark for mark, each, _ in found}, inspect.Parameter
    signature = inspect.Signature(
        [
            kind(each, kind.VAR_POSITIONAL)
            if mark == "*"
            else kind(each, kind.POSITIONAL_OR_KEYWORD, default=ast.literal_eval(default) if default else kind.empty)
            for mark, each, default in found
        ]
    )

    def function(*args: Any, **named: Any) -> Column:
        try:
            bound = signature.bind(*args, **named)
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        bound.apply_defaults()
        nodes: list[Any] = []
        for each, value in bound.arguments.items():
            mark, default = marks[each], signature.parameters[each].default
            if mark == "*":
                is_list = name in _TAKE_A_LIST and len(value) == 1 and isinstance(value[0], list | tuple | set)
                nodes += value[0] if is_list else value
            elif mark == "!" and value is not default:
                raise unsupported(f"the argument {each} of {name}", "Leave it out.")
            elif mark != "!" and not (value is None and default is None):
                nodes.append(operand(value) if mark == "'" else lambda_of(value) if mark == ">" else value)
        return call(definition, *nodes)

    vars(function)["__signature__"] = signature
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "dstream.spark.sql.functions", f"Spark's `{name}`, as a Column."
    return function


FUNCTIONS = {
    name: _function(name, definition or name, parameters)
    for parameters, names in _SIGNATURES
    for name, _, definition in (each.partition("=") for each in names.split())
}
