"""The `dstream.*` keys of Dask's configuration, read and checked once for each context."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import dask.config
from dask.utils import parse_bytes

from dstream.core import codes
from dstream.core.durations import to_ms


@dataclass(frozen=True)
class Retention:
    """How much history a checkpoint keeps: a count of batches, or a span of batch time."""

    batches: int | None = None
    span_ms: int | None = None


def whole(value: Any, what: str, least: int = 1) -> int:
    """Check a count that a user gave."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise codes.INVALID_ARGUMENT(f"{what} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _size(value: Any, what: str) -> int:
    try:
        return whole(parse_bytes(value), what)
    except (ValueError, AttributeError):
        raise codes.INVALID_ARGUMENT(f'{what} must be a size such as "64MB", not {value!r}.') from None


def _retention(value: Any, what: str) -> Retention:
    if isinstance(value, str) and not value.isdigit():
        return Retention(span_ms=to_ms(value, what))
    return Retention(batches=whole(int(value) if isinstance(value, str) else value, what))


def _setting(key: str, default: Any, parse: Callable[[Any, str], Any]) -> Any:
    return field(default=None if default is None else parse(default, key), metadata={"key": key, "parse": parse})


@dataclass(frozen=True)
class Settings:
    """Every setting. `conf/dstream.yaml` says what each one means."""

    checkpoint: str | None = _setting("checkpoint", None, lambda value, _: str(value))
    scheduler: str | None = _setting("scheduler", None, lambda value, _: str(value))
    partitions: int | None = _setting("partitions", None, whole)
    retain: Retention = _setting("retain", 100, _retention)  # noqa: RUF009
    retries: int = _setting("retries", 2, lambda value, what: whole(value, what, 0))
    outage_ms: int = _setting("outage-timeout", "10m", lambda value, what: to_ms(value, what, allow_zero=True))
    takeover_ms: int = _setting("takeover-after", "30s", to_ms)
    first_batch_bytes: int = _setting("first-batch-size", "32MB", _size)
    max_batch_bytes: int = _setting("max-batch-size", "512MB", _size)
    task_bytes: int = _setting("task-size", "4MB", _size)
    cache_bytes: int = _setting("state-cache-size", "8GB", _size)
    inline_merge_bytes: int = _setting("inline-merge-size", "4MB", _size)

    @classmethod
    def by_key(cls) -> dict[str, dataclasses.Field[Any]]:
        """The fields, under their names in the configuration."""
        return {spec.metadata["key"]: spec for spec in dataclasses.fields(cls)}

    @classmethod
    def load(cls, overrides: Mapping[str, Any] | None = None) -> "Settings":
        """Read Dask's configuration, then `overrides`, whose keys lack the `dstream.` prefix."""
        known, values = cls.by_key(), {}
        for given, value in [*(dask.config.get("dstream", None) or {}).items(), *(overrides or {}).items()]:
            key = given.replace("_", "-")
            if key not in known:
                choices = difflib.get_close_matches(key, known, 1) or known
                raise codes.INVALID_SETTING(f"dstream.{given} is not a setting.", f"Try: {', '.join(choices)}")
            if value is not None:
                values[known[key].name] = known[key].metadata["parse"](value, f"dstream.{key}")
        return cls(**values)
