"""The commands, run in this process, in a folder of their own."""

import sys
import textwrap
from pathlib import Path

import pytest

from dstream import StreamingContext
from dstream.cli import script
from dstream.cli.main import main
from dstream.core import launch

PRELUDE = "import sys\nimport pandas as pd\nfrom dstream import *\n"


def contents(*folders):
    """Every file's bytes and every folder's name."""
    paths = (path for folder in folders for path in Path(folder).rglob("*"))
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


class Shell:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments, status=0):
        """What `dstream` prints, on either stream, with runs of spaces as one."""
        self.capsys.readouterr()
        try:
            ended = main(list(map(str, arguments)))
        except SystemExit as usage:
            ended = usage.code
        self.printed = "".join(self.capsys.readouterr())
        assert ended == status, self.printed
        return "\n".join(" ".join(line.split()) for line in self.printed.splitlines())

    def write(self, name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))

    def job(self, text, name="job.py"):
        self.write(name, PRELUDE + textwrap.dedent(text))

    def edit(self, old, new):
        text = Path("job.py").read_text()
        assert old in text
        Path("job.py").write_text(text.replace(old, new))

    def run(self, *arguments, path="job.py", checkpoint="ckpt", **flags):
        """As `dstream run --until-idle`, which would take over this process's signals."""
        script.prepare(str(path), list(arguments), None)
        earlier, launch.current = launch.current, launch.LaunchOptions(checkpoint=checkpoint, until_idle=True, **flags)
        try:
            script.execute(str(path))
        finally:
            launch.current = earlier

    def replay(self, *more, first=0, into=None, path="job.py", checkpoint="ckpt", status=0):
        """With `--diff`, into a new folder."""
        into = into or f"replay-{len(list(Path().glob('replay-*')))}"
        flags = ["--checkpoint", checkpoint, "--from", first, "--into", into, "--diff"]
        return self("replay", path, *flags, *more, status=status)


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(StreamingContext, "_started", [])  # `run` leaves its jobs open, as a killed process would.
    return Shell(capsys)
