"""Keys given as SQL, and digests of values: what aggregates and `top` share."""

import binascii
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dstream.core import codes
from dstream.core.columns import key_column, visible
from dstream.core.hashing import Indices, hashable
from dstream.expr.calls import bare, has, respell
from dstream.expr.database import literal, quote
from dstream.expr.schemas import canonical, find_column, sql_type
from dstream.expr.syntax import Expression, is_aggregate, walk
from dstream.formats.records import is_sequence
from dstream.operators.projection import bind


@dataclass(frozen=True)
class Key:
    """`field` is how users see it, `column` its hidden name, and `expression` has no alias."""

    field: pa.Field
    column: str
    expression: Expression

    @property
    def sql(self) -> str:
        """The key as an item of a select list. Values that group together come out alike."""
        kind = self.field.type
        return f"{normal(f'({self.expression.text})::{sql_type(kind)}', kind)} AS {self.column}"


def bind_keys(schema: pa.Schema, items: Sequence[Expression], label: str) -> list[Key]:
    """Check keys against the schema."""
    keys: list[Key] = []
    for item in items:
        require_scalar(item, label)
        if has(item.tree, "COLLATE") or any(map(is_aggregate, walk(item.tree))):
            raise codes.INVALID_EXPRESSION(
                f"{label} cannot have an aggregate or a collation in the key {item.text!r}.",
                "Group by a plain value, such as lower(name).",
            )
        [field] = canonical(bind(schema, [item], label))
        if not hashable(field.type):
            raise codes.UNSUPPORTED_TYPE(
                f"{label} cannot group by {item.text}, which is {sql_type(field.type).lower()}.",
                f"Group by its parts, or by its text: ({bare(item.tree)})::varchar",
            )
        if item.column and not item.alias and item.mentions(schema.names):
            field = field.with_name(find_column(schema, item.column, label))
        tree = respell(item.tree, visible(schema).names)
        keys.append(Key(field, key_column(len(keys)), Expression(bare(tree), tree)))
    return keys


def bind_orders(schema: pa.Schema, orders: Sequence[tuple[Expression, str]], keys: Sequence[Key], label: str) -> str:
    """Check what rows are ranked by, within groups of `keys`, and return it as an ORDER BY list."""
    items, columns = [item for item, _ in orders], visible(schema).names
    if not items or not all(item.mentions(columns) and not any(map(is_aggregate, walk(item.tree))) for item in items):
        raise codes.INVALID_EXPRESSION(
            f"{label} must rank by columns, or by expressions of one row.", "Aggregate first, with agg()."
        )
    for item in [*items, *(key.expression for key in keys)]:
        require_scalar(item, label)
        if item.varies:
            raise codes.NONDETERMINISTIC_EXPRESSION(
                f"{label} cannot use {item.text}, which would change while its row does not.",
                "Make it a column first, with withColumn().",
            )
    bind(schema, items, label)
    return ", ".join(f"{bare(respell(item.tree, columns))} {direction}" for item, direction in orders)


def default_step_name(kind: str, keys: Sequence[Key], window: str | None = None) -> str:
    """A step's name unless the user gives one, such as `agg-shop-tumbling-10s`."""
    return "-".join(re.findall(r"\w+", " ".join([kind, *(key.field.name for key in keys), window or ""])))[:90]


def require_scalar(item: Expression, label: str) -> None:
    """Refuse what would not give one value for each row."""
    if has(item.tree, "STAR", "POSITIONAL_REFERENCE") or item.makes_rows:
        raise codes.INVALID_EXPRESSION(
            f"{label} needs one value from named columns, and {item.text!r} may give more.",
            "Name each column, and do any unnest in a select() of its own.",
        )


def normal(value: str, kind: pa.DataType) -> str:
    """SQL for a value, with one form each for zero and for NaN."""
    if not pa.types.is_floating(kind):
        return value
    return f"(CASE WHEN {value} = 0 THEN 0 WHEN isnan({value}) THEN 'nan' ELSE {value} END)::{sql_type(kind)}"


def text_sql(value: str, kind: pa.DataType) -> str:
    """SQL for a text that is equal exactly when values of this type group together, at any depth. State holds it."""
    if pa.types.is_map(kind):
        return text_sql(f"map_entries({value})", pa.list_(pa.struct({"key": kind.key_type, "value": kind.item_type})))
    if pa.types.is_struct(kind):
        parts = (text_sql(f"({value}).{quote(field.name)}", field.type) for field in kind)
        return f"CASE WHEN {value} IS NOT NULL THEN concat({', '.join(map(_framed, parts))}) END"
    if is_sequence(kind):
        items = f"list_transform({value}, lambda _ds_item: {_framed(text_sql('_ds_item', kind.value_type))})"
        return f"array_to_string({items}, '')"
    if pa.types.is_interval(kind):
        return f"normalized_interval({value})::VARCHAR"
    return f"hex({value})" if pa.types.is_binary(kind) else f"{normal(value, kind)}::VARCHAR"


def _framed(text: str) -> str:
    """A part that cannot run into the next. It names `text` once, so that the SQL for a deep type stays small."""
    return f"coalesce(sha256({text}), '-')"


def digest_sql(salt: str, values: Sequence[tuple[str, pa.DataType]]) -> str:
    """SQL for a SHA-256, in hex, that is equal exactly when the values group together. Saved subkeys hold it."""
    texts = [text_sql(value, kind) for value, kind in values]
    parts = [f"coalesce(strlen({text}) || ':' || {text}, '-')" for text in texts]
    return f"sha256(concat({', '.join([literal(salt), *parts])}))"


def digest_words(digests: pa.ChunkedArray) -> tuple[Indices, Indices]:
    """126 bits of each digest, as two subkeys."""
    if not len(digests):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    texts = digests.cast(pa.binary(64)).combine_chunks()
    digits = memoryview(texts.buffers()[1])[64 * texts.offset :][: 64 * len(texts)]
    words = np.frombuffer(binascii.unhexlify(digits), "<i8").reshape(-1, 4)
    return words[:, 0] >> 1, words[:, 1] >> 1  # A search adds one to a subkey, so none may be the greatest int64.
