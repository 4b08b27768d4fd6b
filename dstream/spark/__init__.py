"""PySpark's package tree, as a front end that builds dstream's plans."""
