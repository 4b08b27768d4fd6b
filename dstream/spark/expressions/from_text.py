"""SQL that reads text as Spark's casts do, and gives null for what they refuse.

DuckDB's casts take more (`1_000`, `2024/03/05`, `epoch`) and less (`2024-03`), so they only see text that a pattern has
passed. The usual spelling is tested first, since taking text apart is slow. Each function may repeat its argument.
"""

from dstream.spark.expressions.storage import sql_type
from dstream.spark.expressions.values import fail, instant, variable
from dstream.spark.sql import types as T

_SPACE = r"[\x00-\x20\x7f]*"
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_PLAIN_NUMBER = r"-?\d+(?:\.\d+)?"
_PLAIN_TIME = r"\d{4}-\d\d-\d\d[ T](?:[01]\d|2[0-3]):\d\d:\d\d(?:\.\d{1,6})?"
_REGIONS = "Africa|America|Antarctica|Asia|Atlantic|Australia|Europe|Indian|Pacific|Etc|US|Canada"
_ZONE = rf"(?:{_REGIONS})/[\w/+-]+|[ECMP]ST|[CEMW]ET|HST|IST|JST|BST|AST|NST|SST|CTT|ECT|AET"
_OFFSET = r"Z|(?:UTC|GMT|UT)|(?:UTC|GMT|UT)?([+-])(0?\d|1[0-8])(?::?([0-5]?\d))?"
_CLOCK = rf"([01]?\d|2[0-3])(?::([0-5]?\d)(?::([0-5]?\d)(?:\.(\d{{0,6}})\d*)? *(?:({_OFFSET})|({_ZONE}))?)?)?"
_TIMESTAMP = rf"\+?(\d{{4,6}})(?:-(\d\d?)(?:-(\d\d?)(?:[ T]{_CLOCK})?)?)?"
_TIMESTAMP_PARTS = ["y", "m", "d", "h", "i", "s", "f", "fixed", "sign", "oh", "om", "zone"]


def parse(text: str, to: T.DataType, zone: str, *, lenient: bool) -> str:
    """The value of some text. If `lenient`, a whole number may have a fraction, which is dropped."""
    kind = sql_type(to)
    match to:
        case T.BooleanType():
            word = f"lower({_part(text, '([a-zA-Z01]+)')})"
            return (
                f"CASE WHEN {word} IN ('t', 'true', 'y', 'yes', '1') THEN TRUE"
                f" WHEN {word} IN ('f', 'false', 'n', 'no', '0') THEN FALSE END"
            )
        case T.IntegralType():
            whole = _part(text, r"([+-]?\d+)")
            if lenient:
                whole = _part(f"regexp_replace({text}, '^(\\s*[+-]?)\\.', '\\10.')", r"([+-]?\d+)(?:\.\d*)?")
            return _either(text, r"-?\d+", kind, f"TRY_CAST({whole} AS {kind})")
        case T.DecimalType():
            return _either(text, _PLAIN_NUMBER, kind, f"TRY_CAST({_part(text, f'({_NUMBER})')} AS {kind})")
        case T.FractionalType():
            number = _part(text, rf"({_NUMBER}|[+-]NaN$|(?i:nan$|[+-]?inf(?:inity)?$))[fFdD]?".replace("$", r"\b"))
            return _either(text, _PLAIN_NUMBER, kind, f"TRY_CAST({number} AS {kind})")
        case T.DateType():
            pattern = r"\+?(\d{4,7})(?:-(\d\d?)(?:-(\d\d?)(?:[ T](?s:.*))?)?)?"
            return _either(text, r"\d{4}-\d\d-\d\d", kind, _with_parts(text, pattern, ["y", "m", "d"], _day("{0}")))
    return _timestamp(text, None if isinstance(to, T.TimestampNTZType) else zone)


def _timestamp(text: str, zone: str | None) -> str:
    def number(part: str) -> str:
        return f"CAST('0' || struct_extract({{0}}, '{part}') AS BIGINT)"

    seconds = f"{number('h')} * 3600 + {number('i')} * 60 + {number('s')}"
    fraction = "CAST(rpad(struct_extract({0}, 'f'), 6, '0') AS BIGINT)"
    local = f"({_day('{0}')} + to_microseconds(({seconds}) * 1000000 + {fraction}))"
    plain = f"TRY_CAST({text} AS TIMESTAMP)"
    if zone is None:
        return _either(text, _PLAIN_TIME, "TIMESTAMP", _with_parts(text, _TIMESTAMP, _TIMESTAMP_PARTS, local))
    ahead = f"if(struct_extract({{0}}, 'sign') = '-', -60000000, 60000000) * ({number('oh')} * 60 + {number('om')})"
    anywhere = (
        f"CASE WHEN struct_extract({{0}}, 'fixed') <> '' THEN make_timestamptz(epoch_us({local}) - {ahead})"
        f" WHEN struct_extract({{0}}, 'zone') <> '' THEN timezone(struct_extract({{0}}, 'zone'), {local})"
        f" ELSE {instant(local, zone)} END"
    )
    in_utc = instant(f"TRY_CAST(rtrim({text}, 'Z') AS TIMESTAMP)", "UTC")
    undated = fail("UNSUPPORTED_FEATURE", text, "' has no date, and dstream does not take it for today.'")
    return (
        f"CASE WHEN regexp_full_match({text}, '{_PLAIN_TIME}') THEN {instant(plain, zone)}"
        f" WHEN regexp_full_match({text}, '{_PLAIN_TIME}Z') THEN {in_utc}"
        rf" WHEN regexp_full_match({text}, 'T?([01]?\d|2[0-3])(:[0-5]?\d){{1,2}}(\.\d*)?') THEN {undated}"
        f" ELSE {_with_parts(text, _TIMESTAMP, _TIMESTAMP_PARTS, anywhere)} END"
    )


def _day(parts: str) -> str:
    year, month, day = (f"struct_extract({parts}, '{name}')" for name in "ymd")
    month, day = (f"coalesce(nullif({part}, ''), '1')" for part in (month, day))
    return f"TRY_CAST({year} || '-' || {month} || '-' || {day} AS DATE)"


def _either(text: str, usual: str, kind: str, otherwise: str) -> str:
    return f"CASE WHEN regexp_full_match({text}, '{usual}') THEN TRY_CAST({text} AS {kind}) ELSE {otherwise} END"


def _part(text: str, pattern: str) -> str:
    return f"regexp_extract({text}, '^{_SPACE}{pattern}{_SPACE}$', 1)"


def _with_parts(text: str, pattern: str, names: list[str], template: str) -> str:
    parts = variable(text, "parts")
    found = f"regexp_extract({text}, '^{_SPACE}{pattern}{_SPACE}$', {names})"
    return f"list_transform([{found}], lambda {parts}: {template.replace('{0}', parts)})[1]"
