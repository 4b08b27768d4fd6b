"""Floor 3: sources and sinks, a module per outside system."""
