"""`pyspark.sql`. Its names are imported when first used, since the layers beneath them need `sql.types`."""

import importlib
from typing import Any

_MODULES = {
    "Column": "column",
    "Row": "types",
    "Window": "window",
    "WindowSpec": "window",
    "SparkSession": "session",
    "DataFrameReader": "readwriter",
    "DataFrameWriter": "readwriter",
    "DataFrame": "dataframe",
    "DataFrameNaFunctions": "dataframe",
    "GroupedData": "group",
    "Catalog": "catalog",
    "SQLContext": "context",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
