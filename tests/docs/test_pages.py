"""Runs the examples of the README and the manual, as a reader who pasted them would.

Each page gets one Python process, one shell and an empty working folder. Its blocks are taken in order:

- A ```python block runs in the page's one namespace, and must not raise. If a ```text block follows it, with only blank
  lines between, that must be what it prints to standard output.
- A block of any language after the line `<!-- file: job.py -->` is saved under that name, and is not run.
- A ```console block is a shell session. A line that begins with `$ ` is a command, which a backslash continues. The
  lines below it must be what it prints, to both standard output and standard error. It may fail only if the page shows
  some of what it prints.
- A block after the line `<!-- not run: REASON -->` is skipped. Blocks of other languages, such as ```sh, are not run.

In output, `...` matches anything, and spaces at the end of a line do not count. To run one page:

    pytest tests/docs/test_pages.py -k quickstart
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.docs.pages import blocks, matches

ROOT = Path(__file__).parents[2]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks(page.read_text())]
RUN = "import pathlib, sys; from tests.docs.pages import run; run(pathlib.Path(sys.argv.pop()))"


def follow(page, folder):
    """Runs a page, and returns what went wrong, if anything did."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-c", RUN, page]
        reader = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            reader.wait(timeout=120)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(reader.pid, signal.SIGKILL)
        status = reader.wait()
        log.seek(0)
        return f"{log.read()}\nThe page ended with status {status}." if status else None


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    if failure := follow(page, tmp_path):
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        ("```python\nx = 1\n```\nThen:\n```python\nprint(x)\n```\n\n```text\n1\n```", None),
        ("```python\nprint(1)\n```\n\n```text\n2\n```", "but it printed:\n1"),
        ("```python\nprint(' 1')\n```\n```text\n 1\n```", None),
        ("- A list:\n\n  ```python\n  1 / 0\n  ```", "ZeroDivisionError"),
        ("<!-- not run: it fails -->\n```python\n1 / 0\n```\n```text\n2\n```", None),
        ("<!-- not run: -->\n```python\n1 / 0\n```", "ZeroDivisionError"),
        ("<!-- file: a/b.py -->\n```python\nprint(3)\n```\n```console\n$ cd a\n$ python \\\n  b.py\n3\n```", None),
        ("```console\n$ echo 1\n2\n```", "but it printed:\n1"),
        ("```console\n$ echo 1; false\n...\n```", "failed with status 1"),
        ("```console\n$ echo refused >&2; false\nrefused\n```", None),
    ],
)
def test_the_rules(text, failure, tmp_path):
    (tmp_path / "page.md").write_text(text + "\n")
    found = follow(tmp_path / "page.md", tmp_path)
    assert found is None if failure is None else failure in found


def test_dots_match_anything_and_nothing_else_does():
    assert matches("a ... d\n", "a b\nc d\n")
    assert matches("...\na\n...\nb\n...\n", "a\nb\n")
    assert not matches("a.c\n", "abc\n")
    assert not matches("a\n", "a\nb\n")
    assert not matches("", "a\n")
