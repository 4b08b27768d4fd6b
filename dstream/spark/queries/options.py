"""The options of a reader or a writer. Whatever no source or sink has taken is refused."""

import re
from collections.abc import Mapping
from typing import Any

from dstream.spark.errors import IllegalArgumentException, unsupported


def as_text(value: Any) -> str:
    """An option's value, as PySpark hands it to Spark."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def location(path: str) -> str:
    """Hadoop's spelling of a path as fsspec's.

    >>> location("s3a://bucket/in"), location("file:/data/in")
    ('s3://bucket/in', '/data/in')
    """
    return re.sub(r"^file:(//)?", "", re.sub(r"^s3[an]://", "s3://", path))


class Options:
    """Names match in any letter case. Reading an option takes it."""

    def __init__(self, given: Mapping[str, Any], owner: str) -> None:
        self._left = {name.lower(): (name, as_text(value)) for name, value in given.items() if value is not None}
        self._owner = owner

    def text(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name.lower(), (name, default))[1]

    def flag(self, name: str, default: bool = False) -> bool:
        if (text := self.text(name, as_text(default)).lower()) not in ("true", "false"):
            raise IllegalArgumentException(f"The option {name} is true or false, not {text!r}.")
        return bool(text == "true")

    def number(self, name: str, default: Any = None, least: int = 1) -> Any:
        if (text := self.text(name)) is None:
            return default
        if not text.isdecimal() or int(text) < least:
            raise IllegalArgumentException(f"The option {name} is a whole number of at least {least}, not {text!r}.")
        return int(text)

    def prefixed(self, prefix: str) -> dict[str, str]:
        """Take all whose names begin so, without that beginning."""
        return {key.removeprefix(prefix): self.text(key) for key in list(self._left) if key.startswith(prefix)}

    def rest(self) -> dict[str, str]:
        """Take all that are left."""
        left, self._left = dict(self._left.values()), {}
        return left

    def finish(self, without_effect: str = "") -> None:
        """Refuse what is left, except some names, parted by spaces, that change no result."""
        for key, (name, _) in self._left.items():
            if key not in without_effect.lower().split():
                raise unsupported(f"the option {name} of {self._owner}", "Correct its name, or leave it out.")
