"""Libraries that only some jobs need, so that a plain install stays small."""

import importlib
from typing import Any

from dstream.core import codes


def need(module: str, extra: str, feature: str) -> Any:
    """Import `module`, or say which of the package's extras brings it.

    >>> need("not_installed", "kafka", "kafkaStream")
    Traceback (most recent call last):
    dstream.core.errors.JobError: kafkaStream needs not_installed, which is not installed.
      Install it with: pip install 'dask-dstream[kafka]'
      Error code: MISSING_DEPENDENCY
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise codes.MISSING_DEPENDENCY(
            f"{feature} needs {error.name}, which is not installed.",
            f"Install it with: pip install 'dask-dstream[{extra}]'",
        ) from None
