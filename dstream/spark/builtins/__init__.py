"""The table of Spark's operators and functions. Every module here is imported when a name is first looked up."""
