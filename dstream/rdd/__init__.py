"""PySpark's `RDD` on datasets of Python rows, with a file for each group of methods."""
