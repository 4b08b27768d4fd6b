"""From a JSON topic, through a count for each page and second, to a topic, on Apache Kafka.

    python -m benchmarks.topics [--messages N] [--seconds N] [--engines dstream,spark,quix] [--home FOLDER]

It needs Java, Maven, and Kafka's jars as for the tests. It installs the peers in its home folder. Each engine runs as a
live job in processes of its own, and is warmed up first, so no start-up is timed. Every window's count is checked.

- Throughput: a backlog is written in one transaction. The clock runs from its commit until a `read_committed` reader
  has the last window.
- Latency: 1,000 messages a second are written. For each window, the clock runs from the sending of the messages that
  close it until that reader has all of it.
"""

import argparse
import collections
import contextlib
import json
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psutil
from confluent_kafka import OFFSET_BEGINNING, Producer, TopicPartition

from benchmarks.suite.home import PEERS, Home
from benchmarks.topics.formats import FORMATS
from tests.kafka.brokers import ApacheKafka
from tests.kafka.clusters import eventually

PROCESSES = {"dstream": 1, "spark": 1, "quix": 2}
PINS = {"spark": PEERS["spark"], "quix": ["quixstreams==3.28.1"]}
PARTITIONS, PAGES = 4, [f"/items/{number:04}" for number in range(1000)]
BACKLOG_A_MS, TICK_MS, WARM_UP_S, PATIENCE_S = 50, 20, 8, 600
FILLER = "filler"


