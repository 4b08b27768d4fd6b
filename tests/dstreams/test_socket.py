import random
import socket
import struct
import threading
import time

import pytest

from dstream import Checkpoint, DaskContext, StreamingContext, StreamingListener
from dstream.checkpoint.writer import Writer
from dstream.connectors.socket import MAX_LINE_BYTES, REFUSED, LineSplitter
from dstream.testing import Simulation
from tests.dstreams.conftest import TIMEOUT_S, deliver
from tests.errors import raises


def collecting(server, **options):
    ssc, lines = StreamingContext(**options), []
    ssc.socketTextStream(*server.address).foreachRDD(lambda rdd: lines.extend(rdd.collect()))
    return ssc, lines


def step_until(ssc, done):
    deadline = time.monotonic() + TIMEOUT_S
    while not done():
        assert time.monotonic() < deadline, "it never happened"
        ssc.step()


@pytest.mark.parametrize("seed", range(5))
def test_lines_do_not_depend_on_where_chunks_end(seed, monkeypatch):
    monkeypatch.setattr("dstream.connectors.socket.MAX_LINE_BYTES", 8)
    rng = random.Random(seed)
    for _ in range(200):
        data, lines, at = bytes(rng.choices(b"abc\r\n", [5, 5, 5, 2, 2], k=60)), LineSplitter(), 0
        while at < len(data):
            lines.feed(data[at : (at := at + rng.randint(1, 8))])
        lines.end(broken=False)
        got = [None if line.startswith(REFUSED) else line for line in lines.whole.split(b"\n")[:-1]]
        assert got == [line if len(line) <= 8 else None for line in data.splitlines()]


def test_whole_lines_arrive_and_half_a_line_waits(server, master):
    with Simulation(lambda ssc: ssc.socketTextStream(*server.address), master=master) as run:
        assert run.step() == []
        sender = server.accept()
        deliver(sender, "é\r\n\nbad \n".encode()[:-1] + b"\xff\nhal")
        assert run.step() == ["é", "", "bad \ufffd"]
        sender.sendall(b"f\nlast")
        sender.shutdown(socket.SHUT_WR)
        sender.settimeout(TIMEOUT_S)
        assert sender.recv(1) == b""  # The job has read to the end, and hung up.
        assert run.step() == ["half", "last"]


def test_it_connects_once_the_server_is_up_and_again_after_losing_it(deaf_server, tmp_path):
    ssc, lines = collecting(deaf_server, checkpoint=tmp_path)
    events = []

    class Watcher(StreamingListener):
        def onReceiverStarted(self, event):
            events.append(("started", event.receiverInfo().active()))

        def onReceiverError(self, event):
            events.append(("error", event.receiverInfo().lastErrorMessage().partition(":")[0]))

    ssc.addStreamingListener(Watcher())
    with ssc:
        ssc.step()
        deaf_server.listener.listen()
        first = deaf_server.accept()
        deliver(first, b"one\ncut sh")
        step_until(ssc, lambda: lines)
        first.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # Closing now resets.
        first.close()
        deaf_server.accept().sendall(b"two\n")
        step_until(ssc, lambda: len(lines) == 2)
    assert lines == ["one", "two"]
    assert Checkpoint(tmp_path).rejected()["record"].tolist() == ["cut sh"]
    assert list(dict.fromkeys(events)) == [
        ("error", "cannot connect"),
        ("started", True),
        ("error", "the connection broke"),
    ]


def test_a_line_past_the_limit_is_rejected_and_the_next_is_read(server, tmp_path):
    ssc, lines = collecting(server, checkpoint=tmp_path)
    with ssc:
        ssc.step()
        limit = MAX_LINE_BYTES
        server.accept().sendall(b"a" * limit + b"\n" + b"b" * (3 * limit) + b"\nc\n")
        step_until(ssc, lambda: len(lines) == 2)
    assert lines == ["a" * limit, "c"]
    [rejected] = Checkpoint(tmp_path).rejected().to_dict("records")
    assert (rejected["record"], rejected["detail"]) == ("b" * 1024, "the line is longer than 1,048,576 bytes")


def test_a_full_buffer_holds_the_sender_back_and_loses_nothing(server, monkeypatch):
    monkeypatch.setattr("dstream.connectors.socket.BUFFER_BYTES", 100_000)
    ssc, lines = collecting(server)
    with ssc:
        ssc.step()
        sender, sent, line = server.accept(), 0, b"x" * 999 + b"\n"
        sender.settimeout(0.3)
        with pytest.raises(TimeoutError):
            while sent < 200 << 20:
                sent += sender.send((line * 100)[sent % 1000 :])
        step_until(ssc, lambda: len(lines) == sent // 1000)
    assert set(lines) == {"x" * 999}


def test_a_stop_commits_what_has_arrived(server):
    ssc, lines = collecting(server)
    with ssc:
        ssc.processAllAvailable()
        sender = server.accept()
        deliver(sender, b"one\n")
        ssc.processAllAvailable()
        assert lines == ["one"]
        deliver(sender, b"two\n")
    assert lines == ["one", "two"]


def test_a_sender_that_never_pauses_cannot_put_off_a_stop(server):
    ssc, lines = collecting(server, batchDuration="20ms")
    ssc.start()
    sender, flowing = server.accept(), threading.Event()

    def flood():
        with pytest.raises(OSError):
            for number in range(10**9):
                sender.sendall(b"%099d\n" % number)
                if lines:
                    flowing.set()

    thread = threading.Thread(target=flood)
    thread.start()
    assert flowing.wait(TIMEOUT_S)
    ssc.stop()
    thread.join()
    assert list(map(int, lines)) == list(range(len(lines)))


def test_a_plan_that_could_not_be_written_loses_nothing(server, monkeypatch):
    ssc, lines = collecting(server)
    with ssc:
        ssc.step()
        deliver(server.accept(), b"one\n")
        create_plan, faults = Writer.create_plan, [OSError("the disk is full")]

        def failing(writer, plan):
            if faults:
                raise faults.pop()
            return create_plan(writer, plan)

        monkeypatch.setattr(Writer, "create_plan", failing)
        ssc.step()
        ssc.step()
    assert (faults, lines) == ([], ["one"])


def test_the_lines_of_a_failed_batch_outlive_the_process_and_the_address(server, tmp_path):
    with DaskContext(conf={"dstream.retries": 0}) as sc, StreamingContext(sc, checkpoint=tmp_path) as ssc:
        ssc.socketTextStream(*server.address).map(int).foreachRDD(lambda rdd: None)
        ssc.step()
        deliver(server.accept(), b"1\nx\n")
        with raises("BATCH_FAILED", "socket 127", cause="USER_CODE_FAILED"):
            ssc.step()
    with socket.create_server(("127.0.0.1", 0)) as moved:
        server.address = moved.getsockname()
        ssc, lines = collecting(server, checkpoint=tmp_path)
        with ssc:
            ssc.step()
    assert lines == ["1", "x"]


@pytest.mark.parametrize("address", [("", 1), ("localhost", "80"), ("localhost", 70000), (80, "localhost")])
def test_a_bad_address_is_refused(address):
    with StreamingContext() as ssc, raises("INVALID_ARGUMENT", "port"):
        ssc.socketTextStream(*address)
