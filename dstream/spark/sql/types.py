"""`pyspark.sql.types`: the data types, and `Row`. `expressions.storage` maps them to Arrow, DuckDB and Python."""

import json
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from dstream.spark.errors import PySparkAttributeError, PySparkTypeError, PySparkValueError

__all__ = [
    "ArrayType",
    "BinaryType",
    "BooleanType",
    "ByteType",
    "CalendarIntervalType",
    "DataType",
    "DateType",
    "DayTimeIntervalType",
    "DecimalType",
    "DoubleType",
    "FloatType",
    "IntegerType",
    "LongType",
    "MapType",
    "NullType",
    "Row",
    "ShortType",
    "StringType",
    "StructField",
    "StructType",
    "TimestampNTZType",
    "TimestampType",
    "YearMonthIntervalType",
]


class DataType:
    """The base of the data types."""

    _simple: ClassVar[str] = ""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    @classmethod
    def typeName(cls) -> str:
        """The type's name in JSON."""
        return cls.__name__.removesuffix("Type").lower()

    def simpleString(self) -> str:
        """The type as `dtypes` shows it."""
        return self._simple or self.typeName()

    def jsonValue(self) -> Any:
        """The type as the values that JSON holds."""
        return self.typeName()

    def json(self) -> str:
        """The type as JSON text."""
        return json.dumps(self.jsonValue(), separators=(",", ":"), sort_keys=True)

    @classmethod
    def fromDDL(cls, ddl: str) -> "DataType":
        """The type that text such as `array<int>` or `a INT, b STRING` names."""
        from dstream.spark.expressions.ddl import parse_type

        return parse_type(ddl)


class NullType(DataType):
    """The type of a bare NULL."""

    @classmethod
    def typeName(cls) -> str:
        return "void"


class AtomicType(DataType):
    """A type that has no parts."""


class NumericType(AtomicType):
    """A number."""


class IntegralType(NumericType):
    """A whole number."""


class FractionalType(NumericType):
    """A number that may have a fraction."""


class DatetimeType(AtomicType):
    """A date or a timestamp."""


class StringType(AtomicType):
    """Text."""


class BinaryType(AtomicType):
    """Bytes."""


class BooleanType(AtomicType):
    """True or false."""


class DateType(DatetimeType):
    """A day of the calendar."""


class TimestampType(DatetimeType):
    """An instant, which is read and shown in the session's time zone."""


class TimestampNTZType(DatetimeType):
    """A date and a time of day, in no zone."""

    @classmethod
    def typeName(cls) -> str:
        return "timestamp_ntz"


class ByteType(IntegralType):
    """An integer of 8 bits."""

    _simple = "tinyint"


class ShortType(IntegralType):
    """An integer of 16 bits."""

    _simple = "smallint"


class IntegerType(IntegralType):
    """An integer of 32 bits."""

    _simple = "int"


class LongType(IntegralType):
    """An integer of 64 bits."""

    _simple = "bigint"


class FloatType(FractionalType):
    """A floating-point number of 32 bits."""


class DoubleType(FractionalType):
    """A floating-point number of 64 bits."""


class DecimalType(FractionalType):
    """An exact number of `precision` digits, of which `scale` follow the point."""

    def __init__(self, precision: int = 10, scale: int = 0) -> None:
        self.precision, self.scale = precision, scale

    def __repr__(self) -> str:
        return f"DecimalType({self.precision},{self.scale})"

    def simpleString(self) -> str:
        return f"decimal({self.precision},{self.scale})"

    jsonValue = simpleString


class CalendarIntervalType(DataType):
    """Months, days and microseconds."""

    @classmethod
    def typeName(cls) -> str:
        return "interval"


