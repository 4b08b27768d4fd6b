"""Lines of text that stay in Arrow until some step needs them as Python objects."""

import itertools
from collections.abc import Iterable, Iterator

import pyarrow as pa

_BLOCK_ROWS = 1 << 14


class Text:
    """A partition of Python rows that are all `str`. It is read once: row by row, or else by its `blocks`.

    >>> list(Text([pa.array(["a", "b"]), pa.array(["c"])]))
    ['a', 'b', 'c']
    """

    def __init__(self, arrays: Iterable[pa.Array]) -> None:
        self.blocks = (array[at : at + _BLOCK_ROWS] for array in arrays for at in range(0, len(array), _BLOCK_ROWS))
        self._rows = itertools.chain.from_iterable(block.to_pylist() for block in self.blocks)

    def __iter__(self) -> Iterator[str]:
        return self._rows
