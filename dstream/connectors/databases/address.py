"""Where a database is. The password stays in this process: it is in no text made here, and in no pickled copy."""

import os
import re
from typing import Any

from dstream.core import codes, secrets
from dstream.core.extras import need

_EXAMPLE = 'Give a path for SQLite, or a URL such as "postgresql://user@host/database".'


class Address:
    """`backend` is `sqlite` or `postgresql`, and `shown` a path or a URL without user, password or options."""

    def __init__(self, given: Any) -> None:
        sqlalchemy = need("sqlalchemy", "postgres" if re.match(r"postgres\S*://", str(given)) else "sql", "toDatabase")
        url = given if isinstance(given, sqlalchemy.URL) else _parse(sqlalchemy, given)
        self.backend = re.sub("^postgres$", "postgresql", url.get_backend_name())
        hidden = {name: value for name, value in url.query.items() if re.search("password|secret|_key$", name)}
        self._secrets = {**hidden, **({"password": str(url.password)} if url.password else {})}
        secrets.declare(options=self._secrets)
        if self.backend == "sqlite":
            if url.host or url.query or url.database in (None, "", ":memory:"):
                raise codes.INVALID_ARGUMENT("toDatabase needs SQLite to be a file, with no options.", _EXAMPLE)
            self.shown = os.path.abspath(os.path.expanduser(url.database))
            self.url = sqlalchemy.URL.create("sqlite", database=self.shown)
        elif self.backend == "postgresql":
            need("psycopg", "postgres", "toDatabase")
            options = url.difference_update_query(hidden).query
            self.url = sqlalchemy.URL.create(
                "postgresql+psycopg", url.username, None, url.host, url.port, url.database, options
            )
            self.shown = str(sqlalchemy.URL.create("postgresql", host=url.host, port=url.port, database=url.database))
        else:
            raise codes.UNSUPPORTED_FEATURE(
                f"toDatabase writes to PostgreSQL and SQLite, not to {self.backend}.",
                "For another database, write a Sink and pass it to toSink().",
            )

    def engine(self, connect_args: dict[str, Any], **options: Any) -> Any:
        """A SQLAlchemy engine. The URL's own options win over `connect_args`."""
        import sqlalchemy

        defaults = {name: value for name, value in connect_args.items() if name not in self.url.query}
        return sqlalchemy.create_engine(self.url, connect_args={**defaults, **self._secrets}, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_secrets": {}}


def _parse(sqlalchemy: Any, given: Any) -> Any:
    """No error repeats the text, which may hold a password where it is not looked for."""
    if not isinstance(given, str | os.PathLike):
        raise codes.INVALID_ARGUMENT(f"toDatabase takes a path or a URL, not {type(given).__name__}.", _EXAMPLE)
    text = os.fspath(given)
    if not re.match(r"[\w+]{2,}:|\w+=\S* +\w+=", text):
        return sqlalchemy.URL.create("sqlite", database=text)
    try:
        url = sqlalchemy.make_url(text)
    except (sqlalchemy.exc.ArgumentError, ValueError):
        url = None
    if url is None or (
        url.host is not None and any("@" in part for part in (url.host, url.database or "", *url.query))
    ):
        raise codes.INVALID_ARGUMENT("toDatabase cannot read its URL.", f"{_EXAMPLE} In a password, write @ as %40.")
    return url
