"""`RDD`, put together from its groups of methods."""

from dstream.rdd.external import External
from dstream.rdd.joins import JoinSteps
from dstream.rdd.partitions import PartitionSteps
from dstream.rdd.persistence import Persistence
from dstream.rdd.sampling import Sampling
from dstream.rdd.sorting import Sorting
from dstream.rdd.statistics import Statistics


class RDD(JoinSteps, Sorting, Statistics, Sampling, External, PartitionSteps, Persistence):
    """An immutable, partitioned collection of Python objects, computed only when an action asks for it.

    >>> words = sc.parallelize(["to be", "or not to be"]).flatMap(str.split)
    >>> words.map(lambda word: (word, 1)).reduceByKey(lambda a, b: a + b).sortByKey().take(2)
    [('be', 2), ('not', 1)]
    """
