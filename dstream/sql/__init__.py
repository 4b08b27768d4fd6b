"""From the text of a query to the steps of a stream. `MACROS` teaches plain DuckDB the window functions."""

from dstream.sql.macros import MACROS

__all__ = ["MACROS"]
