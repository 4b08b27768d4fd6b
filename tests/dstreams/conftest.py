import contextlib
import fcntl
import socket
import termios
import time

import pytest

from tests.rdd.conftest import master  # noqa: F401

TIMEOUT_S = 120


def deliver(connection, data):
    """Send, and wait until the other end's system has it all, which even loopback may put off on a busy machine."""
    connection.sendall(data)
    deadline = time.monotonic() + TIMEOUT_S
    with contextlib.suppress(OSError):  # Only Linux tells.
        while any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))):
            assert time.monotonic() < deadline
            time.sleep(0.002)


class Server:
    """Listens on loopback. The system completes a connection by itself, so a test needs no thread to accept it."""

    def __init__(self):
        self.listener = socket.socket()
        self.listener.bind(("127.0.0.1", 0))
        self.listener.settimeout(TIMEOUT_S)
        self.address = self.listener.getsockname()
        self.stack = contextlib.ExitStack()
        self.stack.enter_context(self.listener)

    def accept(self):
        connection = self.stack.enter_context(self.listener.accept()[0])
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection


@pytest.fixture
def deaf_server(monkeypatch):
    """It has its port, and refuses connections until `listener.listen()`."""
    monkeypatch.setattr("dstream.connectors.socket._CONNECT_S", TIMEOUT_S)
    server = Server()
    with server.stack:
        yield server


@pytest.fixture
def server(deaf_server):
    deaf_server.listener.listen()
    return deaf_server
