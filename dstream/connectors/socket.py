"""Lines from a TCP server. They cannot be read twice, so they are written to the checkpoint before a plan names them.

A range, which is also the position after it, is `{"receiver", "end", "segments": [[name, crc32]]}`. The offset `end`
means something only to the receiver with that id, which lives as long as its process. It keeps its lines until a
position has passed them, so a plan that is dropped loses none.

The receiver's buffer is a stretch of one endless sequence of lines, each ended by LF, and is addressed by offsets.
No line holds a CR, so one that begins with it stands for a refused line: CR, the reason, a tab, the line's beginning.
"""

import selectors
import socket
import threading
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any

from dstream.checkpoint.records import Json
from dstream.core.messages import log
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf
from dstream.execution.formats import ROWS
from dstream.graph.contracts import EngineSource, Request, RequiredColumns, Slice
from dstream.graph.rejects import reject
from dstream.state.cache import CACHE

MAX_LINE_BYTES = 1 << 20
BUFFER_BYTES = 32 << 20
"""Reading pauses at this much that no batch has taken, and TCP then holds the sender back."""

REFUSED = b"\r"

_CHUNK_BYTES = 1 << 18
_KEPT_BYTES = 1024
_BACK_OFF_S = (0.1, 10.0)
_CONNECT_S = 5.0
_POLL_S = 0.05


class LineSplitter:
    """Cuts bytes into lines at LF, CR or CRLF, wherever the chunks happen to end."""

    def __init__(self) -> None:
        self.whole, self.tail = bytearray(), bytearray()
        self._after_cr = self._skipping = False

    def feed(self, chunk: bytes) -> None:
        """Take in a chunk, which is no longer than the longest line."""
        text = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        first, ended, rest = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n").partition(b"\n")
        if not self._skipping:
            self.tail += first
            if len(self.tail) > MAX_LINE_BYTES:
                self.refuse(f"the line is longer than {MAX_LINE_BYTES:,} bytes")
                self._skipping = True
        if ended:
            end = rest.rfind(b"\n") + 1
            self.whole += rest[:end] if self._skipping else self.tail + b"\n" + rest[:end]
            self.tail, self._skipping = bytearray(rest[end:]), False

    def refuse(self, reason: str) -> None:
        """Reject the unfinished line."""
        self.whole += b"%b%b\t%b\n" % (REFUSED, reason.encode(), bytes(self.tail[:_KEPT_BYTES]))
        self.tail.clear()

    def end(self, broken: bool) -> None:
        """The connection is over. Its last line needs no ending, unless it was cut short."""
        if self.tail and broken:
            self.refuse("the connection ended in the middle of the line")
        elif self.tail:
            self.feed(b"\n")
        self._after_cr = self._skipping = False


class Receiver:
    """A TCP connection, kept up by a thread, and the bounded buffer of whole lines that it fills.

    Any thread may call it. It can be started again after a stop, and keeps its lines meanwhile.
    `events` has `"started"`, `"error"` or `"stopped"`, each with a message.
    """

    def __init__(self, host: str, port: int) -> None:
        self._address = (host, port)
        self.events: deque[tuple[str, str]] = deque(maxlen=100)
        self._lines, self._start, self._taken = LineSplitter(), 0, 0
        self._changed, self._stop, self._tried = threading.Condition(), threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._connection: socket.socket | None = None
        self._over: str | None = None
        self._paused = self._heard = False

    def start(self) -> None:
        """Connect in the background, unless that is under way."""
        if self._thread is None:
            self._stop.clear()
            self._tried.clear()
            self._thread = threading.Thread(target=self._run, name="dstream-receiver", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        if self._thread is not None:
            self._stop.set()
            self._thread.join()
            self._thread = None

    def catch_up(self, *, then_pause: bool, final: bool = False) -> None:
        """Read what the system has already received. With `final`, an unfinished line counts as a whole one."""
        if not then_pause:
            self._tried.wait(_CONNECT_S)
        with self._changed:
            self._paused = then_pause
            # Bounded, since a fast sender refills the system's buffer as it is read.
            left = self._connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) if self._connection else 0
            while left > 0 and (then_pause or self._has_room()) and (size := self._pull()):
                left -= size
            if final:
                self._lines.end(broken=False)

    def resume(self) -> None:
        with self._changed:
            self._paused = False
            self._changed.notify()

    @property
    def end(self) -> int:
        """The offset after the last whole line."""
        with self._changed:
            return self._start + len(self._lines.whole)

    def take(self, start: int, most: int) -> bytes:
        """About `most` bytes of whole lines from `start`. They stay until they are released."""
        with self._changed:
            whole, at = self._lines.whole, start - self._start
            end = whole.find(b"\n", at + most - 1) + 1 or len(whole)
            self._taken = self._start + end
            self._changed.notify()
            return bytes(whole[at:end])

    def release(self, offset: int) -> int:
        """Forget the lines before `offset`, and return the offset of the first that is left."""
        with self._changed:
            if offset > self._start:
                del self._lines.whole[: offset - self._start]
                self._start, self._taken = offset, max(offset, self._taken)
            return self._start

    def _has_room(self) -> bool:
        return self.end - self._taken < BUFFER_BYTES

    def _pull(self) -> int:
        """Read one chunk, if there is one, and return its size. The caller holds the lock."""
        if self._connection is None or self._over is not None:
            return 0
        try:
            chunk = self._connection.recv(_CHUNK_BYTES)
        except BlockingIOError:
            return 0
        except OSError as error:
            self._over = f"the connection broke: {error}"
            self._lines.end(broken=True)
            return 0
        if chunk:
            self._lines.feed(chunk)
            self._heard = True
        else:
            self._over = "the sender closed the connection"
            self._lines.end(broken=False)
        return len(chunk)

    def _run(self) -> None:
        least_s, most_s = _BACK_OFF_S
        wait_s, told = least_s, None
        while not self._stop.is_set():
            self._heard = False
            fault = self._receive()
            if self._heard:
                wait_s, told = least_s, None
            if fault is not None:
                self.events.append(("error", fault))
                if fault != told:
                    log.warning("socket %s:%d: %s. Trying again until it is back", *self._address, told := fault)
            self._tried.set()
            self._stop.wait(wait_s)
            wait_s = min(2 * wait_s, most_s)

    def _receive(self) -> str | None:
        """One connection, to its end. Returns what went wrong, unless the receiver was stopped."""
        try:
            connection = socket.create_connection(self._address, _CONNECT_S)
        except (OSError, UnicodeError) as error:
            return f"cannot connect: {error}"
        with connection, selectors.DefaultSelector() as selector:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # A sender may vanish without a word.
            selector.register(connection, selectors.EVENT_READ)
            with self._changed:
                self._connection, self._over = connection, None
            self.events.append(("started", ""))
            self._tried.set()
            while self._over is None and not self._stop.is_set():
                selector.select(_POLL_S)
                with self._changed:
                    if self._changed.wait_for(lambda: not self._paused and self._has_room(), _POLL_S):
                        self._pull()
            with self._changed:
                if self._over is None and self._lines.tail:
                    log.warning("socket %s:%d: stopped in the middle of a line, which is dropped", *self._address)
                self._lines.end(broken=True)
                self._connection = None
        self.events.append(("stopped", self._over or ""))
        return self._over


