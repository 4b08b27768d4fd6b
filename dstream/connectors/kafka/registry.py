"""A schema registry, through confluent-kafka's client. Its credentials are never shown or saved.

Only the registry's own answer that it has no such schema is a fault of a message. Any other failure is an outage.
"""

import functools
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from dstream.checkpoint.records import Json
from dstream.core import codes, secrets
from dstream.core.errors import one_line
from dstream.core.extras import need

RegistryLike = str | Mapping[str, Any]

_LOGIN = re.compile(r"(?<=://)([^,]*)@")
_NOT_FOUND = (40401, 40402, 40403)
_REFUSED_SCHEMA = (409, 422)

_asking = threading.RLock()


class Definition(NamedTuple):
    """A schema of a `kind` such as AVRO: the names and texts of those that it refers to, and then its own.

    In a Protobuf file, `path` leads to the type of the message.
    """

    kind: str
    texts: tuple[tuple[str, str], ...]
    path: tuple[int, ...] = ()

    @classmethod
    def of(cls, saved: Json) -> "Definition":
        """From its form in JSON."""
        return cls(saved[0], tuple(map(tuple, saved[1])), tuple(saved[2]))


class NoSuchSchema(Exception):
    """The registry says that it has none."""


class Registry:
    """It is pickled for workers. Each process asks once for each schema."""

    def __init__(self, feature: str, given: RegistryLike, timeout_s: float, extra: str) -> None:
        settings = dict(given) if isinstance(given, Mapping) else {"url": given}
        secrets.declare(options=settings)
        url = settings.pop("url", None)
        if not isinstance(url, str) or not all(re.match(r"\s*https?://\S", one) for one in url.split(",")):
            raise codes.INVALID_ARGUMENT(
                f'{feature} takes schemaRegistry as a URL such as "https://registry:8081", or as a dict with a "url".'
            )
        if login := _LOGIN.search(url):
            settings.setdefault("basic.auth.user.info", unquote(login[1]))
        self._feature, self._extra, self._name, self.url = feature, extra, uuid.uuid4().hex, _LOGIN.sub("", url)
        self.credentials = {name: value for name, value in settings.items() if secrets.is_secret_name(str(name))}
        self._options: dict[str, Any] = {"timeout": timeout_s, "max.retries": 0}
        self._options |= {name: value for name, value in settings.items() if name not in self.credentials}
        _client(self)

    def __repr__(self) -> str:
        return f"the schema registry at {self.url}"

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Registry) and other._name == self._name

    def by_id(self, id: int) -> Definition:
        """The schema that a message names."""
        return _by_id(self, id)

    def latest(self, subject: str) -> Definition:
        """A subject's newest schema."""
        return self._definition(lambda client, fmt: client.get_latest_version(subject, fmt=fmt).schema)

    def register(self, subject: str, avro: str) -> int:
        """The id of an Avro schema. One that the subject already has needs no right to write."""
        schema = self._library().Schema(avro, "AVRO")
        try:
            return self._ask(lambda client: client.lookup_schema(subject, schema).schema_id)
        except NoSuchSchema:
            return self._ask(lambda client: client.register_schema(subject, schema), subject)

    def _library(self) -> Any:
        return need("confluent_kafka.schema_registry", self._extra, self._feature)

    def _definition(self, get: Callable[[Any, str | None], Any]) -> Definition:
        schema = self._ask(lambda client: get(client, None))
        kind = schema.schema_type or "AVRO"
        if fmt := "serialized" if kind == "PROTOBUF" else None:
            schema = self._ask(lambda client: get(client, fmt))
        return Definition(kind, (*self._references(schema, fmt, set()), ("schema.proto", schema.schema_str)))

    def _references(self, schema: Any, fmt: str | None, seen: set[str]) -> Iterator[tuple[str, str]]:
        for one in (one for one in schema.references or () if one.name not in seen):
            seen.add(one.name)
            found = self._ask(lambda client: client.get_version(one.subject, one.version, True, fmt).schema)  # noqa: B023
            yield from self._references(found, fmt, seen)
            yield one.name, found.schema_str

    def _ask(self, request: Callable[[Any], Any], registering: str | None = None) -> Any:
        client = _client(self)
        try:
            with _asking:
                client.clear_caches()  # They take one form of a schema for another.
                return request(client)
        except Exception as error:
            status, cause = getattr(error, "http_status_code", None), self._say(error)
            if getattr(error, "error_code", None) in _NOT_FOUND:
                raise NoSuchSchema from None
        if registering and status in _REFUSED_SCHEMA:
            raise codes.INCOMPATIBLE_TARGET(
                f'{self} refuses the stream\'s schema for the subject "{registering}": {cause}',
                "Give the columns the types that they had, or write to another topic.",
            )
        if status in (401, 403):
            raise codes.SERVICE_UNAVAILABLE(
                f"{self} denies access: {cause}", 'Check the login in schemaRegistry, such as "basic.auth.user.info".'
            )
        raise codes.SERVICE_UNAVAILABLE(f"{self} is not available: {cause}", "Check its URL, and that it is up.")

    def _say(self, error: Exception) -> str:
        """A worker has not been told of the secrets."""
        logins = [str(value) for value in self.credentials.values()]
        parts = [*logins, *(login.partition(":")[2] for login in logins)]
        secrets.declare(options={f"secret {at}": part for at, part in enumerate(parts)})
        return secrets.scrub(one_line(error))


@functools.lru_cache(maxsize=16)
def _client(registry: Registry) -> Any:
    library = registry._library()
    try:
        return library.SchemaRegistryClient({"url": registry.url, **registry._options, **registry.credentials})
    except (ValueError, TypeError, OSError) as error:
        raise codes.INVALID_ARGUMENT(
            f"{registry._feature} cannot use its schemaRegistry: {registry._say(error)}",
            "A dict has the settings of confluent-kafka's client, such as basic.auth.user.info and ssl.ca.location.",
        ) from None


@functools.lru_cache(maxsize=1024)
def _by_id(registry: Registry, id: int) -> Definition:
    return registry._definition(lambda client, fmt: client.get_schema(id, fmt=fmt))
