"""Joins: of two streams, which keep state, and of a stream with a table, which do not."""
