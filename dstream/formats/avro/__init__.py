"""Avro messages, a column at a time: their schemas, and reading and writing them in bulk."""
