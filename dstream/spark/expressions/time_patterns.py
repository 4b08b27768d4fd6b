"""Java's date patterns, such as `yyyy-MM-dd HH:mm`, as SQL that prints or reads a time. Other letters are refused."""

import re
from collections.abc import Iterator

from dstream.core import codes
from dstream.expr.database import literal
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions.templates import fill
from dstream.spark.expressions.values import Value, instant, let, local_time

_TOKEN = re.compile(r"([A-Za-z])\1*|'(?:[^']|'')*'|.", re.DOTALL)
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_STRFTIME = {
    "yy": "%y",
    "M": "%-m",
    "MM": "%m",
    "MMM": "%b",
    "MMMM": "%B",
    "d": "%-d",
    "dd": "%d",
    "D": "%-j",
    "DDD": "%j",
    "E": "%a",
    "EE": "%a",
    "EEE": "%a",
    "EEEE": "%A",
    "a": "%p",
    "H": "%-H",
    "HH": "%H",
    "h": "%-I",
    "hh": "%I",
    "m": "%-M",
    "mm": "%M",
    "s": "%-S",
    "ss": "%S",
    "SSS": "%g",
    "SSSSSS": "%f",
    "yyyy": "%Y",
}
_NUMBERS = {"y": "year({0})", "D": "dayofyear({0})", "k": "(hour({0}) + 23) % 24 + 1", "K": "hour({0}) % 12"}
_NUMBERS |= {"Q": "quarter({0})", "q": "quarter({0})"}
_FIXED = ("yyyy", "MM", "dd", "HH", "mm", "ss", "SSS", "SSSSSS")
_OFFSETS = {"X": r"[+-]\d\d(?:\d\d)?", "XX": r"[+-]\d{4}", "XXX": r"[+-]\d\d:\d\d"}


def _tokens(pattern: str) -> Iterator[tuple[str, str]]:
    """Each run of one letter or each bracket, as (it, ""), and the text between, as ("", it)."""
    for found in _TOKEN.finditer(pattern):
        token = found[0]
        if token in "'{}#":
            raise analysis(codes.INVALID_ARGUMENT, f"The date pattern {pattern!r} has a stray {token}.", "Quote it.")
        if found[1] or token in "[]":
            yield token.replace("L", "M"), ""
        else:
            yield "", (token[1:-1].replace("''", "'") or "'") if token[0] == "'" else token


def _refusal(field: str, pattern: str) -> Exception:
    remedy = "Quote it if it is text. To read a time without that part, cut the part off first, as with substring()."
    return unsupported(f"{field!r} in the date pattern {pattern!r}", remedy)


def print_time(time: Value | str, pattern: str, zone: str) -> str:
    """SQL for a TIMESTAMPTZ as text."""

    def text(at: str) -> str:
        local, parts, plain = local_time(at, zone), [], ""
        for field, words in _tokens(pattern):
            if field in _STRFTIME or field in "[]":
                plain += _STRFTIME.get(field, words.replace("%", "%%"))
                continue
            if not (piece := _printed(field, at, local, zone)):
                raise _refusal(field, pattern)
            parts += [f"strftime({local}, {literal(plain)})"] * bool(plain) + [piece]
            plain = ""
        parts += [f"strftime({local}, {literal(plain)})"] * bool(plain)
        return f"({' || '.join(parts)})" if parts else f"if({at} IS NULL, NULL, '')"

    return let(time, text)


def _printed(field: str, at: str, local: str, zone: str) -> str | None:
    letter, width = field[0], len(field)
    if letter in _NUMBERS and width <= (3 if letter == "y" else 2):
        return f"printf('%0{width}d', {_NUMBERS[letter].format(local)})"
    if letter == "S" and width <= 9:
        return f"rpad(strftime({local}, '%f'), {width}, '0')"
    if field in ("QQQ", "qqq"):
        return f"('Q' || quarter({local}))"
    if letter == "z" and width <= 3 and zone in ("UTC", "Etc/UTC"):
        return f"if({at} IS NULL, NULL, 'UTC')"
    if letter not in "XxZ" or width > 3:
        return None
    minutes = f"((epoch_us({local}) - epoch_us({at})) // 60000000)"
    colon = ":" if field in ("XXX", "xxx") else ""
    rest = f"printf('{colon}%02d', abs({{0}}) % 60)"
    rest = f"if({{0}} % 60 = 0, '', {rest})" if field in "Xx" else rest
    offset = f"(printf('%s%02d', if({{0}} < 0, '-', '+'), abs({{0}}) // 60) || {rest})"
    return fill(f"if({{0}} = 0, 'Z', {offset})" if letter == "X" else offset, minutes)