class Run:
    """One engine's job, with its input and a reader of its output. `clock_ms` is the event time that has been sent."""

    def __init__(self, kafka, given, made, encode):
        self.kafka, self.given, self.made, self._encode = kafka, given, made, encode
        self.clock_ms, self.processes, self.is_over = 1_700_000_000_000, [], False
        self.due, self.found = collections.Counter(), []
        self._producer = Producer({**kafka.settings, "linger.ms": 50})
        self._producer.list_topics(given)

    def read(self):
        """On a thread. Values are parsed later, so as to take little from the engine."""
        with self.kafka.consumer() as consumer:
            consumer.assign([TopicPartition(self.made, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
            while not self.is_over:
                values = [message.value() for message in consumer.consume(10_000, 0.005) if not message.error()]
                now = time.perf_counter()
                self.found += [(now, value) for value in values if FILLER.encode() not in value]

    def backlog(self, messages):
        """The seconds that the job takes over so many messages, and its CPU seconds."""
        settings = {"transactional.id": self.given, "transaction.timeout.ms": 900_000, "linger.ms": 50}
        producer = Producer({**self.kafka.settings, **settings})
        producer.init_transactions(PATIENCE_S)
        producer.begin_transaction()
        for first in range(0, messages, 50_000):
            self._write(producer, range(first, min(first + 50_000, messages)), BACKLOG_A_MS)
        self._close_windows(producer, messages // BACKLOG_A_MS)
        used, began = self._cpu_s(), time.perf_counter()
        producer.commit_transaction(PATIENCE_S)
        self._await_windows()
        return self.found[-1][0] - began, self._cpu_s() - used

    def live(self, seconds):
        """Each window's latency, in seconds."""
        began, closed = time.perf_counter(), {}
        for ms in range(0, seconds * 1000 + 1, TICK_MS):
            time.sleep(max(0, began + ms / 1000 - time.perf_counter()))
            if ms and not ms % 1000:
                closed[self.clock_ms + ms - 1000] = time.perf_counter()
            self._write(self._producer, range(ms, ms + TICK_MS), 1)
        self._close_windows(self._producer, seconds * 1000)
        self._await_windows()
        arrived = {json.loads(value)["start"]: at for at, value in self.found}
        return [arrived[start] - at for start, at in closed.items()]

    def check(self):
        rows = [json.loads(value) for _, value in self.found]
        if sorted(((row["start"], row["page"]), row["n"]) for row in rows) != sorted(self.due.items()):
            raise SystemExit("the counts are wrong")

    def _write(self, producer, numbers, per_ms):
        for number in numbers:
            at_ms, page = self.clock_ms + number // per_ms, number * 7919 % len(PAGES)
            row = number, at_ms, PAGES[page], f"user-{number * 31 % 10**6:08}", number % 997
            producer.produce(self.given, self._encode(row), PAGES[page], page % PARTITIONS)
            self.due[at_ms - at_ms % 1000, PAGES[page]] += 1
        assert producer.flush(PATIENCE_S) == 0

    def _close_windows(self, producer, after_ms):
        self.clock_ms += (after_ms // 1000 + 2) * 1000
        for partition in range(PARTITIONS):
            page = f"{FILLER}-{partition}"
            producer.produce(self.given, self._encode((0, self.clock_ms, page, "", 0)), page, partition)
        assert producer.flush(PATIENCE_S) == 0

    def _await_windows(self):
        def is_done():
            assert all(process.poll() is None for process in self.processes), "the job has stopped"
            return len(self.found) >= len(self.due)

        eventually(is_done, PATIENCE_S)

    def family(self):
        return [one for process in self.processes for one in (*process.children(recursive=True), process)]

    def _cpu_s(self):
        return sum(sum(process.cpu_times()[:4]) for process in self.family())


@contextlib.contextmanager
def running(kafka, home, engine, format, live):
    given, made = kafka.topic(PARTITIONS), kafka.topic(PARTITIONS)
    with FORMATS[format](given) as (encode, reading), tempfile.TemporaryDirectory(dir=home.folder) as folder:
        order = {"servers": kafka.servers, "given": given, "made": made, "folder": f"{folder}/state", "live": live}
        order |= {"reading": reading, "jars": str(home.folder / "spark-kafka")}
        command = [home.python(engine), "-m", f"benchmarks.topics.on_{engine}", json.dumps(order)]
        run = Run(kafka, given, made, encode)
        (reader := threading.Thread(target=run.read)).start()
        try:
            with open(home.folder / f"topics-{engine}.log", "w") as log:
                run.processes += [psutil.Popen(command, stdout=log, stderr=log) for _ in range(PROCESSES[engine])]
            yield run
            run.check()
        finally:
            run.is_over = True
            reader.join()
            for process in run.family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def install(home, engines):
    for engine in engines:
        home.python(engine)
    if "spark" in engines and not (jars := home.folder / "spark-kafka").exists():
        wanted = "spark-sql-kafka-0-10_2.13,spark-token-provider-kafka-0-10_2.13,kafka-clients,commons-pool2"
        maven = ["mvn", "--quiet", "--batch-mode", "--file", Path(__file__).with_name("pom.xml")]
        copying = ["dependency:copy-dependencies", f"-DoutputDirectory={jars}", f"-DincludeArtifactIds={wanted}"]
        subprocess.run([*maven, *copying], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--messages", type=int, default=4_000_000, help="the size of the backlog")
    parser.add_argument("--seconds", type=int, default=20, help="how long latency is measured; 0 leaves it out")
    parser.add_argument("--engines", type=lambda text: text.split(","), default=list(PROCESSES))
    parser.add_argument("--home", type=Path, default=Path(__file__).parents[1] / ".home")
    given = parser.parse_args()
    install(home := Home(given.home, 1, PINS), given.engines)
    runs = [(engine, format) for engine in given.engines for format in (FORMATS if engine == "dstream" else ["json"])]
    # Quix's two processes join their group in one rebalance.
    settings, rates = {"group.initial.rebalance.delay.ms": 3000, "num.network.threads": 2}, {}
    with (
        tempfile.TemporaryDirectory(dir=home.folder) as folder,
        contextlib.closing(ApacheKafka(folder, settings=settings, jvm=["-Xmx1g", "-XX:+UseSerialGC"])) as kafka,
    ):
        for engine, format in runs:
            with running(kafka, home, engine, format, live=False) as run:
                run.backlog(given.messages // 8)
                seconds, cpu_s = run.backlog(given.messages)
            rates[engine, format] = rate = given.messages / seconds
            line = f"{engine:8} {format:5} {rate:>10,.0f} messages/s, {cpu_s:5.1f} CPU s"
            if engine != "dstream" and ("dstream", "json") in rates:
                line += f"; dstream is {rates['dstream', 'json'] / rate:.1f}x"
            if given.seconds and format == "json":
                with running(kafka, home, engine, format, live=True) as run:
                    run.backlog(1000)
                    run.live(min(WARM_UP_S, given.seconds))
                    waits = run.live(given.seconds)
                line += f"; latency {statistics.median(waits) * 1000:,.0f} ms, at most {max(waits) * 1000:,.0f} ms"
            print(line, flush=True)


if __name__ == "__main__":
    main()
