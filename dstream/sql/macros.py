"""What `tumble`, `hop` and `session` mean, as DuckDB macros. A stream must give what these give over the same rows."""

_OTHERS = "COLUMNS(lambda _ds_name: lower(_ds_name) NOT IN ('window_start', 'window_end', '_ds_at', '_ds_run'))"
# A cast would round nanoseconds up, and `epoch_us` takes none that have a time zone.
_WHEN = "if(typeof(_ds_when) LIKE '%NS', epoch_us(_ds_when::TIMESTAMP_NS), epoch_us(_ds_when::TIMESTAMPTZ))"
_BOUND = "cast_to_type(make_timestamp({}), date_trunc('day', _ds_when))"
_SIZE, _EVERY, _GAP = (f"epoch_us(_ds_{name}::INTERVAL)" for name in ("size", "every", "gap"))
_START = f"time_bucket(_ds_size::INTERVAL, {_BOUND.format(_WHEN)}, TIMESTAMP '1970-01-01')"

_DEFINITIONS = {
    "tumble": f"""tumble(_ds_source, _ds_when, _ds_size) AS TABLE
SELECT {_OTHERS}, {_START} AS window_start, {_START} + _ds_size::INTERVAL AS window_end
FROM query_table(_ds_source)""",
    "hop": f"""hop(_ds_source, _ds_when, _ds_size, _ds_every) AS TABLE
SELECT {_OTHERS}, _ds_at AS window_start, _ds_at + _ds_size::INTERVAL AS window_end
FROM (
    SELECT *, {
        _BOUND.format(f'''unnest(range(
        {_WHEN} - ({_WHEN} % {_EVERY} + {_EVERY}) % {_EVERY},
        {_WHEN} - {_SIZE},
        -{_EVERY}))''')
    } AS _ds_at
    FROM query_table(_ds_source))""",
    "session": f"""session(_ds_source, _ds_when, _ds_gap, _ds_key := NULL) AS TABLE
SELECT {_OTHERS},
    min(_ds_at.bound) OVER (PARTITION BY _ds_at.key, _ds_run) AS window_start,
    max(_ds_at.bound) OVER (PARTITION BY _ds_at.key, _ds_run) + _ds_gap::INTERVAL AS window_end
FROM (
    SELECT *, count(*) FILTER (_ds_at.pause >= {_GAP}) OVER (PARTITION BY _ds_at.key ORDER BY _ds_at.bound) AS _ds_run
    FROM (
        SELECT *, struct_pack(
            key := _ds_key,
            bound := {_BOUND.format(_WHEN)},
            pause := {_WHEN} - lag({_WHEN}) OVER (PARTITION BY _ds_key ORDER BY _ds_when)
        ) AS _ds_at
        FROM query_table(_ds_source)))""",
}

WINDOW_FUNCTIONS = frozenset(_DEFINITIONS)


def macros_for(*names: str) -> str:
    """The statements that define these window functions for one connection."""
    return "".join(f"CREATE OR REPLACE TEMP MACRO {_DEFINITIONS[name]};\n" for name in names)


MACROS = macros_for(*_DEFINITIONS)
"""Run this on a DuckDB connection whose time zone is UTC, and it takes the same text as `ssc.sql`."""
