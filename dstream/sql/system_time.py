"""`FOR SYSTEM_TIME AS OF`, which DuckDB does not parse. It is blanked out of the text, and noted on its table."""

import itertools
import re
from collections.abc import Iterable

from dstream.expr.calls import reference
from dstream.expr.syntax import Tree
from dstream.expr.tokens import token_starts
from dstream.expr.trees import filled
from dstream.sql.errors import unsupported

AS_OF = "as_of"
"""In a table's node: the column that the clause names, or for processing time, a constant."""

_NAME = rb'(?:"(?:[^"]|"")+"|[\w\x80-\xff]+)'
_CLAUSE = re.compile(
    rb"FOR\s+SYSTEM_TIME\s+AS\s+OF\s+(?:(?:PROCTIME|NOW)\s*\(\s*\)|CURRENT_TIMESTAMP\b|(%b(?:\.%b)?))" % (_NAME, _NAME),
    re.IGNORECASE,
)


def without_clauses(text: str) -> tuple[str, dict[int, Tree]]:
    """The text for DuckDB, and each clause's value by the byte at which the name before it begins."""
    if "system_time" not in text.lower():
        return text, {}
    data, starts, found = bytearray(given := text.encode()), token_starts(text), {}
    for before, start in itertools.pairwise(starts):
        if clause := _CLAUSE.match(given, start):
            parts = (part.decode() for part in re.findall(_NAME, clause[1] or b""))
            names = [part[1:-1].replace('""', '"') if part[0] == '"' else part for part in parts]
            found[before] = reference(*names) if names else filled("true")
            data[start : clause.end()] = re.sub(rb"[^\n]", b" ", clause[0])
    return data.decode(), found


def attach_clauses(parts: Iterable[Tree], clauses: dict[int, Tree]) -> None:
    """Note each clause on its table, given all of a query's nodes."""
    joins = (part for part in parts if part["type"] == "JOIN" and part["ref_type"] != "ASOF") if clauses else ()
    tables = {join["right"]["query_location"]: join["right"] for join in joins if join["right"]["type"] == "BASE_TABLE"}
    for start, value in clauses.items():
        if start not in tables:
            raise unsupported(
                "FOR SYSTEM_TIME AS OF",
                "it must follow the name of a stream or a CTE on the right of a plain JOIN",
                "Write it like orders o JOIN prices FOR SYSTEM_TIME AS OF PROCTIME() AS p ON o.item = p.item.",
            )
        tables[start][AS_OF] = value
