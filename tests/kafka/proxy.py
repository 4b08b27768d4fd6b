"""A slow link to a broker, on loopback."""

import contextlib
import socket
import socketserver
import threading
import time


class SlowLink(socketserver.ThreadingTCPServer):
    """Each direction of each connection carries `rate` bytes a second. `cut_after` bytes to the broker, it jams."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, ports, rate):
        super().__init__(("127.0.0.1", ports["PROXY"]), _Relay)
        self.servers, self.broker = f"127.0.0.1:{ports['PROXY']}", ("127.0.0.1", ports["PROXIED"])
        self.rate, self.cut_after, self.cuts, self.received = rate, None, 0, 0

    def carry(self, source, target, is_upstream):
        with contextlib.suppress(OSError):
            while data := source.recv(16 << 10):
                if is_upstream and self.cut_after is not None:
                    self.cut_after -= len(data)
                    if self.cut_after < 0:
                        self.cut_after, self.cuts = None, self.cuts + 1
                        while source.recv(1 << 20):
                            pass
                        break
                self.received += 0 if is_upstream else len(data)
                time.sleep(len(data) / self.rate)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.broker) as broker:
            threading.Thread(target=self.server.carry, args=[broker, self.request, False], daemon=True).start()
            self.server.carry(self.request, broker, True)


@contextlib.contextmanager
def slow_link(apache, rate):
    with SlowLink(apache.ports[0], rate) as link:
        threading.Thread(target=link.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield link
        finally:
            link.shutdown()
