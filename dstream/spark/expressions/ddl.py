"""Spark's types as text: `parse_type("a INT, b ARRAY<STRING>")`, and `type_ddl` the other way."""

import re
from typing import NoReturn

from dstream.core import codes
from dstream.spark.errors import PySparkTypeError, analysis, unsupported
from dstream.spark.sql import types as T

_TOKEN = re.compile(r"""`(?:[^`]|``)*`|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\w+|\S""")
_NAMES: dict[str, T.DataType] = {
    name: kind
    for names, kind in {
        "string": T.StringType(),
        "binary": T.BinaryType(),
        "boolean": T.BooleanType(),
        "tinyint byte": T.ByteType(),
        "smallint short": T.ShortType(),
        "int integer": T.IntegerType(),
        "bigint long": T.LongType(),
        "float real": T.FloatType(),
        "double": T.DoubleType(),
        "date": T.DateType(),
        "timestamp timestamp_ltz": T.TimestampType(),
        "timestamp_ntz": T.TimestampNTZType(),
        "void": T.NullType(),
    }.items()
    for name in names.split()
}


def parse_type(text: str | T.DataType) -> T.DataType:
    """One type, or a list of columns as a struct. A type that is given as an object is returned as it is."""
    if isinstance(text, T.DataType):
        return text
    if not isinstance(text, str):
        raise PySparkTypeError(f"{text!r} is not a data type.", 'Give one such as StringType() or "string".')
    reader = _Reader(text if text.strip() else "struct<>")
    first, second, third, *_ = [*map(str.lower, reader.tokens), "", "", ""]
    is_interval = first == "interval" and second in T.DayTimeIntervalType.units + T.YearMonthIntervalType.units
    is_type = second in ("", "<", "(") or (is_interval and third in ("", "to"))
    kind = reader.type() if is_type else reader.fields()
    reader.expect("")
    return kind


def parse_schema(text: str | T.DataType) -> T.StructType:
    """A list of columns."""
    kind = parse_type(text)
    if not isinstance(kind, T.StructType):
        raise analysis(codes.INVALID_SCHEMA, f"{text!r} is not a list of columns.", 'Give one such as "id INT".')
    return kind


def type_ddl(kind: T.DataType) -> str:
    """A type as Spark writes it in SQL, such as `ARRAY<INT>`."""
    if isinstance(kind, T.ArrayType):
        return f"ARRAY<{type_ddl(kind.elementType)}>"
    if isinstance(kind, T.MapType):
        return f"MAP<{type_ddl(kind.keyType)}, {type_ddl(kind.valueType)}>"
    if isinstance(kind, T.StructType):
        return f"STRUCT<{', '.join(field_ddl(field, ': ') for field in kind)}>"
    return kind.simpleString().upper()


def field_ddl(field: T.StructField, separator: str = " ") -> str:
    """A field as Spark writes it in SQL."""
    return f"{backquote(field.name)}{separator}{type_ddl(field.dataType)}{'' if field.nullable else ' NOT NULL'}"


def backquote(name: str) -> str:
    """A name as Spark SQL, quoted only if it must be."""
    return name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else f"`{name.replace('`', '``')}`"


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self.tokens = text, _TOKEN.findall(text)

    def type(self) -> T.DataType:
        word = self._next().lower()
        kind: T.DataType
        if word in _NAMES:
            return _NAMES[word]
        if word in ("decimal", "dec", "numeric"):
            return self._decimal()
        if word == "interval":
            return self._interval()
        if word in ("char", "varchar", "character", "variant", "time"):
            raise unsupported(f"the type {word.upper()}", "Use STRING.")
        if word not in ("array", "map", "struct"):
            self._fail(f"{word!r} is not a type" if word else "a type is missing")
        self.expect("<")
        if word == "struct":
            kind = T.StructType() if self.tokens[:1] == [">"] else self.fields()
        elif word == "array":
            kind = T.ArrayType(self.type())
        else:
            key = self.type()
            self.expect(",")
            kind = T.MapType(key, self.type())
        self.expect(">")
        return kind

    def fields(self) -> T.StructType:
        struct = T.StructType()
        while not struct.fields or self._accept(","):
            name = self._next()
            if not re.fullmatch(r"\w+|`.*`", name, re.DOTALL):
                self._fail("a field's name is missing")
            self._accept(":")
            kind, is_required = self.type(), self._accept("not")
            if is_required:
                self.expect("null")
            metadata = {"comment": self._next()[1:-1]} if self._accept("comment") else {}
            struct.add(name[1:-1].replace("``", "`") if name[0] == "`" else name, kind, not is_required, metadata)
        return struct

    def expect(self, token: str) -> None:
        if (found := self._next()).lower() != token:
            self._fail(
                f"it has {repr(found) if found else 'nothing'} where {repr(token) if token else 'the end'} belongs"
            )

    def _decimal(self) -> T.DataType:
        if not self._accept("("):
            return T.DecimalType()
        precision, scale = self._next(), self._next() if self._accept(",") else "0"
        self.expect(")")
        if not (precision.isdigit() and scale.isdigit() and int(scale) <= int(precision) and 0 < int(precision) <= 38):
            self._fail("a decimal has 1 to 38 digits, and a scale of no more than that")
        return T.DecimalType(int(precision), int(scale))

    def _interval(self) -> T.DataType:
        for family in (T.DayTimeIntervalType, T.YearMonthIntervalType):
            for start, unit in enumerate(family.units):
                if self._accept(unit):
                    end = self._next().lower() if self._accept("to") else unit
                    if end not in family.units[start:]:
                        self._fail(f"an interval cannot run from {unit} to {end}")
                    return family(start, family.units.index(end))
        return T.CalendarIntervalType()

    def _next(self) -> str:
        return self.tokens.pop(0) if self.tokens else ""

    def _accept(self, token: str) -> bool:
        return bool(self.tokens and self.tokens[0].lower() == token and self._next())

    def _fail(self, why: str) -> NoReturn:
        cause = f"{self._text!r} is not a type or a schema: {why}."
        raise analysis(codes.PARSE_ERROR, cause, 'Write one such as "id INT, tags ARRAY<STRING>".')
