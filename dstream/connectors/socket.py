"""Lines from a TCP server. They cannot be read twice, so they are written to the checkpoint before a plan names them.

A range, which is also the position after it, is `{"receiver", "end", "segments": [[name, crc32]]}`. The offset `end`
means something only to the receiver with that id, which lives as long as its process. It keeps its lines until a
position has passed them, so a plan that is dropped loses none.
"""

import zlib
from collections.abc import Callable
from typing import Any

from dstream.checkpoint.records import Json
from dstream.connectors.receiver import REFUSED, Receiver
from dstream.core.task import Task
from dstream.execution.dataset import Dataset, Leaf
from dstream.execution.formats import ROWS
from dstream.graph.contracts import EngineSource, Request, RequiredColumns, Slice
from dstream.graph.rejects import reject
from dstream.state.cache import CACHE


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
