"""Rules, in DuckDB's SQL, for the values that a column of a narrower type would refuse, round or cut."""

import pyarrow as pa

from dstream.connectors.databases.dialect import within
from dstream.connectors.staged import Rule
from dstream.expr.database import quote


def is_text(kind: pa.DataType) -> bool:
    """Whether its values are strings."""
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_dictionary(kind)


def is_number(kind: pa.DataType) -> bool:
    """Whether it is an integer, a float or a decimal."""
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def integer(field: pa.Field, bits: int, shown: str, *, signed: bool = True) -> list[Rule] | None:
    """For a column of whole numbers."""
    if not (pa.types.is_integer(field.type) or getattr(field.type, "scale", None) == 0):
        return None
    if pa.types.is_signed_integer(field.type) and signed and field.type.bit_width <= bits:
        return []
    low = -(2 ** (bits - 1)) if signed else 0
    return [within(field, low, low + 2**bits - 1, shown)]


def double(field: pa.Field, shown: str) -> list[Rule] | None:
    """For a column of doubles, which holds every whole number of up to 53 bits."""
    return [] if pa.types.is_floating(field.type) else integer(field, 54, shown)


def decimal(field: pa.Field, precision: int, scale: int, shown: str) -> list[Rule] | None:
    """For a column of decimals. A float stands for the shortest decimal that reads back as it."""
    kind, name, digits, rules = field.type, field.name, precision - scale, []
    if not is_number(kind):
        return None
    text, is_float = f"{quote(name)}::varchar", pa.types.is_floating(kind)
    if is_float or getattr(kind, "precision", 20) - getattr(kind, "scale", 0) > digits:
        whole = f"length(ltrim(split_part({text}, '.', 1), '-0')) > {digits}"
        unfit = f"abs({text}::double) >= 1e{min(digits, 308)}" if is_float else whole
        rules.append(Rule([name], unfit, f"{name} is out of range for a column of type {shown}"))
    if is_float or getattr(kind, "scale", 0) > scale:
        mantissa = f"split_part({text}, 'e', 1)"
        places = f"length(rtrim(replace({mantissa}, '.', ''), '0')) - length(split_part({mantissa}, '.', 1))"
        exponent = f"coalesce(try_cast(split_part({text}, 'e', 2) AS integer), 0)"
        why = f"{name} would be rounded by a column of type {shown}; use round({quote(name)}, {scale})"
        rules.append(Rule([name], f"{quote(name)} <> 0 AND {places} - {exponent} > {scale}", why))
    return rules


def characters(field: pa.Field, most: int, *, is_padded: bool) -> list[Rule]:
    """For `varchar(n)`, or for `char(n)`, which keeps no trailing space."""
    name, text = field.name, f"{quote(field.name)}::varchar"
    rules = [Rule([name], f"length({text}) > {most}", f"{name} is over {most} characters long")]
    padded = Rule([name], f"suffix({text}, ' ')", f"{name} ends in a space, which a column of type char would drop")
    return [*rules, padded] if is_padded else rules


def seconds(field: pa.Field, places: int, shown: str) -> list[Rule]:
    """For a column of times that keeps only so many decimal places."""
    if places >= 6 or pa.types.is_date(field.type):
        return []
    unfit = f"microsecond({quote(field.name)}) % {10 ** (6 - places)} <> 0"
    return [Rule([field.name], unfit, f"{field.name} would be rounded by a column of type {shown}")]


def size(name: str, kind: pa.DataType, text: str) -> str:
    """SQL for a value's bytes, given SQL for its `text`."""
    return f"coalesce({f'octet_length({quote(name)})' if pa.types.is_binary(kind) else f'strlen({text})'}, 0)"
