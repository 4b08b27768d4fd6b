"""A run that is written beside its task's later steps is durable before any commit names it."""

import errno
import threading

from dstream.core import storage
from dstream.state.cache import CACHE
from tests.engine.support import as_totals, context, expected_totals, totals
from tests.errors import raises


def on_writes_behind(monkeypatch, before):
    write = storage._write_local

    def watched(path, data, durable):
        if threading.current_thread().name.startswith("dstream-write"):
            before()
        write(path, data, durable)

    monkeypatch.setattr(storage, "_write_local", watched)


def test_a_batch_whose_run_cannot_be_written_is_not_committed(tmp_path, monkeypatch):
    def refuse():
        raise PermissionError(errno.EACCES, "Permission denied")

    with context(tmp_path, retries=0) as ssc, monkeypatch.context() as patch:
        totals(ssc, 3).toMemory()
        ssc.step()
        on_writes_behind(patch, refuse)
        with raises("PERMISSION_DENIED", "Permission denied"):
            ssc.step()
    assert [int(path.name) for path in (tmp_path / "commits").iterdir()] == [0]
    CACHE.clear()
    with context(tmp_path) as ssc:
        view = totals(ssc, 3).toMemory()
        ssc.processAllAvailable()
        assert as_totals(view.toPandas()) == expected_totals(3)
