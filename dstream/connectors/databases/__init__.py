"""SQL databases: the sink behind `toDatabase`, and what differs between PostgreSQL, MySQL and SQLite."""
