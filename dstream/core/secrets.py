"""Redacts passwords and keys from text that is shown: errors, tracebacks, messages and pages.

A secret is hidden wherever it stands if it has been declared, and otherwise where the text around it gives it away.
Text may be a user's row of any length, so every pattern takes time in proportion to it.
"""

import contextlib
import functools
import io
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, TextIO, cast
from urllib.parse import unquote

_MASK = "***"
_SHORTEST = 4
"""A declared secret that is shorter would be found in too much else."""

_WORDS = (
    r"pass(?:w(?:or)?d|[-_]?phrase|code)|pwd|secret|token|credentials?|signature|\bsig|authorization|cookies?|bearer"
    r"|(?<![a-z])(?:auth|jwt)|[-_.]pass|session[-_]?id"
    r"|(?:access|account|api|private|secret|signing|encryption|subscription)[-_. ]?key(?:_id)?"
)
_SECRET_OPTION = re.compile(
    rf"(?:{_WORDS})(?<!auth)(?<!pass)|(?<![a-z])(?:auth|pass)$|^key$|connection.string|key.pem|ssl.key$|jaas|user.info",
    re.IGNORECASE,
)
_IN_HEADER = re.compile(
    r"""((?:authorization|cookie|api-key|auth-token): {1,8}|\bbearer (?=[\w.~+/-]{0,64}[\d._-]\w))"""
    r"""([^\r\n"'\\]{1,8192})""",
    re.IGNORECASE,
)
_IN_URL = re.compile(r"(://[^\s/:\[]{0,256}:)(?!\d{0,5}/)((?:(?!://)\S){1,1024})(?=@)")  # Not a port or a drive.
_VALUE = r"""([bf]?"[^"\n]{0,4096}"|[bf]?'[^'\n]{0,4096}'|[^\s&;,"')]+)"""
_ASSIGNED = re.compile(rf"""((?:{_WORDS})(?:(?:["']:|["']\] ?=| =|=) ?(?=[bf]?["'])|=)){_VALUE}""", re.IGNORECASE)
_IN_SEQUENCE = re.compile(  # An option, a pair or a header, and then its value. A list of column names is none.
    rf"""((?:(?<![\w-])--[\w-]{{0,32}}?(?:{_WORDS})"""
    rf"""|(?:(?<![\w\])])\(|\[\[|\], ?\[)b?["'][\w-]{{0,32}}?(?:{_WORDS})(?=["'])"""
    rf"""|(?:authorization|-api-key|-auth-token)(?=["']))(?:["'], ?(?=[bf]?["'])| (?!-))){_VALUE}""",
    re.IGNORECASE,
)
_AFTER_SCHEME = re.compile(r"^(?:basic|bearer|token) (\S+)$", re.IGNORECASE)
_declared: set[str] = set()

_SHORTEST_VARIABLE = 6
"""A variable's name is only a hint, and `TOKENIZERS_PARALLELISM=false` must not hide every "false"."""

_printing = threading.RLock()


def declare(url: str = "", options: Mapping[str, object] | None = None) -> None:
    """Have `scrub` hide the password in `url`, and the options whose names mark them as secret."""
    found = [match[2].strip("\"'") for pattern in (_IN_URL, _ASSIGNED) for match in pattern.finditer(url)]
    found += map(unquote, list(found))
    for name, value in (options or {}).items():
        if isinstance(value, Mapping):
            declare(options=value)
        elif isinstance(value, str) and is_secret_name(str(name)):
            found += [value, *_AFTER_SCHEME.findall(value)]
        elif isinstance(value, str):
            declare(value)
    _declared.update(secret for secret in found if len(secret) >= _SHORTEST)


def is_secret_name(name: str) -> bool:
    """Whether an option, header or variable of this name is likely to hold a secret.

    >>> [is_secret_name(name) for name in ("Authorization", "DB_PASS", "author", "passengers")]
    [True, True, False, False]
    """
    return _SECRET_OPTION.search(name) is not None


def environment() -> dict[str, str]:
    """The environment's variables that could be secrets, whatever they are called, and options such as `--password`."""
    return _could_be_secret(os.environ) | {
        name: value for name, value in command_line().items() if is_secret_name(name)
    }


def command_line() -> dict[str, str]:
    """The command line's values that could be secrets, each by its option or else by its position."""
    found: dict[str, str] = {}
    for at, word in enumerate(sys.argv[1:], 1):
        name, _, value = word.partition("=") if word.startswith("-") else (sys.argv[at - 1], "", word)
        is_option = name.startswith("-") and "=" not in name and not found.get(name)
        found[name if is_option else f"sys.argv[{at}]"] = value
    return _could_be_secret(found)


def _could_be_secret(values: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in values.items() if len(value) >= _SHORTEST and not is_path(value)}


@functools.lru_cache(maxsize=1024)
def scrub_label(label: str) -> str:
    """A step's label as a checkpoint may hold it. It can quote SQL that was built with a value from the environment."""
    for value in sorted(environment().values(), key=len, reverse=True):
        label = label.replace(value, _MASK) if len(value) >= 2 * _SHORTEST else label
    return scrub(label)


def is_path(text: str) -> bool:
    """Whether `text` names something on this machine, or something within a folder that is there."""
    top = os.sep.join(text.split(os.sep)[:2]) if os.path.isabs(text) else text.partition(os.sep)[0]
    return os.sep in text and top != os.sep and os.path.isdir(top)


def scrub(text: str) -> str:
    """Mask the secrets in `text`.

    >>> scrub('connect("postgresql://me:hunter2@db/shop", password="hunter2")')
    'connect("postgresql://me:***@db/shop", password=***)'
    """
    for secret in sorted(_declared.copy(), key=len, reverse=True):
        if secret in text:  # A password such as "postgres" would be given away by "***ql".
            text = re.sub(rf"(?<![a-z]){re.escape(secret)}(?![a-z])", lambda _: _MASK, text)
    for pattern in (_IN_URL, _ASSIGNED, _IN_HEADER, _IN_SEQUENCE):
        text = pattern.sub(lambda found: found[1] + _MASK, text)  # A template would import, even as Python exits.
    return text


def mask_uncaught_errors() -> None:
    """In any thread. It wraps the hooks that are in place, so that a crash reporter among them still gets the error."""
    sys.excepthook = _masked(sys.excepthook)
    sys.unraisablehook = _masked(sys.unraisablehook)
    threading.excepthook = _masked(threading.excepthook)


class _Masking(io.TextIOBase):
    """Python writes each message and source line whole. Nothing is held back, as a hook may end the process."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        print(scrub(text), end="", file=self._stream, flush=True)
        return len(text)


def _masked(hook: Callable[..., object]) -> Callable[..., None]:
    @functools.wraps(hook)
    def report(*arguments: Any) -> None:
        variables = () if sys.is_finalizing() else environment().items()
        declare(options={name: value for name, value in variables if len(value) >= _SHORTEST_VARIABLE})
        with _printing, contextlib.redirect_stderr(cast(TextIO, _Masking(sys.stderr))):
            hook(*arguments)

    return report
