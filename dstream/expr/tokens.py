"""A query's text as DuckDB's tokens, to tell its keywords from what strings and comments hold."""

import duckdb


def token_starts(sql: str) -> list[int]:
    """The byte at which each token begins. Comments are left out."""
    return [start for start, kind in duckdb.tokenize(sql) if kind != duckdb.token_type.comment]
