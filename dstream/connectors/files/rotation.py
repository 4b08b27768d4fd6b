"""What a file's name says about the file that it may have been rotated, copied or compressed from.

A name is never proof. It only picks the files whose content is worth comparing.
"""

import functools
import posixpath
import re
from typing import NamedTuple

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".lz4", ".bz2", ".xz", ".zip")

_COMPRESSED = re.compile(f"(?:{'|'.join(map(re.escape, SUFFIXES))})$", re.IGNORECASE)
_NUMBER = r"\d[\d._:T-]*"
_DATE = r"\d{4}[._-]?\d\d[._-]?\d\d[\d._:T-]*"
_ROTATED = [
    # logrotate adds ".backup" to a log that its writer has made anew in the middle of a rotation.
    re.compile(rf"(.+?)(?:\.{_NUMBER}|[_-]{_DATE}(?:\.backup)?)()"),
    re.compile(rf"(.+\.[A-Za-z]+)[_-]{_NUMBER}()"),
    re.compile(rf"(.+?)(?:\.{_NUMBER}|[_-]{_DATE})(\.log)"),
]
_BACKUP = re.compile(r"(.+)\.(?:bak|backup|old|orig)()")
_NUMBERED = re.compile(rf"(.+?)[._-]{_NUMBER}(\.[A-Za-z]\w*|)")


class Kin(NamedTuple):
    """The names behind a file's own.

    `plain` is its own without a suffix of compression. `rotated` and `backup` are what it is a rotated file or a backup
    of. `numbered` is its name without a last number, which unrelated files such as `part-1` and `part-2` share too.
    """

    plain: str
    rotated: str | None
    backup: str | None
    numbered: str | None

    @property
    def family(self) -> str:
        """The name that all generations of one log have in common."""
        return self.rotated or self.backup or self.numbered or self.plain

    @property
    def origins(self) -> list[str]:
        """The names that it may have been made from."""
        return [*here_or_above(self.family), posixpath.splitext(self.plain)[0], self.plain]

    @property
    def is_shifted(self) -> bool:
        """Whether it is a name, such as `app.log.2.gz`, that each rotation gives to another file."""
        return re.search(r"\.\d{1,3}$", self.plain) is not None


@functools.lru_cache(1 << 16)
def kin_of(name: str) -> Kin:
    """
    >>> kin_of("logs/app.log.2.gz")[:2], kin_of("app-2024-05-01.log").rotated, kin_of("syslog-20240501").rotated
    (('logs/app.log.2', 'logs/app.log'), 'app.log', 'syslog')
    >>> kin_of("part-2.csv")
    Kin(plain='part-2.csv', rotated=None, backup=None, numbered='part.csv')
    """
    folder, base = posixpath.split(plain := _COMPRESSED.sub("", name))

    def stem(*patterns: re.Pattern[str]) -> str | None:
        found = next(filter(None, (pattern.fullmatch(base) for pattern in patterns)), None)
        return found and posixpath.join(folder, found[1] + found[2])

    return Kin(plain, stem(*_ROTATED), stem(_BACKUP), stem(_NUMBERED))


def is_compressed(name: str) -> bool:
    """By its suffix."""
    return kin_of(name).plain != name


def is_rotated_from(name: str, origin: str) -> bool:
    """Whether a name is one that a copy of `origin` may be given."""
    kin = kin_of(name)
    return origin in (*here_or_above(kin.rotated or kin.numbered), *here_or_above(kin.backup))


def here_or_above(name: str | None) -> list[str]:
    """A name, and the same in the parent folder, since rotated files are often put in a folder beside their log.

    >>> here_or_above("web/old/app.log")
    ['web/old/app.log', 'web/app.log']
    """
    if name is None:
        return []
    folder, base = posixpath.split(name)
    return [name, posixpath.join(posixpath.dirname(folder), base)] if folder else [name]
