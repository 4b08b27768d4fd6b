"""The word counts, run as users run them."""

import contextlib
import subprocess
import sys
import threading
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@contextlib.contextmanager
def running(name, server, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}_word_count.py", *map(str, [*server.address, *arguments])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        watchdog = threading.Timer(60, job.kill)
        watchdog.start()
        try:
            server.accept().sendall(b"the cat cat\n")
            yield (" ".join(line.split()) for line in job.stdout)
        finally:
            watchdog.cancel()
            job.kill()


@pytest.mark.parametrize(
    ("name", "line"),
    [("socket", "('cat', 2)"), ("stateful", "('cat', 2)"), ("windowed", "('cat', 2)"), ("sql", "cat 2 False")],
)
def test_an_example_counts_words(name, line, server, tmp_path):
    with running(name, server, *[tmp_path] * (name == "stateful")) as lines:
        assert line in lines


def test_the_recoverable_example_goes_on_after_a_kill(server, tmp_path):
    with running("recoverable", server, tmp_path / "ckpt", tmp_path / "out") as lines:
        assert next(lines) == "setting up"
        assert next(lines) == "1 counts changed; 1 words skipped so far"
    with running("recoverable", server, tmp_path / "ckpt", tmp_path / "out") as lines:
        for line in lines:
            assert line != "setting up"
            if "2 words skipped" in line:
                break
        else:
            pytest.fail("the job ended")
    written = [file.read_text() for file in sorted(tmp_path.glob("out/counts-*/part-*"))]
    assert written in (["cat\t2\n"], ["cat\t2\n", "cat\t4\n"])  # The kill may have come before the second commit.
