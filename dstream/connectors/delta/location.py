"""Where a Delta table is. Users give fsspec's options, as everywhere else, and these are put in deltalake's words."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from dstream.core import codes
from dstream.core.storage import Location, Storage

LOG = "_delta_log"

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
    """The table's folder, and its URI and options for deltalake."""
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
    """deltalake leaves a local commit in the page cache, where a power cut could take it once the job has moved on."""
    if not storage.local or os.name != "posix":
        return
    entry = f"{LOG}/{version:020}.json"
    actions = map(json.loads, storage.read(entry).splitlines())
    files = [*(unquote(action["add"]["path"]) for action in actions if "add" in action), entry]
    for name in dict.fromkeys([*files, *map(os.path.dirname, files)]):
        descriptor = os.open(storage.path(name), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
