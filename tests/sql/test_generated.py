"""A few generated queries, and proof that the comparison sees a wrong plan."""

import dataclasses
import re

import pytest

from dstream.operators.aggregate import retracting
from dstream.planner import nodes, times
from dstream.sql import joins, ranking
from dstream.sql.subqueries import lookups
from tests import oracle
from tests.sql.fuzz import case, trial


@pytest.mark.parametrize("first", oracle.slow_after(1, range(0, 24, 6)))
def test_accepted_queries_give_what_duckdb_gives(first):
    outcomes = [trial(seed) for seed in range(first, first + 6)]
    assert "accepted, and equal" in outcomes, outcomes


def _altered(owner, name, change):
    original = getattr(owner, name)
    return owner, name, lambda *arguments: change(original(*arguments))


def _narrowed(node):
    if isinstance(node, nodes.Join) and node.bounds:
        return dataclasses.replace(node, bounds=(node.bounds[0] + 1, node.bounds[1]))
    return node


# What is patched, what a query must hold to meet the fault, and a seed from which one is soon found.
FAULTS = {
    "a join misses its lower bound": (_altered(joins, "checked", _narrowed), r"BETWEEN \S+ \+ INTERVAL", 666),
    "a join skips its tests": ((joins, "JoinSpec", lambda *given, real=joins.JoinSpec: real(*given[:-1])), "JOIN", 31),
    "as-of > is read as >=": (_altered(joins._Plan, "_lag", lambda lag: lag // 2 * 2), r"ASOF.*\.t > ", 808),
    "IN forgets nulls": ((lookups, "_IN", "coalesce(found, false)"), r"IN \(SELECT . FROM (many|dim)", 107),
    "buckets begin at the epoch": (
        _altered(times, "_start_of_epoch", lambda _: (0, False)),
        r"bucket\('7|INTERVAL 2 SECOND\) AS",
        12,
    ),
    "no row is taken back": (
        _altered(retracting, "_sides", lambda sides: [sides[0], "count(NULL)"]),
        r"(count|sum)\(.*GROUP BY.*GROUP BY",
        238,
    ),
    "a rank without a limit is accepted": (_altered(ranking, "greatest", lambda n: n or 2), r"row_number.*> 1", 132),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, monkeypatch):
    patch, pattern, first = FAULTS[fault]
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError):
        for seed in range(first, first + 1000):
            if re.search(pattern, case(seed)[0]):
                trial(seed)
    monkeypatch.undo()
    assert trial(seed).startswith(("accepted", "refused"))
