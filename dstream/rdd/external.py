"""Where an RDD meets the outside: `pipe`, and the methods that need a JVM, which say what to use instead."""

import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self

from dstream.core.errors import JobError
from dstream.rdd.actions import Actions


class Unsupported(JobError, NotImplementedError):
    """A part of PySpark that is tied to the JVM, Hadoop or Spark SQL."""


def left_out(name: str, needs: str, remedy: str) -> Callable[..., NoReturn]:
    """A method that only says what to use in its place."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(f"{name} needs {needs}, which dstream does not have.", remedy)

    refuse.__name__, refuse.__doc__ = name, f"Not available. {remedy}"
    return refuse


_WRITE = "Use saveAsTextFile or saveAsPickleFile, or write each partition yourself with foreachPartition."


class External(Actions):
    """Other programs, and Spark's own."""

    def pipe(self, command: str, env: Mapping[str, str] | None = None, checkCode: bool = False) -> Self:
        """Feed each partition's rows, as lines, to a program; its lines are the new rows. There is no shell.

        >>> sc.parallelize(["a", "b"]).pipe("tr a-z A-Z").collect()
        ['A', 'B']
        """
        words, variables = shlex.split(command), dict(env or {})
        return self._whole(f"pipe({words[0] if words else ''})", lambda rows: _run(words, variables, checkCode, rows))

    def collectWithJobGroup(self, groupId: str, description: str, interruptOnCancel: bool = False) -> list[Any]:
        """`collect`. There are no job groups to cancel."""
        return self.collect()

    def getResourceProfile(self) -> None:
        """Always `None`."""

    saveAsHadoopFile = left_out("saveAsHadoopFile", "Hadoop", _WRITE)
    saveAsHadoopDataset = left_out("saveAsHadoopDataset", "Hadoop", _WRITE)
    saveAsNewAPIHadoopFile = left_out("saveAsNewAPIHadoopFile", "Hadoop", _WRITE)
    saveAsNewAPIHadoopDataset = left_out("saveAsNewAPIHadoopDataset", "Hadoop", _WRITE)
    saveAsSequenceFile = left_out("saveAsSequenceFile", "Hadoop", _WRITE)
    toDF = left_out("toDF", "Spark SQL", "Use stream.toTable(schema), or pandas.DataFrame(rdd.collect()).")
    barrier = left_out("barrier", "Spark's scheduler", "Use mapPartitions, or distributed.Client.run for all workers.")
    withResources = left_out("withResources", "Spark's scheduler", "Use Dask workers that have what the job needs.")


def _run(words: list[str], env: dict[str, str], check: bool, rows: Iterable[Any]) -> Iterator[str]:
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
