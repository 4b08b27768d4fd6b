"""The checks that every source and sink must pass, built in or not. They see a connector only as a job does.

Each runs one job against one place, which must be empty at first, with the columns `id bigint, text varchar`.
"""

import contextlib
import itertools
import reprlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pandas as pd
import pyarrow as pa

from dstream.api.public import Checkpoint, StreamingContext, TableStream, tumbling
from dstream.connectors.staged import STAGED
from dstream.core.errors import DStreamError
from dstream.core.frames import to_arrow
from dstream.core.messages import count, log
from dstream.core.storage import Storage
from dstream.graph.sink import SinkNode
from dstream.testing.simulation import Simulation, _Crash

Row = tuple[int | None, str | None]

_SCHEMA = pa.schema([("id", pa.int64()), ("text", pa.string())])
_TEXTS = ("plain", "a, \"b\" 'c'; %s \\", "ünï 漢字 🙂", None)
_GONE = "gone"


def checkSource(
    stream: Callable[[StreamingContext], TableStream],
    add: Callable[[pa.Table], object] | None,
    *,
    addBad: Callable[[], object] | None = None,
    acknowledged: Callable[[], int] | None = None,
    partitions: int = 1,
    crashes: bool = True,
    exactlyOnce: bool = True,
    master: Any = "local[2]",
    timeout: float = 30,
) -> None:
    """Assert that a source gives each row once, also when a job uses only some of its columns.

    The job is left idle, restarted, made to read a batch again after more has arrived, and crashed at every point.

    Args:
        stream: Makes the stream, given a context.
        add: Makes a table's rows available. `None` if the source makes rows at every step, with ids from 0 up.
        addBad: Makes one malformed record available. Each must be rejected once.
        acknowledged: Gives the number of rows before the position that `onCommit` last got.
        partitions: Over 1 if `add` puts a row in partition `id % partitions`. Each must have its own watermark.
        crashes: With `False`, there are only restarts.
        exactlyOnce: With `False`, a crash may lose rows that no batch has read yet.
        master: A Dask client, to check on a cluster.
        timeout: The seconds that a row may take to arrive.

    >>> from dstream.testing import checkSource
    >>> tables = []
    >>> checkSource(lambda ssc: ssc.tableStream(tables, "id bigint, text varchar"), tables.append, crashes=False)
    """
    ids, added, attempts = itertools.count(), list[Row](), dict[int, list[list[Row]]]()
    interruptions, bad, early = list[None](), list[object](), list[int]()
    losable: set[Row] = set()
    used = _SCHEMA.names

    def feed() -> None:
        if add is not None:
            rows = [(next(ids), text) for text in _TEXTS]
            added.extend((number if "id" in used else None, text if "text" in used else None) for number, text in rows)
            add(_table(rows))
        if addBad is not None:
            bad.append(addBad())

    def before_commit(frame: pd.DataFrame, batch: int) -> None:
        attempts.setdefault(batch, []).append(_rows(frame))
        if acknowledged and acknowledged() > sum(len(tries[0]) for n, tries in attempts.items() if n < batch):
            early.append(batch)
        if interruptions and len(frame):
            interruptions.pop()
            feed()
            raise _Crash

    def build(ssc: StreamingContext) -> TableStream:
        rows = stream(ssc).select(*(name if name in used else f"NULL::int AS {name}" for name in _SCHEMA.names))
        rows.foreachBatch(before_commit)
        return rows

    def expect(when: str) -> None:
        for _ in _until(timeout):
            crashed = run.crashes
            run.step()
            got = _rows([row for rows in run.published for row in rows])
            counts = {"acknowledged": (acknowledged(), len(got))} if acknowledged else {}
            counts |= {"rejected": (_rejected(run), len(bad))} if addBad else {}
            if add is None:
                texts = dict(got)
                added.extend((number, texts.get(number)) for number in range(len(added), max(len(got), len(added) + 1)))
                break
            if run.crashes > crashed and not exactlyOnce:
                planned = {row for tries in attempts.values() for row in tries[0]}
                losable.update(set(added) - planned)
                feed()  # Once these have come, no earlier row is still on its way.
            if len(got) >= len(added) - len(losable - set(got)) and all(n >= due for n, due in counts.values()):
                break
        for first, *later in attempts.values():
            for again in later:
                _compare(again, first, f"{when}, a batch that was read again")
        lost = losable - set(got)
        _compare(got, [row for row in added if row not in lost], f"{when}, the source")
        if early:
            raise AssertionError(f"{when}, the source acknowledged rows of batch {early[0]} before its commit")
        for verb, (number, due) in counts.items():
            _compare_counts(number, due, f"{when}, the source has {verb}")

    with _quiet(), Simulation(build, master=master) as run:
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
        for name in _SCHEMA.names if add else ["id"]:
            run.restart()
            used = [name]
            feed()
            expect(f"in a job that uses only the column {name}")
        if add and partitions > 1:
            _check_watermarks(run, stream, add, partitions, next(ids), timeout)


