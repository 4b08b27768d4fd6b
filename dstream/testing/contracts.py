"""The checks that every source and sink must pass, built in or not. They see a connector only as a job does.

Each runs one job against one place, which must be empty at first, with the columns `id bigint, text varchar`.
"""

import contextlib
import itertools
import reprlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dstream.api.context import StreamingContext
from dstream.api.tables.stream import TableStream
from dstream.connectors.staged import STAGED
from dstream.core.errors import DStreamError
from dstream.core.frames import to_arrow
from dstream.core.storage import Storage
from dstream.graph.sink import SinkNode
from dstream.testing.simulation import Simulation, _Crash

if TYPE_CHECKING:
    import pandas as pd

Row = tuple[int, str | None]

_SCHEMA = pa.schema([("id", pa.int64()), ("text", pa.string())])
_TEXTS = ("plain", "a, \"b\" 'c'; %s \\", "ünï 漢字 🙂", None)
_GONE = "gone"


def checkSource(
    stream: Callable[[StreamingContext], TableStream],
    add: Callable[[pa.Table], object] | None,
    *,
    crashes: bool = True,
    exactlyOnce: bool = True,
    master: Any = "local[2]",
    timeout: float = 30,
) -> None:
    """Assert that `stream(ssc)` gives each row that `add(table)` makes available, once, within `timeout` seconds.

    The job is left idle, restarted, made to read a batch again after more has arrived, and crashed at every point.
    Without `exactlyOnce`, a crash may lose rows that are on their way, and no others. `crashes=False` makes none.
    With `None` for `add`, the source makes rows of its own at every step, whose ids count up from 0.

    >>> tables = []
    >>> checkSource(lambda ssc: ssc.tableStream(tables, "id bigint, text varchar"), tables.append, crashes=False)
    """
    ids, added, attempts = itertools.count(), list[Row](), dict[int, list[list[Row]]]()
    interruptions: list[None] = []
    losable: set[Row] = set()

    def feed() -> None:
        if add is not None:
            rows = [(next(ids), text) for text in _TEXTS]
            added.extend(rows)
            add(_table(rows))

    def before_commit(frame: "pd.DataFrame", batch: int) -> None:
        attempts.setdefault(batch, []).append(_rows(frame))
        if interruptions and len(frame):
            interruptions.pop()
            feed()
            raise _Crash

    def build(ssc: StreamingContext) -> TableStream:
        rows = stream(ssc).select(*_SCHEMA.names)
        rows.foreachBatch(before_commit)
        return rows

    def expect(when: str) -> None:
        deadline = time.monotonic() + timeout
        while True:
            crashed = run.crashes
            run.step()
            got = _rows([row for rows in run.published for row in rows])
            if add is None:
                texts = dict(got)
                added.extend((number, texts.get(number)) for number in range(len(added), max(len(got), len(added) + 1)))
                break
            if run.crashes > crashed and not exactlyOnce:
                planned = {row for tries in attempts.values() for row in tries[0]}
                losable.update(set(added) - planned)
                feed()  # Once these have come, no earlier row is still on its way.
            wanted = len(added) - len(losable - set(got))
            if len(got) >= wanted or time.monotonic() > deadline:
                break
            time.sleep(0.01)
        for first, *later in attempts.values():
            for again in later:
                _compare(again, first, f"{when}, a batch that was read again")
        lost = losable - set(got)
        _compare(got, [row for row in added if row not in lost], f"{when}, the source")

    with Simulation(build, master=master) as run:
        expect("with no input")
        for _ in range(2):
            feed()
            expect("with new input")
        expect("with no more input")
        run.restart()
        expect("after a restart")
        run.restart()
        feed()
        expect("with input that came while the job was stopped")
        if crashes:
            interruptions.append(None)
            feed()
            expect("after a crash before the commit")
            for when in _each_crash(run):
                feed()
                expect(when)
        expect("at the end")


