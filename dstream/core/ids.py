"""Random ids, which are passed in so that a test can replay any run."""

import itertools
import secrets


class Ids:
    """Ids that no other execution draws. They ignore `random.seed`, which users' code may call."""

    def draw(self) -> str:
        """Sixteen hexadecimal digits."""
        return secrets.token_hex(8)


class CountedIds(Ids):
    """Ids in sequence, for a simulation that runs in one process."""

    def __init__(self) -> None:
        self._counter = itertools.count(1)

    def draw(self) -> str:
        return f"{next(self._counter):016x}"
