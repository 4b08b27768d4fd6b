"""Counts and sums of a small batch skip the query, and must give what it gives."""

import random

import pyarrow as pa
import pytest

from dstream.operators.aggregate import combining
from tests.oracle import run

VALUES = {
    "tiny": (pa.int8(), [-128, 127, None]),
    "long": (pa.int64(), [-(2**63), 2**63 - 1, 2**62, 1, None]),
    "unsigned": (pa.uint64(), [2**64 - 1, 0]),
    "real": (pa.float64(), [0.5, -1e9, None]),
    "Text": (pa.string(), ["a", "A", "", None]),
    "flag": (pa.bool_(), [True, False, None]),
}
ITEMS = (
    "count(*) AS n, count(text) AS texts, sum(tiny) AS a, sum(long)::hugeint AS b, sum(unsigned)::hugeint AS c, "
    "sum(real) AS d, avg(tiny) AS e"
)


@pytest.mark.parametrize(("seed", "keys"), list(enumerate(["tiny", "Text", "flag, long", "unsigned, Text"])))
def test_batches_with_and_without_a_query_add_up_to_one_shot_sql(seed, keys, tmp_path, monkeypatch):
    rng, sizes, summaries = random.Random(seed), [], combining._Singly.summaries
    table = pa.table({name: pa.array(rng.choices(values, k=120), kind) for name, (kind, values) in VALUES.items()})
    monkeypatch.setattr(combining, "_FEW_ROWS", 19)
    monkeypatch.setattr(combining, "_FEW_TEXTS", 19)
    monkeypatch.setattr(combining._Singly, "summaries", lambda *given: sizes.append(len(given[1])) or summaries(*given))
    result = run(lambda ssc, t: t.groupBy(keys).agg(ITEMS), seed, tmp_path, t=table)
    result.check(f"SELECT {keys}, {ITEMS} FROM t GROUP BY ALL")
    assert 0 < sum(sizes) < len(table)
