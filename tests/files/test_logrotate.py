"""Real rotation under a live job that is killed. Every line that is still on disk must come out exactly once."""

import collections
import gzip
import logging.handlers
import os
import random
import shutil
import subprocess
import sys
import threading
import time

import pandas as pd
import pytest

from dstream import Checkpoint
from tests.engine.support import eventually

JOB = """
import sys
from dstream import StreamingContext
ssc = StreamingContext(batchDuration="20ms", checkpoint="checkpoint")
for name, path in zip(sys.argv[1::2], sys.argv[2::2]):
    ssc.fileStream(path, "text").named(name).toFiles(f"out/{name}")
ssc.start()
ssc.awaitTermination()
"""
DIRECTIVES = {
    "create": ["create"],
    # The lines that come during the script are later than the mtime that the compressed log is given.
    "compress": ["create", "compress", "prerotate", "sleep 0.05", "endscript"],
    "delaycompress": ["create", "compress", "delaycompress"],
    "copytruncate": ["copytruncate"],
    "copytruncate-compress": ["copytruncate", "compress", "delaycompress"],
    "dateext": ["create", "compress", "dateext", "dateformat -%Y%m%d-%s"],
}


def logrotate():
    if program := shutil.which("logrotate", path=f"{os.environ['PATH']}:/usr/sbin"):
        return program
    return (pytest.fail if os.environ.get("CI") else pytest.skip)("logrotate is not installed")


def compressing(handler):
    def rotator(source, target):
        with open(source, "rb") as plain, gzip.open(target, "wb") as packed:
            shutil.copyfileobj(plain, packed)
        os.remove(source)

    handler.namer, handler.rotator = lambda name: f"{name}.gz", rotator
    return handler


def on_disk(folder):
    opened = ((gzip.open if path.suffix == ".gz" else open)(path, "rt") for path in folder.iterdir())
    return {line for file in opened for line in file.read().split()}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 2))))
def test_every_line_on_disk_comes_out_once(tmp_path, seed):
    rng, program, stop = random.Random(seed), logrotate(), threading.Event()
    logs = {name: tmp_path / "in" / name / "app.log" for name in [*DIRECTIVES, "by size", "by time", "gzipped"]}
    for path in logs.values():
        path.parent.mkdir(parents=True)
    handlers = {name: logging.handlers.WatchedFileHandler(logs[name]) for name in DIRECTIVES} | {
        "by size": logging.handlers.RotatingFileHandler(logs["by size"], maxBytes=1500, backupCount=999),
        "by time": logging.handlers.TimedRotatingFileHandler(logs["by time"], "S"),
        "gzipped": compressing(logging.handlers.RotatingFileHandler(logs["gzipped"], maxBytes=2500, backupCount=999)),
    }
    for name, directives in DIRECTIVES.items():
        kept = f"rotate {rng.choice([2, 999])}"
        (tmp_path / f"{name}.conf").write_text("\n".join([f"{logs[name]} {{", kept, *directives, "}\n"]))
    watched = {name: rng.choice([path, path.parent, path.parent / "*.log"]) for name, path in logs.items()}
    command = [sys.executable, "-c", JOB, *(str(part) for pair in watched.items() for part in pair)]

    def emit(text):
        for handler in handlers.values():
            handler.emit(logging.makeLogRecord({"msg": text}))

    def write():
        for number in range(1_000_000):
            emit(f"line-{number}")
            if stop.wait(0.003):
                return

    def rotate(rng):
        while not stop.wait(rng.uniform(0.02, 0.3)):
            conf = tmp_path / f"{rng.choice(list(DIRECTIVES))}.conf"
            subprocess.run([program, "--force", "--state", tmp_path / "state", conf], capture_output=True)

    def commits():
        return max((int(path.name) for path in (tmp_path / "checkpoint/commits").glob("*[0-9]")), default=-1)

    def run_until(is_done):
        with open(tmp_path / "errors", "ab") as errors:
            job = subprocess.Popen(command, cwd=tmp_path, stderr=errors)
        try:
            eventually(lambda: job.poll() is not None or is_done())
            time.sleep(rng.uniform(0, 0.5))
            assert job.poll() is None, (tmp_path / "errors").read_text()[-3000:]
        finally:
            job.kill(), job.wait()

    def output(name):
        files = list((tmp_path / "out" / name).glob("*.parquet"))
        return collections.Counter(pd.read_parquet(files)["value"] if files else ())

    emit("first")
    run_until(lambda: commits() >= 0)
    threads = [threading.Thread(target=write), threading.Thread(target=rotate, args=[random.Random(seed)])]
    try:
        for thread in threads:
            thread.start()
        for _ in range(5):
            goal = commits() + rng.randrange(1, 12)
            run_until(lambda goal=goal: commits() >= goal)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    emit("last")
    for handler in handlers.values():
        handler.close()
    expected = {name: on_disk(path.parent) for name, path in logs.items()}
    run_until(lambda: all("last" in output(name) for name in logs))
    for name, path in logs.items():
        got = output(name)
        assert len(os.listdir(path.parent)) > 1, f"{name} was never rotated"
        assert (name, sorted(expected[name] - got.keys()), [n for n in got if got[n] > 1]) == (name, [], [])
    assert set(Checkpoint(tmp_path / "checkpoint").rejected()["reason"]) <= {"replanned"}
