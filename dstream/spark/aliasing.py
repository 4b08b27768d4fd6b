"""The import hook behind `dstream run --pyspark`, by which `pyspark.x` is the module `dstream.spark.x`.

Each module is loaded once, under its own name. So pickles name `dstream.spark`, and need no hook to be read.
"""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Sequence

_THEIRS, _OURS = "pyspark", "dstream.spark"
_ELSEWHERE = {
    "accumulators": "dstream.execution.accumulators",
    "broadcast": "dstream.execution.broadcast",
    "conf": "dstream.rdd.conf",
    "context": _OURS,
    "rdd": "dstream.rdd.rdd",
    "resultiterable": "dstream.rdd.keyed",
    "sql.streaming.datasource": "dstream.spark.sql.datasource",
    "sql.streaming.state": "dstream.spark.sql.group_state",
    "sql.utils": "dstream.spark.errors",
    "statcounter": "dstream.rdd.summaries",
    "storagelevel": "dstream.rdd.conf",
    "streaming.context": "dstream.api.context",
    "streaming.dstream": "dstream.api.dstream",
    "streaming.listener": "dstream.api.listener",
}
"""PySpark's modules that programs seldom name, and ours that have their classes."""

_SEE = "The manual's page on porting from PySpark lists what is missing."


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name.partition(".")[0] == _THEIRS else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        rest = spec.name.removeprefix(_THEIRS)
        ours = _ELSEWHERE.get(rest[1:], _OURS + rest)
        try:
            module = importlib.import_module(ours)
        except ModuleNotFoundError as error:
            if error.name != ours:
                raise
            cause = f"dstream does not support the module {spec.name}. {_SEE}"
            raise ModuleNotFoundError(cause, name=spec.name) from None
        spec.loader_state = module.__spec__
        return module

    def exec_module(self, module: types.ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__ = module.__spec__.loader_state  # Python has just replaced the module's own.


_FINDER = _Finder()


def install() -> None:
    """From now on, `import pyspark` gives dstream in this process, even where PySpark is installed."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        findspark = sys.modules["findspark"] = types.ModuleType("findspark")  # It would look for Spark's jars.
        vars(findspark).update(init=_ignore, add_packages=_ignore, add_jars=_ignore)


def explain(error: BaseException) -> None:
    """If `error` is Python's own for a name that one of our modules or classes lacks, add a note that says so."""
    if type(error) is ImportError and (error.name or "").startswith(_OURS):
        name = f"{error.name}.{str(error).split(chr(39))[1]}"
    elif type(error) is AttributeError and isinstance(error.obj, types.ModuleType):
        name = f"{error.obj.__name__}.{error.name}"
    elif type(error) is AttributeError and type(error.obj).__module__.startswith(_OURS):
        name = f"{_OURS}'s {type(error.obj).__name__}.{error.name}"
    else:
        return
    if name.startswith(_OURS):
        error.add_note(f"  dstream does not support {_THEIRS}{name.removeprefix(_OURS)}. {_SEE}")


def _ignore(*arguments: object, **options: object) -> None:
    pass
