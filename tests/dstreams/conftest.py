import contextlib
import socket

import pytest

from tests.rdd.conftest import master  # noqa: F401


class Server:
    """Listens on loopback. The system completes a connection by itself, so a test needs no thread to accept it."""

    def __init__(self):
        self.listener = socket.socket()
        self.listener.bind(("127.0.0.1", 0))
        self.listener.settimeout(30)
        self.address = self.listener.getsockname()
        self.stack = contextlib.ExitStack()
        self.stack.enter_context(self.listener)

    def accept(self):
        connection = self.stack.enter_context(self.listener.accept()[0])
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection


@pytest.fixture
def deaf_server():
    """It has its port, and refuses connections until `listener.listen()`."""
    server = Server()
    with server.stack:
        yield server


@pytest.fixture
def server(deaf_server):
    deaf_server.listener.listen()
    return deaf_server
