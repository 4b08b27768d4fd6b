"""Text as bytes, bytes as text, and digests."""

import base64
import hashlib
import re
import struct
import urllib.parse
import zlib
from typing import Any

import pyarrow as pa

from dstream.core import codes
from dstream.spark.errors import analysis, unsupported
from dstream.spark.expressions.definitions import ANY, Invocation, builder, define, one_of
from dstream.spark.expressions.fallbacks import by_batch, by_row
from dstream.spark.expressions.values import BINARY, DATE, DOUBLE, FLOAT, INT, LONG, STRING, TIMESTAMP, Value
from dstream.spark.sql import types as T

_CHARSETS = {
    "utf-8": "utf-8",
    "us-ascii": "ascii",
    "iso-8859-1": "latin-1",
    "utf-16be": "utf-16-be",
    "utf-16le": "utf-16-le",
}
_WORD = 2**32 - 1

define("md5", [BINARY], STRING, "md5({0})")
define("sha1 sha", [BINARY], STRING, "sha1({0})")
# A line break follows every 76 characters.
define(
    "base64",
    [BINARY],
    STRING,
    "rtrim(regexp_replace(to_base64({0}), '.{{76}}', '\\0' || chr(13) || chr(10), 'g'), chr(13) || chr(10))",
    nullable=True,
)
define("hex", [one_of(LONG, BINARY, STRING)], STRING, "hex({0})", nullable=True)
define("unhex", [STRING], BINARY, "unhex(if(regexp_full_match({0}, '[[:xdigit:]]*'), {0}, NULL))", nullable=True)
define("bin", [LONG], STRING, "bin({0})", nullable=True)


@builder("sha2", [BINARY, INT], nullable=True)
def _sha2(call: Invocation) -> Value:
    if (bits := call.constant(1)) not in (0, 224, 256, 384, 512):
        raise analysis(codes.INVALID_ARGUMENT, f"sha2 has no digest of {bits} bits.", "Use 224, 256, 384 or 512.")
    return call.result(
        f"sha256({call[0]})" if bits in (0, 256) else by_row(call, _digest, STRING, call[0], bits=bits), STRING
    )


def _digest(data: bytes, bits: int) -> str:
    return hashlib.new(f"sha{bits}", data).hexdigest()


@builder("crc32", [BINARY])
def _crc32(call: Invocation) -> Value:
    return call.result(by_row(call, zlib.crc32, LONG, call[0]), LONG)


@builder("unbase64", [STRING])
def _unbase64(call: Invocation) -> Value:
    return call.result(by_row(call, _from_base64, BINARY, call[0]), BINARY)


def _from_base64(text: str) -> bytes:
    """Other characters are passed over, and padding may be left out."""
    digits = re.sub(r"[^A-Za-z0-9+/=]", "", text)
    return base64.b64decode(digits if "=" in digits else digits + "=" * (-len(digits) % 4), validate=True)


@builder("encode", [STRING, STRING], nullable=True)
@builder("decode", [BINARY, STRING], nullable=True)
def _transcode(call: Invocation) -> Value:
    if (charset := _CHARSETS.get(str(call.constant(1)).lower())) is None:
        raise unsupported(f"the character set {call[1].text}", f"Use one of: {', '.join(_CHARSETS)}.")
    fn, kind = (_encoded, BINARY) if call.name == "encode" else (_decoded, STRING)
    return call.result(
        f"{call.name}({call[0]})" if charset == "utf-8" else by_row(call, fn, kind, call[0], charset=charset), kind
    )


def _encoded(text: str, charset: str) -> Any:
    return text.encode(charset)


def _decoded(data: bytes, charset: str) -> Any:
    return data.decode(charset)


@builder("url_encode url_decode", [STRING], nullable=True)
def _url(call: Invocation) -> Value:
    return call.result(by_row(call, _escaped if call.name == "url_encode" else _unescaped, STRING, call[0]), STRING)


def _escaped(text: str) -> str:
    return urllib.parse.quote_plus(text, safe="*").replace("~", "%7E")


def _unescaped(text: str) -> str:
    if re.search(r"%(?![0-9A-Fa-f]{2})", text):
        raise ValueError("[CANNOT_DECODE_URL] A percent sign is not followed by two hexadecimal digits.")
    return urllib.parse.unquote_plus(text)


@builder("hash", [ANY], variadic=True, nullable=False)
def _hash(call: Invocation) -> Value:
    parts = [_hashed(call, value) for value in call.args]
    return call.result(
        by_batch(call, _murmur_rows, INT, *(sql for sql, _ in parts), layouts=[each for _, each in parts]), INT
    )


def _hashed(call: Invocation, value: Value) -> tuple[str, str]:
    """What Spark hashes for a value, and how `struct` lays it out, unless it is bytes."""
    if value.type in (STRING, BINARY):
        return call.cast(value, BINARY).sql, ""
    if value.type in (LONG, TIMESTAMP):
        return value.sql if value.type == LONG else f"epoch_us({value})", "<q"
    if value.type in (FLOAT, DOUBLE):
        return value.sql, "<f" if value.type == FLOAT else "<d"
    if isinstance(value.type, T.IntegralType | T.BooleanType | T.DateType | T.NullType):
        return f"({value} - DATE '1970-01-01')" if value.type == DATE else f"CAST({value} AS INTEGER)", "<i"
    raise unsupported(f"the hash of {value.type.simpleString()}")


def _murmur_rows(*columns: pa.Array, layouts: list[str]) -> pa.Array:
    hashes = [42] * len(columns[0])
    for column, layout in zip(columns, layouts, strict=True):
        for at, value in enumerate(column.to_pylist()):
            if value is not None:
                hashes[at] = _murmur(struct.pack(layout, value + 0) if layout else value, hashes[at])
    return pa.array(hashes, pa.uint32()).view(pa.int32())


def _murmur(data: bytes, state: int) -> int:
    """MurmurHash3, except that each byte after the last whole word is mixed in as a signed word of its own."""
    for word in struct.unpack(f"<{len(data) // 4}i{len(data) % 4}b", data):
        word = word * 0xCC9E2D51 & _WORD
        state ^= (word << 15 | word >> 17) * 0x1B873593 & _WORD
        state = ((state << 13 | state >> 19) * 5 + 0xE6546B64) & _WORD
    state ^= len(data)
    state = (state ^ state >> 16) * 0x85EBCA6B & _WORD
    state = (state ^ state >> 13) * 0xC2B2AE35 & _WORD
    return state ^ state >> 16
