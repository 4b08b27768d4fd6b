"""The lazy partitioned dataset, its stages, and the executors that run them."""
