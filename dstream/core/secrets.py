"""Keeping passwords and keys out of text that is shown: errors, tracebacks, messages and pages.

A secret is hidden wherever it stands if it has been declared, and otherwise where the text around it gives it away.
Text may be a user's row of any length, so every pattern takes time in proportion to it.
"""

import re
from collections.abc import Mapping
from urllib.parse import unquote

_MASK = "***"
_SHORTEST = 4
"""A declared secret that is shorter would be found in too much else."""

_WORDS = r"passw(?:or)?d|pwd|secret|token|credential|signature|\bsig|(?:access|account|api|private)[-_.]?key(?:_id)?"
_SECRET_OPTION = re.compile(rf"{_WORDS}|^key$|connection.string|key.pem|jaas", re.IGNORECASE)
_IN_URL = re.compile(r"(://[^\s/:\[]{0,256}:)(?!\d{0,5}/)((?:(?!://)\S){1,1024})(?=@)")  # Not a port or a drive.
_ASSIGNED = re.compile(
    rf"""((?:{_WORDS})(?:(?:["']:|["']\] ?=| =|=) ?(?=["'])|=))"""
    r"""("[^"\n]{0,4096}"|'[^'\n]{0,4096}'|[^\s&;,"')]+)""",
    re.IGNORECASE,
)
_declared: set[str] = set()


def declare(url: str = "", options: Mapping[str, object] | None = None) -> None:
    """Have `scrub` hide the password in `url`, and the options whose names mark them as secret."""
    found = [match[2].strip("\"'") for pattern in (_IN_URL, _ASSIGNED) for match in pattern.finditer(url)]
    found += map(unquote, list(found))
    for name, value in (options or {}).items():
        if isinstance(value, Mapping):
            declare(options=value)
        elif isinstance(value, str) and _SECRET_OPTION.search(str(name)):
            found.append(value)
        elif isinstance(value, str):
            declare(value)
    _declared.update(secret for secret in found if len(secret) >= _SHORTEST)


def scrub(text: str) -> str:
    """Mask the secrets in `text`.

    >>> scrub('connect("postgresql://me:hunter2@db/shop", password="hunter2")')
    'connect("postgresql://me:***@db/shop", password=***)'
    """
    for secret in sorted(_declared.copy(), key=len, reverse=True):
        if secret in text:  # A password such as "postgres" would be given away by "***ql".
            text = re.sub(rf"(?<![a-z]){re.escape(secret)}(?![a-z])", _MASK, text)
    return _ASSIGNED.sub(rf"\1{_MASK}", _IN_URL.sub(rf"\1{_MASK}", text))