class SocketSource(EngineSource):
    """Its origin leaves the address out: a job keeps its state, and its logged lines, when the server moves."""

    default_name = origin = "socket"
    replayable = False

    def __init__(self, host: str, port: int, report: Callable[[str, str], None]) -> None:
        self.address = f"{host}:{port}"
        self._host, self._port, self._report = host, port, report
        self._receiver: Receiver | None = None
        self._id: str | None = None
        self._seen = 0
        self._stopping = False
        self._emptied_at: int | None = None

    def open(self) -> None:
        self._receiver = self._receiver or Receiver(self._host, self._port)
        self._receiver.start()

    def close(self) -> None:
        if self._receiver:
            self._receiver.stop()
            self._pass_on_events(self._receiver)

    def plan(self, position: Json, request: Request) -> Slice | None:
        receiver, task = self._receiver, request.task
        assert receiver is not None
        self._id = self._id or task.token
        start = end = receiver.release(position["end"] if position and position["receiver"] == self._id else 0)
        self._look(receiver, request)
        self._pass_on_events(receiver)
        segments, last = [], min(self._seen, start + request.max_bytes)
        while end < last:
            data = receiver.take(end, min(last - end, task.batch.settings.task_bytes))
            segments.append([task.write("lines", data), zlib.crc32(data)])
            end += len(data)
        self._emptied_at = None if segments else task.batch.number
        if not segments:
            return None
        return Slice({"receiver": self._id, "end": end, "segments": segments}, end - start, self._seen - end)

    def read(self, range: Json, columns: RequiredColumns, num_partitions: Callable[[int], int]) -> Dataset:
        return Leaf("socketTextStream", ROWS, [(self.describe(range), *part) for part in range["segments"]], _lines)

    def advance(self, position: Json, range: Json, task: Task) -> Json:
        return range

    def files(self, position: Json) -> list[str]:
        return [name for name, _ in position["segments"]]

    def describe(self, range: Json) -> str:
        return f"socket {self.address}"

    def _pass_on_events(self, receiver: Receiver) -> None:
        """On the driver's thread, where a listener can stop the job without waiting for itself."""
        while receiver.events:
            self._report(*receiver.events.popleft())

    def _look(self, receiver: Receiver, request: Request) -> None:
        """A stop reads the system's buffer once and then pauses, or a busy sender would put it off for ever."""
        if request.stopping:
            # If no batch has run since it found nothing, that flush ended, and this is another.
            if not self._stopping or self._emptied_at == request.task.batch.number:
                receiver.catch_up(then_pause=True)
        else:
            if request.look and not request.live:
                receiver.catch_up(then_pause=False, final=request.final)
            receiver.resume()
        self._stopping = request.stopping
        if request.look:
            self._seen = receiver.end


def _lines(task: Task, part: tuple[str, str, int]) -> list[Any]:
    task.origin, name, crc32 = part
    text = str(CACHE.read(task.batch, name, crc32, memoryview), "utf-8", "replace")
    CACHE.discard(task.batch, [name])
    lines, mark = text.split("\n")[:-1], REFUSED.decode()
    if mark not in text:
        return lines
    reasons, records = zip(*(line[1:].split("\t", 1) for line in lines if line.startswith(mark)), strict=True)
    reject(task, "malformed", task.origin, list(reasons), list(records))
    return [line for line in lines if not line.startswith(mark)]
