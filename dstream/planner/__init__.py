"""The logical plan of a table job. `TableStream` and SQL both build its nodes, and only `lower` picks operators."""
