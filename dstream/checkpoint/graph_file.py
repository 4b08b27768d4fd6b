"""The file in which `getOrCreate` saves a job's graph: a line of JSON, then a pickle. The job can do without it."""

import json
import zlib

from dstream.checkpoint.records import Json

GRAPH = "graph"


def encode_graph(header: dict[str, Json], pickled: bytes) -> bytes:
    """The file's bytes, with a checksum of both parts."""
    return json.dumps({**header, "crc32": _checksum(header, pickled)}).encode() + b"\n" + pickled


def decode_graph(data: bytes | None) -> tuple[dict[str, Json], bytes] | None:
    """The two parts; `None` if the file is missing or damaged, or is from before it had a checksum."""
    line, _, pickled = (data or b"").partition(b"\n")
    try:
        header = json.loads(line)
    except ValueError:
        return None
    return (header, pickled) if header.pop("crc32", None) == _checksum(header, pickled) else None


def _checksum(header: dict[str, Json], pickled: bytes) -> int:
    return zlib.crc32(pickled, zlib.crc32(json.dumps(header).encode()))