def _check_watermarks(
    run: Simulation,
    stream: Callable[[StreamingContext], TableStream],
    add: Callable[[pa.Table], object],
    partitions: int,
    first: int,
    timeout: float,
) -> None:
    """A row's id is its event time, and each partition lags behind the one before. Then all of them move on."""
    read, earlier = set[Row](), len(run.published)

    def build(ssc: StreamingContext) -> TableStream:
        rows = stream(ssc).select(*_SCHEMA.names, "epoch_ms(id * 1000) AS time")
        rows.foreachBatch(lambda frame, batch: read.update(_rows(frame)))
        return rows.withWatermark("time", "0s").groupBy(*_SCHEMA.names, window=tumbling("1s")).agg("count(*)")

    lagging: list[Row] = [((first + partitions - n) * partitions + n, f"partition {n}") for n in range(partitions)]
    leading: list[Row] = [((first + 2 * partitions) * partitions + n, "later") for n in range(partitions)]
    for rows in [*([row] for row in lagging), leading]:
        run.restart(build)
        add(_table(rows))
        for _ in _until(timeout):
            run.step()
            if read.issuperset(rows):
                break
        run.step()
    closed = _rows([row for rows in run.published[earlier:] for row in rows])
    _compare(closed, lagging, "with partitions that lag behind one another, the output of closed windows")


def checkSink(
    write: Callable[[TableStream], object],
    read: Callable[[], Any],
    *,
    upserts: bool = False,
    badText: str | None = None,
    exactlyOnce: bool = True,
    master: Any = "local[2]",
) -> None:
    """Assert that a sink's destination holds the committed rows and no others.

    A batch is staged twice, the job is restarted and crashed at every point, and an older driver publishes late.

    Args:
        write: Adds the sink, given a stream.
        read: Gives what a reader of the destination sees, as a table or a list of dicts.
        upserts: With `True`, the stream updates and deletes rows by `id`.
        badText: A `text` that the destination cannot take. Each row with it must be rejected once.
        exactlyOnce: With `False`, a row may be repeated.
        master: A Dask client, to check on a cluster.
    """
    tables, ids, faults = list[pa.Table](), itertools.count(), list[AssertionError]()
    current: dict[int | None, str | None] = {}
    committed: list[Row] = []
    interruptions: list[None] = []
    bad_texts = [] if badText is None else [badText]

    def look(when: str) -> None:
        got = _rows(read())
        _compare(got if exactlyOnce else set(got), committed, f"{when}, the destination")

    def before_commit(frame: pd.DataFrame, batch: int) -> None:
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
        rows: list[Row] = [(next(ids), text) for text in (*_TEXTS, *bad_texts)]
        if upserts and current:  # A key that changes to a bad text must lose its earlier row.
            rows += zip(current, [_GONE, f"changed {len(tables)}", *bad_texts], strict=False)
        tables.append(_table(rows))
        run.step()
        if faults:
            raise faults[0]
        current.update(rows)
        for gone in (key for key, text in rows if text in (_GONE, *bad_texts)):
            del current[gone]
        committed[:] = current.items()
        look(when)
        if bad_texts:
            due = sum(table["text"].to_pylist().count(badText) for table in tables)
            _compare_counts(_rejected(run), due, f"{when}, the sink has rejected")

    with _quiet(), Simulation(build, master=master, partitions=2) as run:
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


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The check's own job would log its restarts, and name a checkpoint that is soon gone."""
    level = log.level
    log.setLevel("ERROR")
    try:
        yield
    finally:
        log.setLevel(level)


def _each_crash(run: Simulation) -> Iterator[str]:
    """Arm a crash one point further into each round, until a round ends before its crash."""
    for point in itertools.count():
        run.crashAt, before = run.points + point, run.crashes
        yield f"after a crash at point {point} of a batch"
        if run.crashes == before:
            run.crashAt = None
            return


def _until(timeout: float) -> Iterator[None]:
    """Go round at least once, and for up to `timeout` seconds."""
    deadline = time.monotonic() + timeout
    yield
    while time.monotonic() < deadline:
        time.sleep(0.01)
        yield


def _rejected(run: Simulation) -> int:
    has_commits = Storage(run.checkpoint).list("commits")
    return len(Checkpoint(run.checkpoint).rejected("malformed")) if has_commits else 0


def _compare_counts(got: int, wanted: int, subject: str) -> None:
    if got != wanted:
        raise AssertionError(f"{subject} {count(got, 'row')}, and should have {wanted}")


def _table(rows: Iterable[Row]) -> pa.Table:
    return pa.table(list(zip(*rows, strict=True)), schema=_SCHEMA)


def _rows(given: Any) -> list[Row]:
    dicts = given if isinstance(given, list) else to_arrow(given, "what read() returns").to_pylist()
    return [(row["id"], row["text"]) for row in dicts]


def _compare(got: Iterable[Row], wanted: Iterable[Row], subject: str) -> None:
    have, want = Counter(got), Counter(wanted)
    faults = {"lacks": want - have, "has too many of": have - want}
    if said := [f"{verb} {reprlib.repr(list(rows))}" for verb, rows in faults.items() if rows]:
        raise AssertionError(f"{subject} {', and '.join(said)}")
