"""librdkafka's mock cluster, as a program. It prints its address, then runs one command for each line of input.

confluent-kafka has no binding for the mock's C interface, which alone can create a topic or take a broker down.
A command is a JSON list of a function's name, less its prefix, and its arguments. The answer is its error code.
"""

import ctypes
import json
import sys
from pathlib import Path

import confluent_kafka


def librdkafka():
    package = Path(confluent_kafka.__file__).parent
    bundled = [*package.parent.glob("confluent_kafka.libs/librdkafka*"), *package.glob(".dylibs/librdkafka*")]
    return ctypes.CDLL(str(bundled[0]) if bundled else confluent_kafka.cimpl.__file__)


def main(brokers):
    library = librdkafka()
    for name in ("conf_new", "new", "mock_cluster_new"):
        getattr(library, f"rd_kafka_{name}").restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    settings = ctypes.c_void_p(library.rd_kafka_conf_new())
    library.rd_kafka_conf_set(settings, b"log_level", b"0", None, ctypes.c_size_t(0))
    handle = ctypes.c_void_p(library.rd_kafka_new(0, settings, None, ctypes.c_size_t(0)))
    cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(handle, brokers))
    print(library.rd_kafka_mock_cluster_bootstraps(cluster).decode(), flush=True)
    for line in sys.stdin:
        name, *given = json.loads(line)
        arguments = [value.encode() if isinstance(value, str) else ctypes.c_int64(value) for value in given]
        print(getattr(library, f"rd_kafka_mock_{name}")(cluster, *arguments), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
