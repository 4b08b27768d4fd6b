"""The requests for which s3fs, left to itself, would make several, or would wait for many minutes.

It retries on three levels, which multiply. Here a request gets three tries, and the driver does any further waiting.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import fsspec.config

from dstream.core.outages import response_of

PREFIXES = ("s3://", "s3a://")

_MOST_KEYS = 1000
_SLOWEST_BYTES_PER_SECOND = 100_000


def options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Storage options with fewer retries, unless the user has chosen them."""
    config = given.get("config_kwargs") or fsspec.config.conf.get("s3", {}).get("config_kwargs") or {}
    return {**given, "config_kwargs": {"retries": {"mode": "standard", "total_max_attempts": 3}, **config}}


def upload_seconds(size: int) -> float:
    """A deadline, since the client's own timeout starts only once the whole body is sent."""
    return 120 + size / _SLOWEST_BYTES_PER_SECOND


def copy(fs: Any, source: str, target: str) -> None:
    """Copy without first asking for the size."""
    (bucket, key, _), (to_bucket, to_key, _) = fs.split_path(source), fs.split_path(target)
    try:
        fs.call_s3("copy_object", Bucket=to_bucket, Key=to_key, CopySource={"Bucket": bucket, "Key": key})
    except OSError as error:
        if response_of(error)[1] not in ("InvalidRequest", "EntityTooLarge"):
            raise
        fs.cp_file(source, target)  # It is too large for one request.


def delete(fs: Any, paths: Sequence[str]) -> list[str]:
    """Delete a bucket's objects in bulk. Returns those that it could not."""
    bucket, keys, left = fs.split_path(paths[0])[0], (fs.split_path(path)[1] for path in paths), []
    while objects := [{"Key": key} for key in itertools.islice(keys, _MOST_KEYS)]:
        answer = fs.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": objects, "Quiet": True})
        left += [f"{bucket}/{failed['Key']}" for failed in answer.get("Errors", [])]
    return left
