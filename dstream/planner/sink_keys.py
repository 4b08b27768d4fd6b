"""The key by which a table sink upserts: the stream's own, one that is added to it, or the user's `key=`."""

from collections.abc import Sequence

from dstream.core import codes
from dstream.core.hashing import hashable
from dstream.expr.schemas import find_column, sql_type
from dstream.planner import nodes
from dstream.planner.validate import check_deletion_column, checked, upsert_key


def with_sink_key(
    plan: nodes.PlanNode, key: Sequence[str] | None, step: str
) -> tuple[nodes.PlanNode, tuple[str, ...] | None]:
    """The rows to write, and the sink's key, which is `None` if it appends.

    Where several current rows of an updating stream may share the user's key, the least of them is written. So the
    retraction of one row never deletes a key that another still has.
    """
    known = plan.properties
    if key is None:
        plan = checked(nodes.RowIds(plan)) if known.updates and known.unique_key is None else plan
        return plan, upsert_key(plan, step)
    chosen = {find_column(plan.schema, name, f"{step}'s key") for name in key}
    if not chosen:
        raise codes.INVALID_ARGUMENT(f"{step}'s key needs a column.", 'For example: key="id".')
    columns = tuple(name for name in plan.schema.names if name in chosen)
    for field in (field for field in map(plan.schema.field, columns) if not hashable(field.type)):
        raise codes.UNSUPPORTED_TYPE(
            f"{step}'s key cannot have {field.name}, which is {sql_type(field.type).lower()}.", "Use its parts instead."
        )
    if not known.updates:
        check_deletion_column(plan, step)
        return plan, columns
    if known.unique_key is None or not chosen.issuperset(known.unique_key):
        plan = checked(nodes.Distinct(plan, columns))
    elif chosen != set(known.unique_key):
        plan = nodes.UniqueKey(plan, columns)
    return plan, upsert_key(plan, step)
