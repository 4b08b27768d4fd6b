"""Floor 5: the public stream classes, which build the graph and do no work."""
