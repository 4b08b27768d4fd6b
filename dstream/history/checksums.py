"""Checks the files that a savepoint copies, without the job that wrote them.

Whatever saves a file's name keeps its CRC-32 beside it, in the same list or dict. That of a window's pack is in the
pack's index, which is a JSON file. Staged rows of formats 1 and 2 have none, and nor do staged files that no receipt
names, which are never read.
"""

import json
import zlib
from collections import defaultdict

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors.staged import STAGED


class Checksums:
    """The numbers that are saved beside each name."""

    def __init__(self) -> None:
        self._beside: dict[str, set[int]] = defaultdict(set)

    def learn(self, value: Json) -> None:
        """Take in a step's saved value, or a plan's inputs."""
        stack = [value]
        while stack:
            if isinstance(item := stack.pop(), dict | list):
                stack += (members := list(item.values() if isinstance(item, dict) else item))
                numbers = [member for member in members if isinstance(member, int)]
                for name in (member for member in members if isinstance(member, str)):
                    self._beside[name].update(numbers)

    def verify(self, name: str, data: bytes) -> bool:
        """Whether a file is as it was written. JSON files must come first, since they hold more checksums."""
        if name.startswith(f"{STAGED}/") and len(self._beside[name]) < 2:  # At most its partition: no checksum.
            return not self._beside[name] or _is_arrow_stream(data)
        if zlib.crc32(data) not in self._beside[name]:
            return False
        if name.endswith(".json"):
            self.learn(json.loads(data))
        return True


def _is_arrow_stream(data: bytes) -> bool:
    try:
        pa.ipc.open_stream(data).read_all().validate(full=True)
    except (pa.ArrowException, OSError, UnicodeError):
        return False
    return True
