"""`DStream`, with a file for each group of its methods."""
