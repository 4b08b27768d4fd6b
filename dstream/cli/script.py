"""Running a job's file exactly as `python JOB.py` would, or only as far as the start of its job.

Scripts often clear old output before they build their job, so one that is run only for the sake of that job is guarded.
The guard sees what goes through Python's own file functions, so it stops such habits, and is no sandbox.
"""

import argparse
import contextlib
import fnmatch
import functools
import glob
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import dask.config
import yaml

from dstream.cli.reporting import UsageError, report
from dstream.core import codes, launch
from dstream.core.errors import JobError
from dstream.core.settings import Settings
from dstream.core.storage import Storage
from dstream.driver.job import Job
from dstream.history.retained import Retained, is_within

_WRITES = os.O_WRONLY | os.O_RDWR
_PLACES: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "os.remove": [(0, 1)],
    "shutil.rmtree": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
}
"""For each audit event, which of its arguments are paths, each with the one that has the folder it is relative to."""

_guarded: list[str] = []


class Built(BaseException):
    """Ends a script at the point where its job would have begun to run."""


def prepare(path: str, arguments: list[str], conf: str | None) -> None:
    """Set up what the script and any worker process started from here will inherit."""
    if not os.path.isfile(path):
        raise UsageError(f"there is no job file {path}")
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    if conf is not None:
        _load_conf(conf)
    try:
        Settings.load()
    except JobError as error:
        raise UsageError(str(error)) from None


def master_of(options: argparse.Namespace, stack: contextlib.ExitStack) -> Any:
    """The cluster that the options ask for, if any. One of `--workers` lasts as long as `stack`."""
    if not options.workers:
        return options.scheduler
    from dstream.cli.local_cluster import local_cluster

    return stack.enter_context(local_cluster(options.workers))


def execute(path: str) -> None:
    """Run the script as `__main__`, which it stays, since its functions and classes are found there later."""
    module = types.ModuleType("__main__")
    module.__file__ = os.path.realpath(path)
    # multiprocessing does not run a main module of such a name again in the processes that it starts.
    module.__spec__ = importlib.machinery.ModuleSpec("dstream.__main__", None)
    with open(path, "rb") as file:
        code = compile(file.read(), module.__file__, "exec", dont_inherit=True)
    sys.modules["__main__"] = module
    exec(code, vars(module))


def inside_job(options: argparse.Namespace, work: Callable[[Job, Storage], int], master: Any = None) -> int:
    """Run the script, and `work(job, its checkpoint)` in place of the job's start. The rest of the script never runs.

    It is done from within the script, whose cluster and classes are still there. Returns the exit status.
    """
    outcomes: list[int | Exception] = []

    def instead(job: Job) -> None:
        assert job.storage is not None
        try:
            if not outcomes:  # The script may have caught even this, and tried again.
                outcomes.append(work(job, job.storage))
        except Exception as error:  # Not for the script's own handlers.
            outcomes.append(error)
        raise Built

    earlier, partitions = launch.current, getattr(options, "partitions", None)
    launch.current = launch.LaunchOptions(
        master=master, checkpoint=options.checkpoint, partitions=partitions, on_open=instead, replaying=True
    )
    try:
        with guarding(options.checkpoint), contextlib.suppress(Built):
            execute(options.job)
    except SystemExit as error:  # Its status would be taken for the command's.
        outcomes.append(codes.NOTHING_TO_RUN(f"{options.job} exited, with {error.code or 0}, before it started a job."))
    except Exception as error:
        outcomes.append(error)
    finally:
        launch.current = earlier
    outcomes.append(codes.NOTHING_TO_RUN(f"{options.job} starts no job.", "It must call ssc.start()."))
    if isinstance(outcome := outcomes[0], int):
        return outcome
    if isinstance(outcome, BrokenPipeError):
        raise outcome
    report(outcome)
    return 1


def _load_conf(path: str) -> None:
    try:
        with open(path, "rb") as file:
            given = yaml.safe_load(file) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read --conf {path}: {error}") from None
    if not isinstance(given, dict) or not isinstance(given.get("dstream") or {}, dict):
        raise UsageError(f"--conf {path} must be a YAML mapping, with dstream's settings under 'dstream:'")
    for key, value in given.items():
        if key in Settings.by_key() and key != "scheduler":  # Dask has a setting of that name too.
            raise UsageError(f"--conf {path} has '{key}' at the top; it belongs under 'dstream:'")
        if isinstance(value, dict):
            dask.config.update(dask.config.config, {key: value})
        else:
            dask.config.set({str(key): value})


@contextlib.contextmanager
def guarding(checkpoint: str) -> Iterator[None]:
    """Meanwhile, a change to a local checkpoint or to a folder that its sinks write raises a `JobError`."""
    _listen()
    if "://" not in checkpoint or checkpoint.startswith("file://"):  # The keys to any other may be in the script.
        storage = Storage(checkpoint)
        commit = Retained(storage).log.newest_readable()
        sinks = (step.origins[0] for step in (commit.steps.values() if commit else ()) if step.role == "sink")
        _guarded[:] = [os.path.realpath(place) for place in (storage.url, *sinks) if os.path.isabs(place)]
    try:
        yield
    finally:
        _guarded.clear()


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)  # It cannot be removed.


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _PLACES or not _guarded or (event == "open" and not arguments[2] & _WRITES):
        return
    for at, folder_at in _PLACES[event]:
        if isinstance(arguments[at], int) or (folder_at and arguments[folder_at] not in (None, -1)):
            continue
        path = os.path.realpath(os.fsdecode(arguments[at]))
        if any(_overlap(path, place) for place in _guarded):
            raise codes.READ_ONLY(
                f"the script was stopped from changing {path}, where the job has its checkpoint or output.",
                "Take that line out of the script, or of a copy of it, for this command.",
            )


def _overlap(path: str, place: str) -> bool:
    """The place of `saveAsTextFiles` has a `*` for the batch's time."""
    pattern = "[0-9]*".join(map(glob.escape, place.split("*")))
    return is_within(place, path) or fnmatch.fnmatchcase(f"{path}/", f"{pattern}/*")
