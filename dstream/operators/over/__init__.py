"""SQL's `OVER`: within a window, in event-time order, or over whole partitions as an updating result."""
