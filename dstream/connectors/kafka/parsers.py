"""`kafkaStream`'s arguments as a `Parser`: the stream's columns, how to decode them, and the key that it updates by."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dstream.checkpoint.records import Json
from dstream.connectors.files.options import make_options
from dstream.connectors.kafka import debezium, decoders
from dstream.connectors.kafka.decoders import Binary, Decoder, TextKeys, columns_of
from dstream.connectors.kafka.discovery import Discovery
from dstream.connectors.kafka.payloads import METADATA, USUAL_METADATA, Keys, Parser
from dstream.connectors.kafka.registry import Definition, Registry, RegistryLike
from dstream.connectors.metadata import Metadata, metadata_columns
from dstream.core import codes
from dstream.core.change_events import GONE, MESSAGE_KEY
from dstream.expr.schemas import canonical, find_column, format_schema, parse_schema
from dstream.formats import connect_json, json_records
from dstream.formats.connect_json import Spelling
from dstream.formats.twin_names import with_distinct_names

HIDDEN_KEY = "_message_key"
"""A compacted topic's key as a column, until its upsert, if the user has asked for none."""

_PLAIN = {"json": None, "csv": None, "text": pa.string(), "bytes": pa.binary()}
_BINARY = {"avro": "AVRO", "protobuf": "PROTOBUF", "debezium-avro": "AVRO"}
_FORMATS = [*_PLAIN, "avro", "protobuf", "debezium-json", "debezium-avro"]
_UNITS = {None: None, "epoch_ms": "ms", "epoch_us": "us", "epoch_ns": "ns"}


@dataclass(frozen=True)
class Arguments:
    """As the user gave them. `locale` has those that files take too, by their public names."""

    format: str
    schema: Any
    key_schema: Any
    registry: RegistryLike | None
    upserts: bool
    key: str | Sequence[str] | None
    metadata: Metadata
    on_bad_record: str | None
    allow_all_rejected: bool
    decimals: str | None
    locale: Mapping[str, Any]


def make_parser(given: Arguments, discovery: Discovery) -> Parser:
    """It asks the registry and the brokers only for what the arguments and the checkpoint leave open."""
    _check(given)
    locale = {**given.locale, "timestampFormat": None} if given.format == "debezium-json" else given.locale
    options = make_options(given.format, given.on_bad_record or "reject", False, locale, given.allow_all_rejected)
    extra = "protobuf" if given.format == "protobuf" else "avro"
    url = given.registry
    registry = None if url is None else Registry("kafkaStream", url, discovery.access.timeout_s, extra)
    values: Decoder | None
    keys: Keys | None
    if given.format.startswith("debezium-"):
        columns, values, keys = _debezium_avro(given, discovery, registry) if registry else _debezium(given, discovery)
        hidden = debezium.hidden_columns(columns)
    else:
        (columns, values), keys, hidden = _values(given, discovery, registry), None, []
    metadata = metadata_columns(given.metadata, columns, METADATA, USUAL_METADATA, "kafka")
    needs_key = "key" in metadata or given.upserts
    definition = _key_definition(given, discovery, registry) if needs_key else None
    shown = None
    if definition:
        binary, fields = Binary(definition.kind, registry, definition), canonical(columns_of(definition, "key"))
        shown = Keys(binary, fields, is_bare=not decoders.is_record(definition))
    if given.upserts and keys is None:
        columns, keys = _upsert_keys(given, columns, shown)
        if keys and isinstance(values, Binary):
            values = dataclasses.replace(values, in_key=keys.checked)
        if keys and not shown and keys.columns.types not in ([pa.string()], [pa.binary()]):
            hidden.append(pa.field(MESSAGE_KEY, pa.binary()))
        if keys is None and not {"key", "rawKey"} & metadata.keys():
            metadata["key" if shown else "rawKey"] = HIDDEN_KEY
        metadata = metadata_columns(metadata, columns, METADATA, USUAL_METADATA, "kafka")
    upsert_key = keys.columns.names if keys else [metadata.get("key") or metadata["rawKey"]] if given.upserts else []
    hidden += [pa.field(GONE, pa.bool_())] if upsert_key else []
    strict = bool(upsert_key) and given.on_bad_record != "reject"
    options = dataclasses.replace(options, schema=columns)
    return Parser(given.format, options, metadata, values, shown, keys, tuple(upsert_key), tuple(hidden), strict)


