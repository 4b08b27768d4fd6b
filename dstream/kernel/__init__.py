"""Floor 1: SQL and parsing. The only package that imports DuckDB."""
