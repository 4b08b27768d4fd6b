"""Spark Streaming for Python people, on Dask, with no JVM."""

import importlib
from typing import TYPE_CHECKING

from dstream.core.secrets import mask_uncaught_errors

__version__ = "0.3.0"

mask_uncaught_errors()

if TYPE_CHECKING:
    from dstream.api.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """The API is loaded at its first use, so that the command can take charge of Ctrl-C before that."""
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("dstream.api.public")
            globals().update({public: getattr(api, public) for public in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module 'dstream' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
