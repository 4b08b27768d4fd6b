"""Tells transient storage failures, which the job retries, from permanent ones.

Libraries for object stores are optional, so their errors are known by HTTP status and by class name.
"""

import errno

from dstream.core import codes
from dstream.core.errors import DStreamError, Unavailable, one_line

_ANSWERS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_FULL = {"ENOSPC", "EDQUOT"}
_AWAY = {"EIO", "EREMOTEIO", "ESTALE", "EBUSY", "EAGAIN", "ENETDOWN", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH"}
_AWAY_CLASSES = {
    *("ConnectionError", "TimeoutError", "HTTPClientError", "ClientConnectionError", "ClientPayloadError"),
    *("IncompleteRead", "IncompleteReadError", "ResponseParserError"),
}
_DENIED_CLASSES = {"PermissionError", "NoCredentialsError", "PartialCredentialsError"}
_AWAY_CODES = {"RequestTimeout", "ConditionalRequestConflict", "OperationAborted"}


def outage(error: BaseException, where: str) -> Unavailable | None:
    """`error` as an outage of `where`, if it is one.

    >>> print(outage(OSError(errno.ENOSPC, "No space left on device"), "/data"))
    /data is full: OSError: [Errno 28] No space left on device
      Free some space.
    >>> outage(PermissionError("Access Denied"), "s3://bucket")
    """
    status, code = response_of(error)
    numbers = {errno.errorcode.get(getattr(each, "errno", None) or 0) for each in _chain(error)}
    if status == 507 or "QuotaExceeded" in code or numbers & _FULL:
        return codes.STORAGE_FULL(f"{where} is full: {one_line(error)}", "Free some space.")
    if status:
        is_away = status in (408, 429) or (status >= 500 and status != 501) or code in _AWAY_CODES
    else:
        is_away = bool(numbers & _AWAY or _classes(error) & _AWAY_CLASSES)
    return codes.SERVICE_UNAVAILABLE(f"{where} is not available: {one_line(error)}") if is_away else None


def storage_error(error: Exception, where: str, *, writing: bool) -> DStreamError | None:
    """The error to raise in place of one from the storage at `where`. A reply such as "not found" needs none."""
    if writing and response_of(error)[1] == "NoSuchBucket":
        return codes.BUCKET_NOT_FOUND(
            f"the bucket of {where} does not exist.", "Create it, or fix the URL or endpoint."
        )
    if isinstance(error, (DStreamError, *_ANSWERS)):
        return None
    if away := outage(error, where):
        return away
    if remedy := limit_remedy(str(error)):
        return codes.STORAGE_REFUSED(f"{where} cannot be used: {one_line(error)}", remedy)
    if _classes(error) & _DENIED_CLASSES:
        remedy = "Check the credentials, and the right to read, write, list and delete there, on every worker too."
        return codes.PERMISSION_DENIED(f"{where} denies access: {one_line(error)}", remedy)
    if isinstance(error, OSError):
        return codes.STORAGE_REFUSED(
            f"{where} refuses a request: {one_line(error)}", "Check the path and the storage options."
        )
    return None


def limit_remedy(text: str) -> str | None:
    """The remedy for an error, known by its text, that says that this process has reached a limit of the system's."""
    if "too many open files" in text.lower():
        return "Raise the limit on open files, with ulimit -n or systemd's LimitNOFILE, or close what the job leaks."
    if "out of memory" in text.lower() or "cannot allocate memory" in text.lower():
        return "Give the process more memory, or lower dstream.max-batch-size."
    return None


def response_of(error: BaseException) -> tuple[int, str]:
    """The HTTP status and the error code with which an S3 server answered; 0 and nothing for any other error."""
    for each in _chain(error):
        if isinstance(response := getattr(each, "response", None), dict) and "Error" in response:
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response["Error"].get("Code", "")
    return 0, ""


def _chain(error: BaseException) -> list[BaseException]:
    return [error] if error.__cause__ is None else [error, error.__cause__]


def _classes(error: BaseException) -> set[str]:
    return {kind.__name__ for each in _chain(error) for kind in type(each).__mro__}
