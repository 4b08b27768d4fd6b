"""Subqueries in expressions, and `LATERAL`, as joins and aggregates."""

from dstream.sql.subqueries.joining import Subqueries
from dstream.sql.subqueries.lookups import Lookups
from dstream.sql.subqueries.scopes import Scopes
from dstream.sql.subqueries.unnesting import Unnester

__all__ = ["Lookups", "Scopes", "Subqueries", "Unnester"]
