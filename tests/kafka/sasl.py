"""A loopback server that speaks just enough of Kafka's protocol to refuse a login. The mock cluster has no SASL."""

import contextlib
import socketserver
import struct
import threading

HANDSHAKE, VERSIONS, AUTHENTICATE = 17, 18, 36
AUTHENTICATION_FAILED = 58


def text(value):
    return struct.pack(">h", len(value)) + value


def answer(key, version):
    if key == VERSIONS:
        offered = [struct.pack(">hhh", *api) for api in [(HANDSHAKE, 0, 1), (VERSIONS, 0, 3), (AUTHENTICATE, 0, 0)]]
        if version < 3:
            return struct.pack(">hi", 0, len(offered)) + b"".join(offered) + bytes(4 if version else 0)
        return struct.pack(">hb", 0, len(offered) + 1) + b"".join(api + b"\0" for api in offered) + bytes(5)
    if key == HANDSHAKE:
        return struct.pack(">hi", 0, 1) + text(b"PLAIN")
    return struct.pack(">h", AUTHENTICATION_FAILED) + text(b"Invalid username or password") + bytes(4)


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            while size := self.rfile.read(4):
                request = self.rfile.read(int.from_bytes(size))
                key, version = struct.unpack_from(">hh", request)
                if key == AUTHENTICATE:
                    self.server.logins.append(request.split(b"\0")[-2:])
                reply = request[4:8] + answer(key, version)
                self.wfile.write(struct.pack(">i", len(reply)) + reply)


@contextlib.contextmanager
def refusing_broker():
    """Its address, and a list of the user and password of each login."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.logins, server.daemon_threads = [], True
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", server.logins
        finally:
            server.shutdown()
