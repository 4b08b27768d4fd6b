"""What every kind of join agrees on: which keys are equal, and which columns a pair of rows gives.

Keys are compared in the left side's type. A right key that this type cannot hold exactly equals no left key, so it
becomes null, and a null key matches nothing. No column is dropped but a right key that repeats the left one's name.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from dstream.core import codes
from dstream.core.columns import visible
from dstream.core.errors import JobError
from dstream.core.hashing import hashable
from dstream.core.matching import Mask
from dstream.expr.database import describe, query
from dstream.expr.schemas import check_names, find_column, sql_type
from dstream.expr.syntax import Expression
from dstream.operators.join.condition import Condition

On: TypeAlias = str | Sequence[str] | Mapping[str, str]

LEFT, RIGHT = 0, 1
KINDS = ("inner", "left", "right", "full", "semi", "anti")
_SPELLINGS = {"outer": "full", **{f"{kind}outer": kind for kind in ("left", "right", "full")}}
_SPELLINGS |= {"leftsemi": "semi", "leftanti": "anti"}


class KeyPairs(NamedTuple):
    """Keys as pairs of a left and a right column, in which a left column may come twice.

    In the pairs at the places `null_safe`, which have one type, null equals null.
    """

    columns: Sequence[tuple[str, str]]
    null_safe: frozenset[int] = frozenset()


class JoinSpec:
    """`on` has the key columns of each side, `renamed` the output's name for each right column that it shows.

    `merged` maps a left key to the right key of the same name; the two make one output column. Nothing is merged if
    `suffix` is instead the name for each right column that is wanted. A pair must also meet `condition`, if one is
    given: SQL over the left columns and those names.
    """

    def __init__(
        self,
        step: str,
        left: pa.Schema,
        right: pa.Schema,
        on: On | KeyPairs,
        how: str,
        suffix: str | Mapping[str, str],
        condition: Expression | None = None,
    ) -> None:
        self.how = _parse_how(how)
        self.sides = left, right = visible(left), visible(right)
        pairs = on.columns if isinstance(on, KeyPairs) else parse_on(step, left, right, on)
        self.on = [ours for ours, _ in pairs], [theirs for _, theirs in pairs]
        self.null_safe = on.null_safe if isinstance(on, KeyPairs) else frozenset()
        self.key_schema = pa.schema(
            (f"_ds_on{at}", _key_type(step, left.field(ours), right.field(theirs)))
            for at, (ours, theirs) in enumerate(pairs)
        )
        if isinstance(suffix, Mapping):
            self.merged, names = {}, dict(suffix)
        else:
            self.merged = {ours: theirs for ours, theirs in pairs if ours.lower() == theirs.lower()}
            shown = [name for name in right.names if name not in self.merged.values() and self.gives_pairs]
            names = _rename(step, left.names, shown, suffix)
        self.renamed = names if self.gives_pairs else {}
        self.condition = None if condition is None else Condition(step, condition, left.names, names)
        self.schema = pa.schema(
            [(field.name, self._shown_type(field)) for field in left]
            + [(name, right.field(column).type) for column, name in self.renamed.items()]
        )
        keys = ", ".join(
            ours if ours in self.merged else f"{ours} {'<=>' if at in self.null_safe else '='} {theirs}"
            for at, (ours, theirs) in enumerate(pairs)
        )
        self.label = f"{step}({keys}{'' if self.how == 'inner' or step != 'join' else f', {self.how}'})"
        self.label += f" if {condition.text}" if condition else ""

    @property
    def gives_pairs(self) -> bool:
        """Whether the output has the right side's columns. Otherwise the join only filters the left side."""
        return self.how not in ("semi", "anti")

    @property
    def reads(self) -> list[str]:
        """The right columns that are shown or tested."""
        return list({**self.renamed, **(self.condition.rights if self.condition else {})})

    def left_needs(self, required: frozenset[str] | None) -> frozenset[str] | None:
        """The left columns that it reads if it keeps no left row, given those that later steps read of it."""
        tested = self.condition.lefts if self.condition else ()
        return None if required is None else required.intersection(self.sides[LEFT].names).union(self.on[LEFT], tested)

    def keeps_unmatched(self, side: int) -> bool:
        """Whether a row of that side with no partner is in the output."""
        return self.how in (("left", "full", "anti") if side == LEFT else ("right", "full"))

    def keys(self, rows: pa.Table, side: int) -> pa.Table:
        """The keys of one side's rows, as they are compared."""
        columns = [_exactly(rows[name], kind) for name, kind in zip(self.on[side], self.key_schema.types, strict=True)]
        return pa.table(columns, schema=self.key_schema)

    def can_match(self, keys: pa.Table) -> Mask:
        """Which rows have every key that must not be null, given a table with the columns that `keys` makes."""
        present = np.ones(keys.num_rows, bool)
        for at, name in enumerate(self.key_schema.names):
            if keys[name].null_count and at not in self.null_safe:
                present &= keys[name].is_valid().to_numpy()
        return present

    def _shown_type(self, field: pa.Field) -> pa.DataType:
        if field.name not in self.merged or not self.keeps_unmatched(RIGHT):
            return field.type
        other = self.sides[RIGHT].field(self.merged[field.name]).type
        if self.how == "right" or field.type == other:
            return other
        if not any(alike(field.type) and alike(other) for alike in (pa.types.is_integer, pa.types.is_floating)):
            raise codes.TYPE_MISMATCH(
                f"a full join shows both keys named {field.name} in one column, "
                f"but one is {sql_type(field.type).lower()} and the other {sql_type(other).lower()}.",
                "Give them one type with withColumn, or different names.",
            )
        return describe("SELECT coalesce(l, r) FROM t", t=pa.schema([("l", field.type), ("r", other)])).types[0]