class AnsiIntervalType(AtomicType):
    """An interval from one unit down to another."""

    units: ClassVar[tuple[str, ...]]

    def __init__(self, startField: int | None = None, endField: int | None = None) -> None:
        self.startField = startField or 0
        last = len(self.units) - 1 if startField is None else startField
        self.endField = last if endField is None else endField
        if not 0 <= self.startField <= self.endField < len(self.units):
            raise PySparkValueError(f"{type(self).__name__} cannot run from field {startField} to field {endField}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.startField}, {self.endField})"

    def simpleString(self) -> str:
        return "interval " + " to ".join(dict.fromkeys([self.units[self.startField], self.units[self.endField]]))

    jsonValue = simpleString


class DayTimeIntervalType(AnsiIntervalType):
    """A length of time, which is a `timedelta` in Python."""

    units = ("day", "hour", "minute", "second")
    DAY, HOUR, MINUTE, SECOND = range(4)


class YearMonthIntervalType(AnsiIntervalType):
    """A number of months."""

    units = ("year", "month")
    YEAR, MONTH = range(2)


class ArrayType(DataType):
    """A list of values of one type."""

    def __init__(self, elementType: DataType, containsNull: bool = True) -> None:
        self.elementType, self.containsNull = _checked(elementType), containsNull

    def __repr__(self) -> str:
        return f"ArrayType({self.elementType!r}, {self.containsNull})"

    def simpleString(self) -> str:
        return f"array<{self.elementType.simpleString()}>"

    def jsonValue(self) -> Any:
        return {"type": "array", "elementType": self.elementType.jsonValue(), "containsNull": self.containsNull}

    @classmethod
    def fromJson(cls, json: dict[str, Any]) -> "ArrayType":
        """The reverse of `jsonValue`."""
        return cls(_from_json(json["elementType"]), json["containsNull"])


class MapType(DataType):
    """Values of one type, by keys of another."""

    def __init__(self, keyType: DataType, valueType: DataType, valueContainsNull: bool = True) -> None:
        self.keyType, self.valueType = _checked(keyType), _checked(valueType)
        self.valueContainsNull = valueContainsNull

    def __repr__(self) -> str:
        return f"MapType({self.keyType!r}, {self.valueType!r}, {self.valueContainsNull})"

    def simpleString(self) -> str:
        return f"map<{self.keyType.simpleString()},{self.valueType.simpleString()}>"

    def jsonValue(self) -> Any:
        parts = {"keyType": self.keyType.jsonValue(), "valueType": self.valueType.jsonValue()}
        return {"type": "map", **parts, "valueContainsNull": self.valueContainsNull}

    @classmethod
    def fromJson(cls, json: dict[str, Any]) -> "MapType":
        """The reverse of `jsonValue`."""
        return cls(_from_json(json["keyType"]), _from_json(json["valueType"]), json["valueContainsNull"])


class StructField(DataType):
    """One field of a struct, or one column."""

    def __init__(
        self, name: str, dataType: DataType, nullable: bool = True, metadata: dict[str, Any] | None = None
    ) -> None:
        if not isinstance(name, str):
            raise PySparkTypeError(f"A field's name is a string, not {name!r}.")
        self.name, self.dataType, self.nullable, self.metadata = name, _checked(dataType), nullable, metadata or {}

    def __repr__(self) -> str:
        return f"StructField('{self.name}', {self.dataType!r}, {self.nullable})"

    def simpleString(self) -> str:
        return f"{self.name}:{self.dataType.simpleString()}"

    def jsonValue(self) -> Any:
        kind = self.dataType.jsonValue()
        return {"name": self.name, "type": kind, "nullable": self.nullable, "metadata": self.metadata}

    @classmethod
    def fromJson(cls, json: dict[str, Any]) -> "StructField":
        """The reverse of `jsonValue`."""
        return cls(json["name"], _from_json(json["type"]), json.get("nullable", True), json.get("metadata"))


class StructType(DataType):
    """Named fields in order: a schema, or the type of a `Row`."""

    def __init__(self, fields: list[StructField] | None = None) -> None:
        self.fields = list(fields or ())
        if not all(isinstance(field, StructField) for field in self.fields):
            raise PySparkTypeError("StructType takes a list of StructField.")

    @property
    def names(self) -> list[str]:
        """The names of the fields."""
        return [field.name for field in self.fields]

    def fieldNames(self) -> list[str]:
        """The names of the fields."""
        return self.names

    def add(
        self,
        field: str | StructField,
        data_type: str | DataType | None = None,
        nullable: bool = True,
        metadata: dict[str, Any] | None = None,
    ) -> "StructType":
        """Append a field to this struct, and return the struct."""
        if not isinstance(field, StructField):
            if data_type is None:
                raise PySparkValueError(f"The field {field!r} needs a data type.")
            field = StructField(
                field, _from_json(data_type) if isinstance(data_type, str) else data_type, nullable, metadata
            )
        self.fields.append(field)
        return self

    def __iter__(self) -> Iterator[StructField]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, str):
            return {field.name: field for field in reversed(self.fields)}[key]
        return StructType(self.fields[key]) if isinstance(key, slice) else self.fields[key]

    def __repr__(self) -> str:
        return f"StructType({self.fields!r})"

    def simpleString(self) -> str:
        return f"struct<{','.join(field.simpleString() for field in self.fields)}>"

    def treeString(self, maxDepth: int = 2**31 - 1) -> str:
        """The schema as `printSchema` shows it."""
        return "".join(f"{line}\n" for line in ["root", *_tree(self, " |", maxDepth if maxDepth > 0 else 2**31)])

    def toDDL(self) -> str:
        """The schema as text that `fromDDL` reads."""
        from dstream.spark.expressions.ddl import field_ddl

        return ",".join(map(field_ddl, self.fields))

    def toNullable(self) -> "StructType":
        """The same schema, with nulls allowed at every depth."""
        from dstream.spark.expressions.coercion import as_nullable

        return StructType([StructField(each.name, as_nullable(each.dataType), True, each.metadata) for each in self])

    def jsonValue(self) -> Any:
        return {"type": "struct", "fields": [field.jsonValue() for field in self.fields]}

    @classmethod
    def fromJson(cls, json: dict[str, Any]) -> "StructType":
        """The reverse of `jsonValue`."""
        return cls([StructField.fromJson(field) for field in json["fields"]])


