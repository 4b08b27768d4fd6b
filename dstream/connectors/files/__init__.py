"""Files as input: what a watched folder holds, what has been read of it, and a reader for each format."""
