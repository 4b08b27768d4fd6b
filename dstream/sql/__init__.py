"""From the text of a query to a logical plan. `MACROS` teaches plain DuckDB the window functions."""

from dstream.sql.macros import MACROS

__all__ = ["MACROS"]