class Row(tuple[Any, ...]):
    """A tuple whose values have names. `Row("a", "b")` can be called with values, to make rows of those fields."""

    __fields__: list[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Row":
        if args and kwargs:
            raise PySparkValueError("A Row takes its values either by position or by name, not both.")
        return make_row(list(kwargs), kwargs.values()) if kwargs else tuple.__new__(cls, args)

    def asDict(self, recursive: bool = False) -> dict[str, Any]:
        """The values by name. With `recursive`, rows inside it become dicts too."""
        if not hasattr(self, "__fields__"):
            raise PySparkTypeError("This Row has no field names, so it cannot become a dict.")
        return dict(zip(self.__fields__, map(_plain, self) if recursive else self, strict=False))

    def __call__(self, *args: Any) -> "Row":
        if len(args) > len(self):
            raise PySparkValueError(f"{self!r} has {len(self)} fields, and was given {len(args)} values.")
        return make_row(list(self), args)

    def __contains__(self, item: object) -> bool:
        return item in self.__fields__ if hasattr(self, "__fields__") else super().__contains__(item)

    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, int | slice):
            return super().__getitem__(item)
        if item not in self.__fields__:
            raise PySparkValueError(f"The row has no field {item!r}.", f"It has: {', '.join(self.__fields__)}.")
        return super().__getitem__(self.__fields__.index(item))

    def __getattr__(self, item: str) -> Any:
        if item.startswith("__"):
            raise AttributeError(item)
        if item not in vars(self).get("__fields__", ()):
            raise PySparkAttributeError(f"The row has no field {item!r}.")
        return self[item]

    def __setattr__(self, key: str, value: Any) -> None:
        if key != "__fields__":
            raise RuntimeError("A Row cannot be changed.")
        vars(self)[key] = value

    def __reduce__(self) -> Any:
        return (make_row, (self.__fields__, tuple(self))) if hasattr(self, "__fields__") else (Row, tuple(self))

    def __repr__(self) -> str:
        if not hasattr(self, "__fields__"):
            return f"<Row({', '.join(map(repr, self))})>"
        return f"Row({', '.join(f'{name}={value!r}' for name, value in zip(self.__fields__, self, strict=False))})"


def make_row(names: list[str], values: Any) -> Row:
    """A row of these fields, whose names may repeat. Rows may share one list of names."""
    row = tuple.__new__(Row, values)
    vars(row)["__fields__"] = names
    return row


def _plain(value: Any) -> Any:
    if isinstance(value, Row):
        return value.asDict(True)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _checked(kind: DataType) -> DataType:
    if not isinstance(kind, DataType):
        raise PySparkTypeError(f"{kind!r} is not a data type.", "Give an instance, such as StringType().")
    return kind


def _from_json(value: Any) -> DataType:
    if isinstance(value, str):
        return DataType.fromDDL(re.sub(r"^null$", "void", value))
    classes: dict[str, Any] = {"array": ArrayType, "map": MapType, "struct": StructType}
    if value["type"] not in classes:
        raise PySparkValueError(f"A schema in JSON has the unknown type {value['type']!r}.")
    return classes[value["type"]].fromJson(value)


def _tree(kind: DataType, prefix: str, depth: int) -> Iterator[str]:
    parts: list[tuple[str, DataType, str, bool]] = []
    if isinstance(kind, StructType):
        parts = [(field.name, field.dataType, "nullable", field.nullable) for field in kind]
    elif isinstance(kind, ArrayType):
        parts = [("element", kind.elementType, "containsNull", kind.containsNull)]
    elif isinstance(kind, MapType):
        parts = [
            ("key", kind.keyType, "", False),
            ("value", kind.valueType, "valueContainsNull", kind.valueContainsNull),
        ]
    for name, part, flag, allowed in parts if depth > 0 else ():
        shown = part.jsonValue() if isinstance(part, AtomicType) else part.typeName()
        yield f"{prefix}-- {name}: {shown}" + (f" ({flag} = {str(allowed).lower()})" if flag else "")
        yield from _tree(part, f"{prefix}    |", depth - 1)
