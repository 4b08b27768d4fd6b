"""A small schema registry on loopback, with the parts of Confluent's REST API that clients use."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext


class Registry:
    """Set `failure` to a status that every request gets, `login` to require one, or `frozen` to refuse new versions."""

    def __init__(self):
        self.schemas, self.subjects, self.requests = [], {}, 0
        self.failure, self.login, self.frozen = None, None, False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.registry, self.url = self, f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        self.client = SchemaRegistryClient({"url": self.url})

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def avro(self, topic, schema, values, part="value"):
        """The values, as confluent-kafka's serializer writes them."""
        text = schema if hasattr(schema, "schema_str") else json.dumps(schema)
        write = AvroSerializer(self.client, text, conf={"subject.name.strategy.type": "TOPIC"})
        return [write(value, SerializationContext(topic, part)) for value in values]

    def protobuf(self, topic, messages, part="value"):
        write = ProtobufSerializer(type(messages[0]), self.client, {"subject.name.strategy.type": "TOPIC"})
        return [write(message, SerializationContext(topic, part)) for message in messages]

    def read_avro(self, topic, data, part="value"):
        read = AvroDeserializer(self.client, conf={"subject.name.strategy.type": "TOPIC"})
        return read(data, SerializationContext(topic, part))

    def answer(self, path, query, body):
        match path, body:
            case ["schemas", "ids", id], None:
                return self._shown(int(id), query) if 0 < int(id) <= len(self.schemas) else _error(404, 40403)
            case ["subjects", subject, "versions"], dict():
                schema, ids = _essence(body), self.subjects.setdefault(subject, [])
                self.schemas += [] if schema in self.schemas else [schema]
                if (id := self.schemas.index(schema) + 1) not in ids:
                    if self.frozen and ids:
                        return _error(409, 409, "Schema being registered is incompatible with an earlier schema")
                    ids.append(id)
                return 200, {"id": id}
            case ["subjects", subject, *_], _ if subject not in self.subjects:
                return _error(404, 40401)
            case ["subjects", subject], dict():
                ids = [id for id in self.subjects[subject] if self.schemas[id - 1] == _essence(body)]
                return self._version(subject, ids[0], query) if ids else _error(404, 40403)
            case ["subjects", subject, "versions", version], None:
                return self._version(
                    subject, self.subjects[subject][-1 if version == "latest" else int(version) - 1], query
                )
        return _error(404, 404)

    def _shown(self, id, query):
        """Protobuf is given as a descriptor only on request, and otherwise as the text of a .proto file."""
        schema = self.schemas[id - 1]
        is_text = schema.get("schemaType") == "PROTOBUF" and query.get("format") != ["serialized"]
        return 200, {**schema, "schema": 'syntax = "proto3";'} if is_text else schema

    def _version(self, subject, id, query):
        about = {"subject": subject, "id": id, "version": self.subjects[subject].index(id) + 1}
        return 200, {**self._shown(id, query)[1], **about}


def _essence(body):
    return {
        name: body[name] for name in ("schema", "schemaType", "references") if body.get(name) not in (None, [], "AVRO")
    }


def _error(status, code, message="Not found"):
    return status, {"error_code": code, "message": message}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry, url, size = self.server.registry, urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(size)) if size else None
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        registry.requests += 1
        if registry.failure:
            status, answer = _error(registry.failure, registry.failure, "Out of order")
        elif registry.login not in (None, login):
            status, answer = _error(401, 401, f"Unauthorized: {login}")
        else:
            status, answer = registry.answer(list(map(unquote, url.path.split("/")[1:])), parse_qs(url.query), body)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass
