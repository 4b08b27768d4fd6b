"""When a table's small files are worth merging, and into what size."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from dstream.connectors.delta.log import DataFile

_LEAST_FILES = 8


def compaction_size(files: Iterable[DataFile], most_bytes: int) -> int | None:
    """The target size for `OPTIMIZE`, which leaves larger files alone, or `None` if there is too little to gain.

    It takes in a file only together with a few times its size in smaller ones. So a row is rewritten a logarithmic
    number of times, and a partition keeps a logarithmic number of small files.
    """
    partitions = defaultdict(list)
    for file in files:
        if file.size < most_bytes // 2:
            partitions[frozenset((file.partition or {}).items())].append(file.size)
    totals = [
        total
        for sizes in map(sorted, partitions.values())
        for count, (size, total) in enumerate(zip(sizes, itertools.accumulate(sizes), strict=True), 1)
        if count >= _LEAST_FILES and total >= 4 * size
    ]
    return min(max(totals) + 1, most_bytes) if totals else None