def checkSink(
    write: Callable[[TableStream], object],
    read: Callable[[], Any],
    *,
    upserts: bool = False,
    exactlyOnce: bool = True,
    master: Any = "local[2]",
) -> None:
    """Assert that after `write(stream)`, `read()` gives the committed rows and no others, as a table or as dicts.

    A batch is staged twice, the job is restarted and crashed at every point, and an older driver publishes late.
    With `upserts`, the stream updates and deletes by `id`. Without `exactlyOnce`, a row may be repeated.
    """
    tables, ids, faults = list[pa.Table](), itertools.count(), list[AssertionError]()
    current: dict[int, str | None] = {}
    committed: list[Row] = []
    interruptions: list[None] = []

    def look(when: str) -> None:
        got = _rows(read())
        _compare(got if exactlyOnce else set(got), committed, f"{when}, the destination")

    def before_commit(frame: "pd.DataFrame", batch: int) -> None:
        if interruptions:
            interruptions.pop()
            try:
                look("before the commit")
            except AssertionError as fault:
                faults.append(fault)
            raise _Crash

    def build(ssc: StreamingContext) -> None:
        rows = ssc.tableStream(tables, _SCHEMA)
        rows.foreachBatch(before_commit)
        if upserts:
            rows = rows.groupBy("id").agg("last(text) AS text").where(f"text IS DISTINCT FROM '{_GONE}'")
        write(rows)

    def advance(when: str) -> None:
        rows = [(next(ids), text) for text in _TEXTS]
        if upserts and current:
            rows += [(min(current), _GONE), (max(current), f"changed {len(tables)}")]
        tables.append(_table(rows))
        run.step()
        if faults:
            raise faults[0]
        current.update(rows)
        for gone in (key for key, text in rows if text == _GONE):
            del current[gone]
        committed[:] = current.items()
        look(when)

    with Simulation(build, master=master, partitions=2) as run:
        advance("after the first batch")
        older = run._ssc._job.driver if run._ssc else None
        assert older is not None
        unpublished = [(node.sink, older.values[node]) for node in older.graph.of_kind(SinkNode)]
        storage = Storage(run.checkpoint)
        staged = {name: storage.read(f"{STAGED}/{name}") for name in storage.list(STAGED)}
        run.restart()
        run.step()
        look("after a restart")
        interruptions.append(None)
        advance("after a batch was staged twice")
        for sink, receipts in unpublished if exactlyOnce else ():
            for name, data in staged.items():  # As if it had read them before it fell asleep.
                storage.write(f"{STAGED}/{name}", data)
            with contextlib.closing(sink), contextlib.suppress(DStreamError):  # That would stop only the older driver.
                sink.publish(older.writer.job, 0, receipts)
        look("after an older driver published the first batch again")
        for when in _each_crash(run):
            advance(when)
    look("after a stop")


def _each_crash(run: Simulation) -> Iterator[str]:
    """Arm a crash one point further into each round, until a round ends before its crash."""
    for point in itertools.count():
        run.crashAt, before = run.points + point, run.crashes
        yield f"after a crash at point {point} of a batch"
        if run.crashes == before:
            run.crashAt = None
            return


def _table(rows: list[Row]) -> pa.Table:
    return pa.table(list(zip(*rows, strict=True)), schema=_SCHEMA)


def _rows(given: Any) -> list[Row]:
    dicts = given if isinstance(given, list) else to_arrow(given, "what read() returns").to_pylist()
    return [(row["id"], row["text"]) for row in dicts]


def _compare(got: Iterable[Row], wanted: Iterable[Row], subject: str) -> None:
    have, want = Counter(got), Counter(wanted)
    faults = {"lacks": want - have, "has too many of": have - want}
    if said := [f"{verb} {reprlib.repr(list(rows))}" for verb, rows in faults.items() if rows]:
        raise AssertionError(f"{subject} {', and '.join(said)}")
