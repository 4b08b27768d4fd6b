"""`pyspark.sql.Column`, which holds an expression's tree in `node`.

`node_of(x)` reads an argument for which a string names a column, and `operand(x)` one for which it is a literal.
`call("upper", x)` is a function of the table, and `lambda_of(f)` the argument of a higher-order one.
"""

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from dstream.spark.errors import PySparkTypeError, PySparkValueError
from dstream.spark.expressions import tree
from dstream.spark.expressions.ddl import parse_type
from dstream.spark.expressions.literals import literal_of
from dstream.spark.sql.types import DataType

if TYPE_CHECKING:
    from dstream.spark.sql.window import WindowSpec

_lambda_depth = ContextVar("lambda_depth", default=0)


def _operator(name: str, doc: str = "", *, swapped: bool = False) -> Callable[..., "Column"]:
    def method(self: "Column", other: Any) -> "Column":
        return _apply(name, other, self) if swapped else _apply(name, self, other)

    method.__doc__ = doc
    return method


def _order(ascending: bool, nulls_first: bool) -> Callable[["Column"], "Column"]:
    def method(self: "Column") -> "Column":
        return Column(tree.SortOrder(self.node, ascending, nulls_first))

    method.__doc__ = f"Sort {'up' if ascending else 'down'}, with nulls {'first' if nulls_first else 'last'}."
    return method


class Column:
    """An expression over the columns of a DataFrame."""

    __slots__ = ("node",)

    def __init__(self, node: tree.Node) -> None:
        self.node = node

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", swapped=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swapped=True)
    __and__, __rand__ = _operator("and"), _operator("and")
    __or__, __ror__ = _operator("or"), _operator("or")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("="), _operator("!=")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    eqNullSafe = _operator("<=>", "Equality, in which a null equals a null.")
    bitwiseAND = _operator("&", "The bits that are set in both.")
    bitwiseOR = _operator("|", "The bits that are set in either.")
    bitwiseXOR = _operator("^", "The bits that are set in just one.")
    contains = _operator("contains", "Whether the text has this in it.")
    startswith = _operator("startswith", "Whether the text starts with this.")
    endswith = _operator("endswith", "Whether the text ends with this.")
    like = _operator("like", "Whether the text matches a pattern with `%` and `_`.")
    ilike = _operator("ilike", "`like`, in any letter case.")
    rlike = _operator("rlike", "Whether a regular expression matches some of the text.")

    asc = asc_nulls_first = _order(True, True)
    asc_nulls_last = _order(True, False)
    desc = desc_nulls_last = _order(False, False)
    desc_nulls_first = _order(False, True)

    def __neg__(self) -> "Column":
        return _apply("negative", self)

    def __invert__(self) -> "Column":
        return _apply("not", self)

    def isNull(self) -> "Column":
        """Whether it is null."""
        return _apply("isnull", self)

    def isNotNull(self) -> "Column":
        """Whether it is not null."""
        return _apply("isnotnull", self)

    def isNaN(self) -> "Column":
        """Whether it is NaN."""
        return _apply("isnan", self)

    def isin(self, *cols: Any) -> "Column":
        """Whether it equals one of these values, which may come as one list or set."""
        return _apply("in", self, *(cols[0] if len(cols) == 1 and isinstance(cols[0], list | set) else cols))

    def between(self, lowerBound: Any, upperBound: Any) -> "Column":
        """Whether it lies between two bounds, or on one."""
        return (self >= lowerBound) & (self <= upperBound)

    def substr(self, startPos: "int | Column", length: "int | Column") -> "Column":
        """A part of the text, whose first character is at 1."""
        if type(startPos) is not type(length) or not isinstance(startPos, int | Column):
            raise PySparkTypeError("substr takes two integers, or two columns.")
        return _apply("substr", self, startPos, length)

    def getItem(self, key: Any) -> "Column":
        """An array's element, counted from 0, a map's value or a struct's field."""
        return self[key]

    def getField(self, name: Any) -> "Column":
        """A struct's field."""
        return self[name]

    def withField(self, fieldName: str, col: "Column") -> "Column":
        """The struct, with a field added or replaced."""
        return _apply("with_field", self, fieldName, _column(col, "withField"))

    def dropFields(self, *fieldNames: str) -> "Column":
        """The struct, without these fields."""
        return _apply("drop_fields", self, *fieldNames)

    def __getitem__(self, key: Any) -> "Column":
        if not isinstance(key, slice):
            return _apply("[]", self, key)
        if key.step is not None:
            raise PySparkValueError("A slice of a column cannot have a step.")
        return self.substr(key.start, key.stop)

    def __getattr__(self, item: str) -> "Column":
        if item.startswith("__"):
            raise AttributeError(item)
        return self[item]

    def alias(self, *alias: str, **kwargs: Any) -> "Column":
        """Name it. A generator, such as `explode` of a map, takes a name for each column."""
        metadata = kwargs.pop("metadata", None)
        if kwargs or not alias or not all(isinstance(name, str) for name in alias):
            raise PySparkTypeError("alias takes names as strings, and no keyword but metadata.")
        return Column(tree.Alias(self.node, alias, metadata))

    name = alias

    def cast(self, dataType: DataType | str) -> "Column":
        """Convert it to another type."""
        return Column(tree.Cast(self.node, parse_type(dataType)))

    astype = cast

    def try_cast(self, dataType: DataType | str) -> "Column":
        """Convert it to another type, or to null if it cannot be."""
        return Column(tree.Cast(self.node, parse_type(dataType), safe=True))

    def when(self, condition: "Column", value: Any) -> "Column":
        """Add a branch to `functions.when`."""
        return self._branch("when", _column(condition, "when"), value)

    def otherwise(self, value: Any) -> "Column":
        """The value of `functions.when` if no condition holds."""
        return self._branch("otherwise", value)

    def over(self, window: "WindowSpec") -> "Column":
        """Evaluate an aggregate or a window function over the rows around each row."""
        from dstream.spark.sql.window import WindowSpec

        if not isinstance(window, WindowSpec):
            raise PySparkTypeError(f"over takes a WindowSpec, not {type(window).__name__}.")
        return Column(tree.Over(self.node, window.partition, window.order, window.frame))

    def transform(self, f: Callable[["Column"], "Column"]) -> "Column":
        """What a function makes of this column."""
        return f(self)

    def __iter__(self) -> Iterator[Any]:
        raise PySparkTypeError("A Column is not iterable.", "Use the functions of pyspark.sql.functions on it.")

    def __contains__(self, item: Any) -> bool:
        raise PySparkValueError("`in` cannot look inside a Column.", "Use contains or array_contains.")

    def __bool__(self) -> bool:
        raise PySparkValueError("A Column is neither true nor false.", "Write & for and, | for or, and ~ for not.")

    def __reduce__(self) -> Any:
        return Column, (self.node,)

    def __repr__(self) -> str:
        return f"Column<'{tree.describe(self.node)}'>"

    def _branch(self, method: str, *more: Any) -> "Column":
        if not (isinstance(self.node, tree.Call) and self.node.name == "when") or len(self.node.args) % 2:
            raise PySparkValueError(f"{method} can only follow when.")
        return Column(tree.Call("when", (*self.node.args, *map(operand, more))))


