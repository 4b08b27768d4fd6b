"""`DaskContext`: where a program meets its threads or its cluster."""

from collections.abc import Mapping
from typing import Any

from dstream.core import launch
from dstream.core.settings import Settings
from dstream.dataset.engine import Engine
from dstream.dataset.masters import connect


class DaskContext:
    """Stands where `SparkContext` does."""

    def __init__(self, master: Any = None, appName: str | None = None, conf: Mapping[str, Any] | None = None) -> None:
        given = dict(conf or {})
        self.appName = appName or "dstream"
        self.settings = Settings.load(
            {k.removeprefix("dstream."): v for k, v in given.items() if k.startswith("dstream.")}
        )
        self.engine = Engine(connect(launch.current.master or master or self.settings.scheduler))

    def stop(self) -> None:
        """Release the threads, or the connection to the cluster. A `Client` that was passed in stays open."""
        self.engine.executor.close()
