"""What a DataFrame is made of: an immutable `Relation`, and the plain functions that make one from others.

A relation knows Spark's names and types, and how to build its plan nodes. `building.stream_of` builds a streaming one
in a query's context, and `building.dataset_of` runs a batch one as a bounded job.
"""