def read_time(text: Value | str, pattern: str, zone: str | None) -> str:
    """SQL for the TIMESTAMPTZ that text spells, or null. With no `zone` it is the TIMESTAMP, whatever its offset."""
    regex, letters = _reader(pattern)
    names = ", ".join(f"'g{at}'" for at in range(len(letters) + 1))

    def time(groups: str) -> str:
        found = {field[0]: (field, f"struct_extract({groups}, 'g{at}')") for at, field in enumerate(letters, 1)}
        local, checks = _local(found)
        if "X" in found:
            digits = f"rpad(replace(substr({found['X'][1]}, 2), ':', ''), 4, '0')"
            size = f"CAST({digits} AS BIGINT)"
            checks.append(f"{size} <= 1800 AND {size} % 100 < 60")
            ahead = f"if({found['X'][1]} LIKE '-%', -60000000, 60000000) * ({size} // 100 * 60 + {size} % 100)"
            shifted = f"make_timestamptz(epoch_us({local}) - {ahead})"
            local = f"if({found['X'][1]} = '', {instant(local, zone)}, {shifted})" if zone else local
        elif zone:
            local = instant(local, zone)
        checks.insert(0, f"struct_extract({groups}, 'g0') != ''")
        return f"try(CASE WHEN {' AND '.join(checks)} THEN {local} END)"

    def read(given: str) -> str:
        sql = f"list_transform([regexp_extract({given}, {literal(regex)}, [{names}])], lambda _vg: {time('_vg')})[1]"
        if "yyyy" not in letters or not {field for field, _ in _tokens(pattern)} <= {"", *_FIXED}:
            return sql
        # strptime is far quicker, and agrees on text that has every digit.
        shape = "".join(rf"\d{{{len(field)}}}" if field else _plain(words) for field, words in _tokens(pattern))
        spelled = "".join(_STRFTIME.get(field, words.replace("%", "%%")) for field, words in _tokens(pattern))
        quick = f"try_strptime(if(regexp_full_match({given}, {literal(shape)}), {given}, NULL), {literal(spelled)})"
        return f"coalesce({instant(quick, zone) if zone else quick}, {sql})"

    return let(text, read)


def _plain(words: str) -> str:
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in words)


def _reader(pattern: str) -> tuple[str, list[str]]:
    """A regular expression with a group for the whole and one for each field, and those fields."""
    regex, fields, depth, is_open = "", list[str](), 0, False
    for token, words in _tokens(pattern):
        if token in ("[", "]") and (depth := depth + (1 if token == "[" else -1)) >= 0:
            regex += "(?:" if token == "[" else ")?"
        elif not token:
            regex += _plain(words)
            is_open = False
        else:
            field = "X" * (2 if token[0] == "Z" else len(token)) if token[0] in "xZ" else token
            piece = _field_regex(token, field)
            # Java reads a number of no fixed width as far as it can, where a regular expression would share digits.
            if not piece or any(field[0] == other[0] for other in fields) or (is_open and piece == r"\d+"):
                raise _refusal(token, pattern)
            regex, is_open = f"{regex}({piece})", is_open or piece == r"\d+"
            fields.append(field)
    letters = {field[0] for field in fields}
    if len(letters & set("HhkK")) > 1 or ("D" in letters and letters & set("Md")):
        raise unsupported(f"the date pattern {pattern!r}, which gives one field twice")
    return f"(?i)^({regex}{')?' * depth})$", fields


def _field_regex(token: str, field: str) -> str | None:
    letter, width = field[0], len(field)
    if letter == "X":
        return ("Z|" * (token[0] == "X") + _OFFSETS[field]) if len(token) <= 3 else None
    if field in ("MMM", "MMMM"):
        return "|".join(month[: 3 if width == 3 else None] for month in _MONTHS)
    if letter == "S" and width <= 9:
        return rf"\d{{1,{width}}}"
    if letter in "yMdHhkKms" and width <= 2 or field in ("yyyy", "D", "DDD"):  # noqa: RUF021
        return r"\d+" if width == 1 else rf"\d{{{width}}}"
    return "am|pm" if field == "a" else None


def _local(found: dict[str, tuple[str, str]]) -> tuple[str, list[str]]:
    """SQL for the TIMESTAMP of some fields, which fails if there is no such day, and what else must hold."""

    def number(letter: str, default: int) -> str:
        return (
            f"CAST(coalesce(nullif({found[letter][1]}, ''), '{default}') AS BIGINT)"
            if letter in found
            else str(default)
        )

    year = f"2000 + {number('y', -30)}" if found.get("y", [""])[0] == "yy" else number("y", 1970)
    month = number("M", 1)
    if len(found.get("M", [""])[0]) > 2:
        month = f"coalesce(list_position({[name[:3] for name in _MONTHS]}, lower(left({found['M'][1]}, 3))), 1)"
    day = f"make_date({year}, {month}, {number('d', 1)})"
    checks = [f"{number(letter, 0)} < 60" for letter in "ms" if letter in found]
    if "D" in found:
        day = f"({day} + CAST({number('D', 1)} - 1 AS INTEGER))"
        checks.append(f"year({day}) = {year}")
    is_pm = f"(upper({found['a'][1]}) = 'PM')" if "a" in found else "FALSE"
    hour = f"12 * CAST({is_pm} AS BIGINT)"
    for letter, (least, most) in {"H": (0, 23), "k": (1, 24), "K": (0, 11), "h": (1, 12)}.items():
        if letter in found:
            given = number(letter, most if least else 0)
            checks.append(f"{given} BETWEEN {least} AND {most}")
            hour = f"{given} % 12 + {hour}" if most <= 12 else f"{given} % 24"
            checks += [f"({found['a'][1]} = '' OR {is_pm} = ({hour} >= 12))"] if most > 12 and "a" in found else []
    fraction = f" + CAST(rpad({found['S'][1]}, 6, '0') AS BIGINT)" if "S" in found else ""
    seconds = f"(({hour}) * 3600 + {number('m', 0)} * 60 + {number('s', 0)})"
    return f"make_timestamp(epoch_us({day}) + {seconds} * 1000000{fraction})", checks
