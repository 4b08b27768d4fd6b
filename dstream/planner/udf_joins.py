"""A join that retracts rows, and whose condition calls a Python function (a UDF), as joins that call none.

The function filters the inner join, which remembers its answer for each pair. Whether a row has a partner then follows
from the pairs that pass, by a semi or an anti join on a digest of the row.
"""

import functools

from dstream.expr.database import quote
from dstream.expr.schemas import sql_type
from dstream.expr.syntax import parse_one, udfs_in
from dstream.expr.trees import conjunction, conjuncts, expression
from dstream.operators.aggregate.columns import DIGEST
from dstream.operators.join.spec import LEFT, RIGHT, JoinSpec, KeyPairs
from dstream.operators.multiset import row_digest_sql
from dstream.planner import nodes
from dstream.planner.nodes import PlanNode
from dstream.planner.udf_extraction import project

_ROWS = ("digest of the left row", "digest of the right row")


class _Pairs(nodes.Join):
    """An inner join that can backfill the steps after it, even if both of its streams append."""

    @property
    def is_regular(self) -> bool:
        return not self.has_table


def extracted_from_join(plan: nodes.Join) -> PlanNode:
    """A plan with the same rows. An appending join tests a pair and never takes it back, so it stays as it is."""
    spec, condition = plan.spec, plan.spec.condition
    if condition is None or not condition.udfs or not plan.properties.updates:
        return plan
    sought = [side for side in (LEFT, RIGHT) if spec.keeps_unmatched(side) or (side, spec.how) == (LEFT, "semi")]
    sides = [_with_digest(rows, side) if side in sought else rows for side, rows in enumerate(plan.inputs)]
    names = {**condition.rights, **spec.renamed, **({_ROWS[RIGHT]: _ROWS[RIGHT]} if RIGHT in sought else {})}
    tree = condition.expression.tree
    parts = conjuncts(tree) if tree["class"] == "CONJUNCTION" else [tree]
    plain, calling = ([part for part in parts if bool(udfs_in(part)) == calls] for calls in (False, True))
    keys, test = KeyPairs(list(zip(*spec.on, strict=True)), spec.null_safe), expression(conjunction(calling))
    rest = expression(conjunction(plain)) if plain else None
    inner = JoinSpec("join", sides[LEFT].schema, sides[RIGHT].schema, keys, "inner", names, rest)
    pairs = nodes.Filter(_Pairs(sides[LEFT], sides[RIGHT], inner), test, f"where({test.text})")
    results = [project(pairs, plan.schema.names)] if spec.gives_pairs else []
    for side in sought:
        rows, matched, how = sides[side], project(pairs, [_ROWS[side]]), "semi" if spec.how == "semi" else "anti"
        found = nodes.Join(rows, matched, JoinSpec("join", rows.schema, matched.schema, _ROWS[side], how, {}))
        own = (
            {new: old for old, new in spec.renamed.items()} if side == RIGHT else {n: n for n in spec.sides[LEFT].names}
        )
        values = {f.name: quote(own[f.name]) if f.name in own else f"NULL::{sql_type(f.type)}" for f in plan.schema}
        results.append(
            project(found, [], [parse_one(f"{sql} AS {quote(name)}", "join") for name, sql in values.items()])
        )
    return functools.reduce(nodes.Union, results)


def _with_digest(rows: PlanNode, side: int) -> PlanNode:
    sql = f"{row_digest_sql(rows.schema).removesuffix(DIGEST)}{quote(_ROWS[side])}"
    return project(rows, rows.schema.names, [parse_one(sql, "join")])
