"""The job's life cycle, the batch loop, recovery and backpressure."""
