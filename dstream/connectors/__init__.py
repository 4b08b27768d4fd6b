"""Sources and sinks, a module per outside system."""
