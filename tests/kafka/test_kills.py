"""Topic to topic, through kills of the driver, restarts of the broker, and older drivers that wake late.

DSTREAM_TEST_KILLS=100 makes it the long form. For every ten kills there is one restart, and two drivers that wake.
"""

import collections
import contextlib
import json
import multiprocessing
import os
import random
import signal
import time

import psutil
import pytest
from confluent_kafka import Producer

from tests.kafka import killed_job
from tests.kafka.brokers import ApacheKafka
from tests.kafka.clusters import DEADLINE_S, eventually

KILLS = int(os.environ.get("DSTREAM_TEST_KILLS", "8"))
ROWS_A_TURN = 300


class Trial:
    def __init__(self, kafka, checkpoint, dice):
        self.kafka, self.checkpoint, self.dice, self.sent, self.drivers = kafka, checkpoint, dice, 0, []
        self.given, self.copies, self.counts = topics = [kafka.topic(3) for _ in range(3)]
        self._arguments = (str(checkpoint), kafka.servers, *topics)
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(["confluent_kafka", "pandas", "distributed", killed_job.__name__])

    def feed(self):
        """Rows with negative ids are aborted."""
        producer = Producer({**self.kafka.settings, "transactional.id": "feed", "retry.backoff.ms": 20})
        producer.list_topics(self.given, DEADLINE_S)
        producer.init_transactions(DEADLINE_S)
        for ids in (range(-20, 0), range(self.sent, self.sent + ROWS_A_TURN)):
            producer.begin_transaction()
            for number in ids:
                producer.produce(self.given, json.dumps({"id": number}), partition=self.dice.randrange(3))
            assert producer.flush(DEADLINE_S) == 0
            (producer.abort_transaction if ids[0] < 0 else producer.commit_transaction)(DEADLINE_S)
        self.sent += ROWS_A_TURN

    def start(self, **arguments):
        self.feed()
        self.drivers.append(self._processes.Process(target=killed_job.run, args=self._arguments, kwargs=arguments))
        self.drivers[-1].start()
        return self.drivers[-1]

    def await_commit(self):
        def newest():
            assert self.drivers[-1].is_alive()
            return max(self.checkpoint.glob("commits/??????????"), default=None)

        before = newest()
        self.feed()
        eventually(lambda: newest() != before)

    def kill(self):
        """Some are killed as they start or recover."""
        driver = self.start()
        if self.dice.random() < 0.7:
            self.await_commit()
        time.sleep(self.dice.random())
        driver.kill()
        driver.join()
        assert driver.exitcode == -signal.SIGKILL

    def restart_broker(self):
        driver = self.start()
        self.await_commit()
        time.sleep(self.dice.random() / 10)
        self.kafka.stop(0)
        self.kafka.start(0)
        self.await_commit()
        driver.kill()

    def wake_at_random(self):
        older = self.start()
        self.await_commit()
        time.sleep(self.dice.random() / 10)
        os.kill(older.pid, signal.SIGSTOP)
        self._replace_and_wake(older)

    def wake_in_a_transaction(self):
        self._replace_and_wake(self.start(pause_at=self.dice.randint(3, 6)))

    def _replace_and_wake(self, older):
        eventually(lambda: psutil.Process(older.pid).status() == psutil.STATUS_STOPPED)
        newer = self.start()
        self.await_commit()
        os.kill(older.pid, signal.SIGCONT)
        older.join(DEADLINE_S)
        assert older.exitcode == killed_job.SUPERSEDED
        self.await_commit()
        newer.kill()

    def rows(self, topic, **settings):
        return [json.loads(message.value()) for message in self.kafka.messages(topic, **settings)]

    def close(self):
        for driver in self.drivers:
            driver.kill()
            driver.join()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0])
def test_a_reader_sees_each_row_once_and_no_aborted_input(tmp_path, seed):
    dice = random.Random(seed)
    with (
        contextlib.closing(ApacheKafka(tmp_path)) as kafka,
        contextlib.closing(Trial(kafka, tmp_path / "checkpoint", dice)) as trial,
    ):
        others = [trial.restart_broker, trial.wake_at_random, trial.wake_in_a_transaction]
        faults = [trial.kill] * KILLS + others * max(KILLS // 10, 1)
        for fault in dice.sample(faults, len(faults)):
            fault()
        trial.start(batch_bytes=10**6)

        def totals():
            return {row["k"]: row["n"] for row in trial.rows(trial.counts)}

        eventually(lambda: sum(totals().values()) >= trial.sent <= len(trial.rows(trial.copies)), 5 * DEADLINE_S)
        trial.close()
        assert sorted(row["id"] for row in trial.rows(trial.copies)) == list(range(trial.sent))
        assert totals() == collections.Counter(number % 5 for number in range(trial.sent))
        counts = [(row["k"], row["n"]) for row in trial.rows(trial.counts)]
        assert sorted(counts, key=lambda count: count[0]) == sorted(set(counts))
        written = sum(len(trial.rows(topic, isolation="read_uncommitted")) for topic in (trial.copies, trial.counts))
        aborted = written - trial.sent - len(counts)
        print(f"{KILLS} kills, {len(faults) - KILLS} other faults, {trial.sent} rows, {aborted} messages aborted")
        assert aborted > 0