def operand(value: Any) -> tree.Node:
    """A column's tree, or any other value as a literal."""
    return value.node if isinstance(value, Column) else literal_of(value)


def node_of(column: Any) -> tree.Node:
    """A column's tree, or that of the column that a string names."""
    if isinstance(column, str):
        return tree.parse_name(column)
    return column if isinstance(column, tree.Node) else _column(column, "This argument").node


def call(name: str, *args: Any, **options: Any) -> Column:
    """A function of the table. A string names a column, so wrap text in `operand`. Other values are literals."""
    nodes = (node_of(arg) if isinstance(arg, str | tree.Node) else operand(arg) for arg in args)
    return Column(tree.Call(name, tuple(nodes), **options))


def lambda_of(f: Callable[..., Column]) -> tree.Lambda:
    """A Python function of columns as a lambda."""
    depth = _lambda_depth.get()
    names = tuple(f"_{letter}_{depth}" for letter in "xyz"[: len(inspect.signature(f).parameters)])
    token = _lambda_depth.set(depth + 1)
    try:
        return tree.Lambda(names, _column(f(*(Column(tree.Name((name,))) for name in names)), "A lambda's result").node)
    finally:
        _lambda_depth.reset(token)


def _apply(name: str, *args: Any) -> Column:
    return Column(tree.Call(name, tuple(map(operand, args))))


def _column(value: Any, what: str) -> Column:
    if not isinstance(value, Column):
        raise PySparkTypeError(f"{what} needs a Column, not {type(value).__name__}.", "Wrap a constant in lit().")
    return value