def _parse_how(how: str) -> str:
    plain = str(how).lower().replace("_", "")
    if (kind := _SPELLINGS.get(plain, plain)) not in KINDS:
        raise codes.INVALID_ARGUMENT(f"how={how!r} is not a kind of join.", f"The kinds are: {', '.join(KINDS)}")
    return kind


def parse_on(step: str, left: pa.Schema, right: pa.Schema, on: On) -> list[tuple[str, str]]:
    """The pairs of a left and a right column that `on` names."""
    names = [on] if isinstance(on, str) else on
    if not isinstance(names, Sequence | Mapping) or not names:
        raise codes.INVALID_ARGUMENT(
            f"{step} needs the columns to match on, not {on!r}.",
            'For example: on="id", on=["id", "day"], or on={"left_name": "right_name"}.',
        )
    pairs = names.items() if isinstance(names, Mapping) else zip(names, names, strict=True)
    return [
        (find_column(left, ours, f"{step}'s left side"), find_column(right, theirs, f"{step}'s right side"))
        for ours, theirs in pairs
    ]


def _rename(step: str, left: Sequence[str], right: Sequence[str], suffix: str) -> dict[str, str]:
    taken = {name.lower() for name in left}
    renamed = {name: f"{name}{suffix}" if name.lower() in taken else name for name in right}
    try:
        check_names([*left, *renamed.values()])
    except JobError:
        clashes = ", ".join(name for name in right if name.lower() in taken)
        raise codes.DUPLICATE_COLUMN(
            f"{step} has {clashes} on both sides, and adding {suffix!r} to the right side's gives a name in use.",
            'Pass another suffix="...", or rename a column first.',
        ) from None
    return renamed


def _key_type(step: str, left: pa.Field, right: pa.Field) -> pa.DataType:
    """Always the left key's type, so that a table is converted once, and the stream never."""
    for field in (left, right):
        if not hashable(field.type):
            raise codes.UNSUPPORTED_TYPE(
                f"{step} cannot match on {field.name}, which is {sql_type(field.type).lower()}.",
                "Match on its parts, or on its text.",
            )
    typed = not (pa.types.is_null(left.type) or pa.types.is_null(right.type))
    if typed and _family(left.type) != _family(right.type):
        raise codes.TYPE_MISMATCH(
            f"{step} cannot match {left.name} ({sql_type(left.type).lower()}) "
            f"with {right.name} ({sql_type(right.type).lower()}).",
            f'Give them one type, as in withColumn("{left.name}", "{left.name}::{sql_type(right.type).lower()}").',
        )
    return left.type


def _family(kind: pa.DataType) -> str:
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "number"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "moment"
    return sql_type(kind)


def _exactly(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    """`values` as `kind`, and null wherever the way back does not give the same value."""
    if values.type == kind:
        return values
    if values.null_count == len(values) or pa.types.is_null(kind):
        return pa.nulls(len(values), kind)
    there = f"try_cast(x AS {sql_type(kind)})"
    sql = f"SELECT CASE WHEN try_cast({there} AS {sql_type(values.type)}) = x THEN {there} END FROM t"
    return query(sql, t=pa.table({"x": values}))[0].cast(kind)
