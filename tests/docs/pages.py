"""Reads a page's examples and runs them. `test_pages.py` has the rules."""

import contextlib
import io
import re
import subprocess
import sys
import tempfile
import types
from dataclasses import dataclass
from pathlib import Path

_FENCE = re.compile(
    r"^(?: *<!-- (?:not run: (?P<reason>\S[^\n]*)|file: (?P<file>\S+)) -->\n\n?)?"
    r"(?P<indent> *)```(?P<language>\w*)[^\n]*\n(?P<text>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.MULTILINE)
_DONE = "the command has ended with status "


@dataclass
class Block:
    line: int
    language: str
    text: str
    file: str | None
    output: str | None = None


def blocks(page):
    """The blocks of a page's text that are to be saved or run, each with the output that follows it."""
    found, end = [], None
    for fence in _FENCE.finditer(page):
        line = page.count("\n", 0, fence.start("text"))
        text = re.sub(f"(?m)^{fence['indent']}", "", fence["text"])
        block = Block(line, fence["language"], text, fence["file"])
        follows = end is not None and not page[end : fence.start()].strip()
        end = None
        if fence["reason"]:
            continue
        if block.file or block.language == "console":
            found.append(block)
        elif block.language == "python":
            found.append(block)
            end = fence.end()
        elif block.language == "text" and follows:
            found[-1].output = block.text
    return found


def matches(shown, printed):
    def tidy(text):
        return "\n".join(line.rstrip() for line in text.strip("\n").splitlines())

    pattern = re.escape(tidy(shown) + "\n").replace(re.escape("..."), ".*?")
    # A line of dots alone may also stand for no line at all.
    pattern = re.sub(r"(?m)^\.\*\?\\\n", lambda _: r"(?:.*?\n)?", pattern)
    return re.fullmatch(pattern, tidy(printed) + "\n", re.DOTALL) is not None


def _compare(shown, printed, where):
    if not matches(shown, printed):
        raise AssertionError(f"{where} shows:\n{shown}\nbut it printed:\n{printed}")


def _run_python(block, main, sources, where):
    # dstream reads the source of a user's functions, so the block must be in a file.
    source = sources / f"example_{block.line}.py"
    source.write_text(block.text)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(block.text, source, "exec", dont_inherit=True), vars(main))
    if block.output is not None:
        _compare(block.output, printed.getvalue(), where)


def _run_commands(block, shell, where):
    before, *parts = _COMMAND.split(block.text)
    assert not before, f"{where} must begin with '$ '"
    for command, shown in zip(parts[::2], parts[1::2], strict=True):
        print(f"{{ {command}\n}} </dev/null; echo {_DONE}$?", file=shell.stdin, flush=True)
        printed = ""
        while _DONE not in printed:
            line = shell.stdout.readline()
            assert line, f"{where}: `{command}` ended the shell after printing:\n{printed}"
            printed += line
        printed, _, status = printed.partition(_DONE)
        _compare(shown, printed, f"{where}: `{command}`")
        if int(status) and not shown.strip(".\n"):
            raise AssertionError(f"{where}: `{command}` failed with status {int(status)}:\n{printed}")


def run(page):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with tempfile.TemporaryDirectory() as sources, subprocess.Popen(["bash"], text=True, **pipes) as shell:
        for block in blocks(page.read_text()):
            where = f"{page.name}, line {block.line}"
            print("Running", where, file=sys.stderr, flush=True)
            if block.file:
                Path(block.file).parent.mkdir(parents=True, exist_ok=True)
                Path(block.file).write_text(block.text)
            elif block.language == "console":
                _run_commands(block, shell, where)
            else:
                _run_python(block, main, Path(sources), where)
