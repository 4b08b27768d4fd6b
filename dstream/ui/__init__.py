"""A job as notebook cards and a web page, and rows as text."""