def _check(given: Arguments) -> None:
    format = given.format
    if not isinstance(format, str) or format not in _FORMATS:
        raise codes.INVALID_ARGUMENT(f"kafkaStream has no format {format!r}.", f"It reads {', '.join(_FORMATS)}.")
    if not isinstance(given.upserts, bool):
        raise codes.INVALID_ARGUMENT(f"upserts is True or False, not {given.upserts!r}.")
    is_debezium = format.startswith("debezium-")
    if given.key is not None and not (is_debezium or given.upserts):
        raise codes.INVALID_ARGUMENT(
            "key names the columns by which a stream updates, and this one appends.",
            'Pass upserts=True too. For the message\'s key as a column, pass metadata=["key"] instead.',
        )
    if format == "debezium-avro" and given.registry is None:
        raise codes.INVALID_ARGUMENT("debezium-avro needs a schema registry.", "Pass its URL as schemaRegistry=...")
    if given.registry is not None and format not in _BINARY:
        raise codes.INVALID_ARGUMENT(f"schemaRegistry is for {', '.join(_BINARY)}, not for {format}.")
    if is_debezium and given.key_schema is not None:
        raise codes.INVALID_ARGUMENT("Debezium's keys need no keySchema.", "To name their columns, pass key=...")
    if given.decimals not in ((None, "precise", "string", "double") if format == "debezium-json" else (None,)):
        raise codes.INVALID_ARGUMENT('decimalHandlingMode is for debezium-json: "precise", "string" or "double".')
    if format == "debezium-json" and given.locale["timestampFormat"] not in list(_UNITS):
        raise codes.INVALID_ARGUMENT('with debezium-json, timestampFormat is "epoch_ms", "epoch_us" or "epoch_ns".')


def _values(given: Arguments, discovery: Discovery, registry: Registry | None) -> tuple[pa.Schema, Decoder | None]:
    format, schema = given.format, given.schema
    if format in _PLAIN:
        return _plain_columns(format, schema), None
    kind, reader = _BINARY[format], _given_definition(schema)
    if registry and schema is None:
        found = discovery.once("value", lambda: _required(discovery.definition(registry, "value"), discovery, registry))
        reader = Definition.of(found)
    if reader is None and registry is None:
        example = "the text of its .avsc file" if format == "avro" else "the message's generated class"
        raise codes.MISSING_SCHEMA(
            f"kafkaStream needs the {format.title()} schema in which the messages are written.",
            f"Pass schemaRegistry=..., or as schema=... {example}.",
        )
    if reader and reader.kind != kind:
        remedy = f'Pass format="{reader.kind.lower()}".' if reader.kind in _BINARY.values() else None
        raise codes.INVALID_SCHEMA(f"the schema is {reader.kind.title()}, and the format is {format}.", remedy)
    columns = canonical(columns_of(reader)) if reader else parse_schema(schema)
    return columns, Binary(kind, registry, reader, inferred=schema is None)


def _plain_columns(format: str, schema: Any) -> pa.Schema:
    if (kind := _PLAIN[format]) is None:
        if schema is None:
            raise codes.MISSING_SCHEMA(
                f"kafkaStream needs a schema for {format}, as a topic may be empty or change.",
                'Pass schema="name type, ...". To see some messages first, read them with format="text".',
            )
        return parse_schema(with_distinct_names(schema))
    columns = pa.schema([("value", kind)]) if schema is None else parse_schema(schema)
    if columns.types != [kind]:
        raise codes.INVALID_SCHEMA(
            f"format {format!r} gives the one column value.", "Omit the schema, and use select()."
        )
    return columns


def _given_definition(schema: Any) -> Definition | None:
    """An Avro schema, as JSON text or parsed, or a Protobuf message's class or descriptor. Columns are neither."""
    if hasattr(descriptor := getattr(schema, "DESCRIPTOR", schema), "fields_by_number"):
        return Definition.of(["PROTOBUF", *decoders.protobuf().files_of(descriptor)])
    if isinstance(schema, str) and schema.lstrip().startswith("syntax"):
        raise codes.INVALID_SCHEMA(
            "kafkaStream does not compile .proto files.", "Pass the class that protoc generates for the message."
        )
    is_json = isinstance(schema, str) and (schema.lstrip()[:1] in ("{", "[") or schema.strip()[-1:] == '"')
    if not (is_json or isinstance(schema, Mapping | list)):
        return None
    return Definition("AVRO", (("", schema if is_json else json.dumps(schema, default=str)),))


def _required(definition: Definition | None, discovery: Discovery, registry: Registry) -> Definition:
    if definition is None:
        raise codes.MISSING_SCHEMA(
            f'{registry} has no subject "{discovery.topics[0]}-value", and no schema that a recent message names.',
            "Check schemaRegistry, or pass the columns as schema=...",
        )
    return definition


def _key_definition(given: Arguments, discovery: Discovery, registry: Registry | None) -> Definition | None:
    if given.key_schema is not None:
        if (definition := _given_definition(given.key_schema)) is None:
            raise codes.INVALID_SCHEMA(
                f"keySchema is an Avro schema or a Protobuf message's class, not {given.key_schema!r}.",
                'For a bare Avro value, give its type, as in {"type": "long"}.',
            )
        return definition
    found = registry and discovery.once("key schema", lambda: discovery.definition(registry, "key") or False)
    return Definition.of(found) if found else None


