"""SQL expressions and queries. The only package that imports DuckDB."""
