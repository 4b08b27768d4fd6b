"""What runs a Structured Streaming query: its sources and sinks with Spark's options, its output mode and trigger."""
