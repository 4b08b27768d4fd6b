"""What is left to deltalake: making a table, merging, compaction and checkpoints."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from dstream.connectors.delta.log import commit_name, read_commit
from dstream.core import codes
from dstream.core.secrets import scrub
from dstream.core.storage import Location, Storage, sync

OUTAGE = re.compile(r"error sending request|timed out|status code: (5\d\d|429)|No space left", re.IGNORECASE)

_S3_OPTIONS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
}
_TIMEOUT = {"max_retries": "2", "retry_timeout": "20s", "connect_timeout": "10s"}
"""The driver does the waiting, so that it can say so, and stop when asked."""


def locate(path: Location, options: Mapping[str, Any] | None) -> tuple[Storage, str, dict[str, str] | None]:
    """The table's folder, and its URI and options for deltalake. Users give fsspec's options, as everywhere else."""
    storage = Storage(path, options)
    if re.search(r"[%?#]", storage.root):
        raise codes.INVALID_ARGUMENT(f"deltalake would misread the path {storage.url}.", "Use one without %, ? or #.")
    if storage.local:
        return storage, storage.root, None
    if not storage.on_s3:
        raise codes.UNSUPPORTED_FEATURE(f"toDelta writes to local folders and S3, not to {storage.url}.")
    given = dict(options or {})
    given |= given.pop("client_kwargs", None) or {}
    if unknown := sorted(set(given) - set(_S3_OPTIONS)):
        raise codes.INVALID_ARGUMENT(
            f"toDelta cannot pass the storage option {unknown[0]!r} on to deltalake.",
            f"It takes {', '.join(_S3_OPTIONS)}. Set others through AWS's environment variables.",
        )
    given["endpoint_url"] = given.get("endpoint_url") or os.getenv("AWS_ENDPOINT_URL_S3")  # As s3fs would.
    translated = {_S3_OPTIONS[name]: str(value) for name, value in given.items() if value}
    if endpoint := translated.get("aws_endpoint_url") or os.getenv("AWS_ENDPOINT_URL"):
        region = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or "us-east-1"
        translated = {"aws_region": region, "aws_allow_http": str(endpoint.startswith("http:")), **translated}
    return storage, f"s3://{storage.root}", {**_TIMEOUT, **translated}


def make_durable(storage: Storage, version: int) -> None:
    """deltalake leaves local commits in the page cache, where a power cut could take them once the job has moved on.

    This syncs `version` and all later ones.
    """
    while storage.local and (commit := read_commit(storage, version)):
        written = [*commit.of_kind("add"), *commit.of_kind("cdc")]
        files = [*(unquote(action["path"]) for action in written), commit_name(version)]
        folders = (name[: found.start()] for name in files for found in re.finditer("/|^", name))
        for name in dict.fromkeys([*files, *folders]):
            sync(storage.path(name))
        version += 1


def reason_of(error: Exception) -> str | None:
    """The text of an error of deltalake's, which raises `DeltaError`, `OSError` and plain `Exception`."""
    from deltalake.exceptions import DeltaError

    if not isinstance(error, DeltaError | OSError) and type(error) is not Exception:
        return None
    return scrub(" ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split()))
