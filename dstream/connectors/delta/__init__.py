"""Delta Lake tables as a source and as a sink."""
