"""Floor 1: the lazy partitioned dataset, its stages, and the RDD on top of it."""
