"""Running a job's file exactly as `python JOB.py` would."""

import importlib.machinery
import os
import sys
import types

import dask.config
import yaml

from dstream.cli.reporting import UsageError
from dstream.core.errors import JobError
from dstream.core.settings import Settings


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
