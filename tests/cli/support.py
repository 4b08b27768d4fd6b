"""The real command, in a real process."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
THREADS_AND_WORKERS = pytest.mark.parametrize(
    "where", [pytest.param((), id="threads"), pytest.param(("--workers", "2"), id="workers", marks=pytest.mark.slow)]
)


def launch(folder, *arguments, **environment):
    """Start `dstream` in a process group of its own, as a shell would."""
    return subprocess.Popen(
        [sys.executable, "-m", "dstream", *map(str, arguments)],
        cwd=folder,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    """Its output and its messages, once it has exited with `status`."""
    try:
        output, messages = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == status, messages
    return output, messages


def dstream(folder, *arguments, status=0):
    return finish(launch(folder, *arguments), status)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))


def await_file(process, path):
    """Wait until a running process has made `path`."""
    deadline = time.monotonic() + 200
    while not path.exists():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.001)
