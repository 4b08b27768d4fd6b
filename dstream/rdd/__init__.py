"""PySpark's `RDD` and its context, on datasets of Python rows."""
