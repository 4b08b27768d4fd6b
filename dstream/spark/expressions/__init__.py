"""Spark's typed expressions, beneath `Column` and SQL text.

`tree` has the nodes, and `resolver.resolve(tree, scope)` gives a `values.Value`: DuckDB SQL, with Spark's type and
name. `definitions` says how a function is added to the table, and `evaluation` runs values over an Arrow table.
"""
