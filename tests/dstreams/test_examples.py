"""The word counts."""

import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dstream import StreamingContext
from tests.dstreams.conftest import TIMEOUT_S, deliver

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "line"),
    [("socket", "('cat', 2)"), ("stateful", "('cat', 2)"), ("windowed", "('cat', 2)"), ("sql", "cat 2 False")],
)
def test_an_example_counts_words(name, line, server, tmp_path, monkeypatch, capsys):
    def by_hand(ssc):
        with ssc:
            ssc.step()
            deliver(server.accept(), b"the cat cat\n")
            ssc.step()

    monkeypatch.setattr(StreamingContext, "start", by_hand)
    monkeypatch.setattr(sys, "argv", ["job", *map(str, server.address), *[str(tmp_path)] * (name == "stateful")])
    runpy.run_path(str(EXAMPLES / f"{name}_word_count.py"))
    assert line in [" ".join(printed.split()) for printed in capsys.readouterr().out.splitlines()]


@pytest.mark.slow
def test_the_recoverable_example_goes_on_after_a_kill(server, tmp_path):
    arguments = [*map(str, server.address), tmp_path / "ckpt", tmp_path / "out"]
    printed = []
    for run in (1, 2):
        command = [sys.executable, "-u", EXAMPLES / "recoverable_word_count.py", *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            try:
                server.accept().sendall(b"the cat cat\n")
                deadline = time.monotonic() + TIMEOUT_S
                while len(list(tmp_path.glob("out/counts-*/part-*"))) < run and time.monotonic() < deadline:
                    time.sleep(0.05)
            finally:
                job.kill()
            printed.append(job.stdout.read().splitlines())
    assert printed == [
        ["setting up", "1 counts changed; 1 words skipped so far"],
        ["1 counts changed; 2 words skipped so far"],
    ]
    assert [file.read_text() for file in sorted(tmp_path.glob("out/counts-*/part-*"))] == ["cat\t2\n", "cat\t4\n"]
