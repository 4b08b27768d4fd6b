"""`onError="reject"` with a real service, which the function does not call for every row."""

import functools
import http.client
import http.server
import json
import socket
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from tests.errors import raises
from tests.keyed.test_row_errors import mapped, numbers, records

ANSWERS = {"500": (500, "{}"), "401": (401, "{}"), "404": (404, "{}"), "page": (200, "<html>"), "JSON": (200, "{}")}


@pytest.fixture
def service():
    """It has no value for a negative number. The client keeps its connection."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            status, body = server.outage or (server.unknown if "-" in self.path else (200, '{"v": 1}'))
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

    def get(n):
        with lock:
            connection.request("GET", f"/{n}")
            body = (response := connection.getresponse()).read()
        if response.status != 200:
            raise urllib.error.HTTPError(f"/{n}", response.status, "", None, None)
        return json.loads(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        connection, lock = http.client.HTTPConnection(*server.server_address), threading.Lock()
        server.get, server.outage, server.unknown = get, None, ANSWERS["JSON"]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        connection.close()
        server.shutdown()


def in_a_thread(get):
    def look_up(n):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(get, n).result()["v"]

    return functools.cache(look_up)


LOOKUPS = {
    "cached": lambda get: functools.cache(lambda n: get(n)["v"]),
    "cached answers": lambda get: functools.partial(lambda get, n: get(n)["v"], functools.cache(get)),
    "some rows": lambda get: lambda n: n % 2 and get(n)["v"],
    "in a thread": in_a_thread,
}


def each(look_up):
    def call(table):
        for n in table["n"].to_pylist():
            try:
                look_up(n)
            except Exception:
                raise ValueError(f"no value for {n}") from None
        return table

    return call


@pytest.mark.parametrize("outage", ANSWERS)
@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.slow
def test_an_outage_rejects_no_row(ssc, saved, service, lookup, outage):
    mapped(ssc, each(LOOKUPS[lookup](service.get)), [0, 1], [0, 3, 4, 5, 7]).toMemory()
    ssc.step()
    service.outage = ANSWERS[outage]
    with raises("BATCH_FAILED", "no row is rejected"):
        ssc.step()
    assert records(saved) == []


@pytest.mark.parametrize("rows", [[1], [1, 2, 3]])
def test_an_outage_in_the_first_batch_rejects_no_row(ssc, service, rows):
    service.outage = ANSWERS["JSON"]
    mapped(ssc, each(lambda n: service.get(n)["v"]), rows).toMemory()
    with raises("BATCH_FAILED", "no row is rejected"):
        ssc.step()


@pytest.mark.parametrize(("lookup", "unknown"), [("some rows", "JSON"), ("cached", "404")])
def test_a_row_that_a_working_service_does_not_know_is_rejected(ssc, saved, service, lookup, unknown):
    service.unknown = ANSWERS[unknown]
    mapped(ssc, each(LOOKUPS[lookup](service.get)), [0, 2, 4, 5, -3, 6]).toMemory()
    ssc.step()
    assert records(saved) == [-3]


def test_a_server_error_for_one_row_is_an_outage_even_if_only_the_message_says_so(ssc, service):
    def call(table: pa.Table):
        for n in table["n"].to_pylist():
            if "v" not in service.get(n):
                raise ValueError("the lookup gave status 500")
        return table

    mapped(ssc, call, [1, -1]).toMemory()
    with raises("BATCH_FAILED", "not available"):
        ssc.step()


def test_converting_many_rows_does_not_pass_for_a_request(ssc, service):
    def call(frame):
        each(lambda n: n < 0 and service.get(n)["v"])(pa.table({"n": frame.n.to_numpy()}))
        return frame.assign(text=frame.n.map(str).astype(object))

    numbers(ssc, [*range(2000), -1]).mapPandas(call, "n bigint, text varchar", onError="reject").toMemory()
    with raises("BATCH_FAILED", "no other row shows"):
        ssc.step()


def test_cleaning_up_a_socket_or_a_pool_is_no_request(ssc, saved):
    def call(n):
        socket.socket().close()
        ThreadPoolExecutor(1).shutdown()
        return 1 // n

    mapped(ssc, each(lambda n: n or call(n)), [1, 0]).toMemory()
    ssc.step()
    assert records(saved) == [0]
