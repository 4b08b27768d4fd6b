"""How fast kafkaStream reads, against a bare confluent-kafka loop over the same messages.

    python -m benchmarks.kafka [--messages N] [--rounds N] [--threads N] [--format bytes|json]

It fills a topic on librdkafka's mock cluster, in another process, or on the broker that DSTREAM_TEST_KAFKA names.
Each side is timed from making its consumer or context to closing it, and must arrive at the same totals.

- A bare loop has one consumer, with the fetch settings that dstream uses, assigned to every partition. It checks each
  message for an error and adds up the lengths of the values. It keeps neither messages nor offsets. As it has no range
  to stop at, it refills its queue early, except in the loop marked `late`, which refills it as dstream does.
- `consume(300)` is the fastest bare loop found: judge by the faster of the two. `poll()` and `consume(10000)` are the
  usual ones. They are slower: the first makes a call for each message, and the second sets off the cycle collector.
- dstream runs a whole job with default settings: plans, commits to a checkpoint on disk, and an aggregate.
- For json, a loop calls `json.loads` on each value and adds up a field. dstream parses and uses all four fields.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import statistics
import tempfile
import time

from confluent_kafka import Consumer, TopicPartition

from dstream import DaskContext, StreamingContext
from dstream.connectors.kafka.consumers import TUNING
from tests.kafka.clusters import Cluster, MockCluster

PER_PARTITION = 40_000  # The mock keeps 5 MiB of each.
SCHEMA = "id bigint, user_id varchar, page varchar, ms bigint"
EARLY = {**TUNING, "queued.min.messages": 100_000}  # The library's default.
FASTEST = {"consume(300)": (300, EARLY), "consume(300), late": (300, TUNING)}
LOOPS = {"bytes": {**FASTEST, "consume(10000)": (10_000, EARLY), "poll()": (None, EARLY)}, "json": FASTEST}
TOTALS = {
    "bytes": ["count(*)", "sum(octet_length(value))"],
    "json": ["count(*)", "sum(ms)", "max(id)", "max(user_id)", "max(page)"],
}


def fill(kafka, messages):
    topic = kafka.topic(-(-messages // PER_PARTITION))
    for partition, first in enumerate(range(0, messages, PER_PARTITION)):
        numbers = range(first, min(first + PER_PARTITION, messages))
        line = '{"id": %d, "user_id": "user-%08d", "page": "/catalogue/items/%06d/details", "ms": %d}'
        kafka.send(topic, [line % (n, n * 7919 % 10**6, n % 5000, n % 997) for n in numbers], partition)
    return topic


def bare(chunk, tuning, kafka, topic, messages, format, threads):
    no_offsets = {"group.id": "bare", "enable.auto.commit": False, "enable.auto.offset.store": False}
    consumer = Consumer({**kafka.settings, **tuning, **no_offsets})
    consumer.list_topics(topic)
    consumer.assign([TopicPartition(topic, partition, 0) for partition in range(kafka.made[topic])])
    count, total, loads = 0, 0, json.loads
    while count < messages:
        size = min(chunk or messages, messages - count)
        batch = consumer.consume(size, 1) if chunk else map(consumer.poll, itertools.repeat(60, size))
        count += len(batch) if chunk else size
        if format == "bytes":
            for message in batch:
                if message.error():
                    raise RuntimeError(message.error())
                total += len(message.value())
        else:
            for message in batch:
                if message.error():
                    raise RuntimeError(message.error())
                total += loads(message.value())["ms"]
    consumer.close()
    return count, total


def job(kafka, topic, messages, format, threads):
    sc = DaskContext(f"local[{threads}]")
    with tempfile.TemporaryDirectory() as checkpoint, StreamingContext(sc, checkpoint=checkpoint) as ssc:
        stream = ssc.kafkaStream(kafka.servers, topic, format, SCHEMA if format == "json" else None)
        view = stream.groupBy().agg(*TOTALS[format]).toMemory()
        ssc.processAllAvailable()
        [row] = view.toArrow().to_pylist()
    sc.stop()
    return tuple(int(value) for value in list(row.values())[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--messages", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--format", choices=TOTALS)
    given, servers = parser.parse_args(), os.environ.get("DSTREAM_TEST_KAFKA")
    with contextlib.closing(Cluster(servers) if servers else MockCluster()) as kafka:
        small = fill(kafka, 1000)
        topic = fill(kafka, given.messages)
        print(f"{given.messages:,} messages in {kafka.made[topic]} partitions; dstream on {given.threads} threads")
        for format in [given.format] if given.format else TOTALS:
            sides = {"dstream": job, **{name: functools.partial(bare, *loop) for name, loop in LOOPS[format].items()}}
            rates = {name: [] for name in sides}
            for side in sides.values():  # Imports are not timed.
                side(kafka, small, 1000, format, given.threads)
            for _ in range(given.rounds):
                answers = set()
                for name, side in sides.items():
                    began = time.perf_counter()
                    answers.add(side(kafka, topic, given.messages, format, given.threads))
                    rates[name].append(given.messages / (time.perf_counter() - began))
                assert len(answers) == 1, answers
            ours = statistics.median(rates["dstream"])
            for name, own in rates.items():
                rate, spread = statistics.median(own), f"{min(own):,.0f} to {max(own):,.0f}"
                share = "" if name == "dstream" else f"; dstream is at {ours / rate:.0%}"
                print(f"{format:5}  {name:18} {rate:>9,.0f} messages/s ({spread}){share}")


if __name__ == "__main__":
    main()
