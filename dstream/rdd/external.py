"""Where an RDD meets the outside: `pipe`, and the methods that need a JVM, which say what to use instead."""

import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from dstream.core.errors import JobError


class Unsupported(JobError, NotImplementedError):
    """A part of PySpark that is tied to the JVM, Hadoop or Spark SQL."""

    code = "UNSUPPORTED_FEATURE"


def left_out(name: str, needs: str, remedy: str) -> Callable[..., NoReturn]:
    """A method that only says what to use in its place."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(f"{name} needs {needs}, which dstream does not have.", remedy)

    refuse.__name__ = name
    refuse.__doc__ = f"Not available. {remedy}\n\nArgs:\n    *args: Ignored.\n    **kwargs: Ignored."
    return refuse


def pipe(words: list[str], env: dict[str, str], check: bool, rows: Iterable[Any]) -> Iterator[str]:
    """The lines that a program prints when it is given the rows as lines."""
    # Through a file, so that earlier steps run, and fail, on the task's own thread, and no pipe can fill up.
    with tempfile.TemporaryFile() as spool:
        spool.writelines(str(row).rstrip("\n").encode() + b"\n" for row in rows)
        spool.seek(0)
        with subprocess.Popen(words, stdin=spool, stdout=subprocess.PIPE, env=env) as program:
            try:
                yield from (line.removesuffix(b"\n").decode() for line in program.stdout or ())
            except BaseException:
                program.kill()
                raise
    if check and program.returncode:
        raise RuntimeError(f"{words[0]} exited with status {program.returncode}.")
