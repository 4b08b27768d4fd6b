"""`RDD`, put together from its groups of methods."""

from dstream.dataset.rdd.actions import Actions
from dstream.dataset.rdd.joins import JoinSteps
from dstream.dataset.rdd.partitions import PartitionSteps


class RDD(JoinSteps, PartitionSteps, Actions):
    """An immutable, partitioned collection of Python objects, computed only when an action asks for it."""