def _key_columns(columns: pa.Schema, key: Any) -> pa.Schema:
    names = [key] if isinstance(key, str) else key
    if not (isinstance(names, list | tuple) and names):
        raise codes.INVALID_ARGUMENT(f"kafkaStream's key is a column's name or a list of names, not {key!r}.")
    found = dict.fromkeys(find_column(columns, name, "kafkaStream's key") for name in names)
    return pa.schema(map(columns.field, found))


def _upsert_keys(given: Arguments, columns: pa.Schema, shown: Keys | None) -> tuple[pa.Schema, Keys | None]:
    """The stream's columns, and those of them that a message's key holds. A record's fields are all among them."""
    if shown and not shown.is_bare:
        names = set(map(str.lower, columns.names))
        repeated = [name for name in columns.names if name.lower() in map(str.lower, shown.columns.names)]
        columns = pa.schema([*(field for field in shown.columns if field.name.lower() not in names), *columns])
        own = _key_columns(columns, shown.columns.names)
        if given.key is not None and set(_key_columns(columns, given.key).names) != set(own.names):
            raise codes.INVALID_ARGUMENT(f"the messages' key is ({', '.join(own.names)}).", "Leave out key=.")
        return columns, Keys(shown.decoder, own, checked=tuple(repeated))
    if given.key is None:
        return columns, None
    own = _key_columns(columns, given.key)
    if shown and len(own) > 1:
        raise codes.INVALID_ARGUMENT("the messages' key is one value, so key names one column.")
    return columns, Keys(shown.decoder if shown else TextKeys(), own, checked=tuple(own.names), is_declared=True)


def _debezium_key(given: Arguments, discovery: Discovery, columns: pa.Schema, find: Any) -> pa.Schema:
    if (key := discovery.once("key", find) if given.key is None else given.key) is None:
        raise codes.MISSING_UPSERT_KEY(
            f'no recent message of topic "{discovery.topics[0]}" has a key that names the columns of a primary key.',
            "If the topic is empty, name them with key=... If the table has no primary key, give it one, or set the "
            "connector's message.key.columns, and take a new snapshot into a new topic.",
        )
    return _key_columns(columns, key)


def _debezium_avro(given: Arguments, discovery: Discovery, registry: Registry) -> tuple[pa.Schema, Decoder, Keys]:
    def find_columns() -> str:
        if (row := debezium.row_type(_required(discovery.definition(registry, "value"), discovery, registry))) is None:
            raise codes.INVALID_SCHEMA(
                f'the schema of topic "{discovery.topics[0]}" is not that of Debezium\'s change events in Avro.',
                'If a transform has flattened them, pass format="avro" and upserts=True.',
            )
        return format_schema(canonical(pa.schema(row.arrow)))

    def find_key() -> Json:
        definition = discovery.definition(registry, "key")
        return columns_of(definition).names if definition and decoders.is_record(definition) else None

    columns = parse_schema(discovery.once("columns", find_columns) if given.schema is None else given.schema)
    binary, inferred = Binary("AVRO", registry, None), tuple(columns.names) if given.schema is None else ()
    keys = Keys(debezium.AvroKeys(binary), _debezium_key(given, discovery, columns, find_key))
    return columns, debezium.AvroEvents(binary, inferred), keys


def _debezium(given: Arguments, discovery: Discovery) -> tuple[pa.Schema, Decoder, Keys]:
    def find_columns() -> str:
        envelopes, (objects, _) = debezium.unwrapped(discovery.newest("value"))
        if row := next(filter(None, map(debezium.row_schema, envelopes.drop_null().unique().to_pylist())), None):
            return format_schema(canonical(pa.schema(connect_json.column_type(row))))
        names = ", ".join(json_records.keys_of(debezium.rows_after(objects)))
        raise codes.MISSING_SCHEMA(
            f'no recent message of topic "{discovery.topics[0]}" is a change event with its schema.',
            'Pass schema="name type, ..." with the types that the database has.' + (names and f" It has {names}."),
        )

    def find_key() -> Json:
        return json_records.keys_of(debezium.unwrapped(discovery.newest("key"))[1].array.drop_null()[:1]) or None

    def find_spelling() -> Json:
        envelopes, (objects, _) = debezium.unwrapped(discovery.newest("value"))
        rows = debezium.rows_after(objects.filter(envelopes.is_null()))
        return (
            connect_json.evidence(columns, json_records.texts_under(rows, columns.names, False, columns.names)) or None
        )

    columns = parse_schema(discovery.once("columns", find_columns) if given.schema is None else given.schema)
    is_doubtful = given.schema is not None and any(map(connect_json.is_doubtful, columns.types))
    known = (is_doubtful and discovery.once("spelling", find_spelling)) or {}
    unit = _UNITS[given.locale["timestampFormat"]]
    spelling = Spelling(given.decimals or known.get("decimals"), unit, known.get("micros", ()) if unit != "ns" else ())
    keys = Keys(debezium.JsonKeys(spelling), _debezium_key(given, discovery, columns, find_key))
    return columns, debezium.JsonEvents(spelling, tuple(columns.names) if given.schema is None else ()), keys
