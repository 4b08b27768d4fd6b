"""Nexmark as a part of the suite: all of an engine's queries run in one process, and then each is checked."""

from benchmarks.engines.order import OURS
from benchmarks.nexmark import events, one_shot
from benchmarks.nexmark.queries import UPDATING
from benchmarks.suite.checks import output, require_batches, require_same
from benchmarks.suite.inputs import Input
from benchmarks.suite.runs import RunFailed, carry_out, new_order

_EVENTS = Input("auctions", events.write)

# Spark cannot finish a stream, so it is checked on the windows that its watermark has closed.
_LAST_END = f"epoch_ms({events.START_MS + (events.BATCHES - 1) * events.BATCH_SECONDS * 1000})"
_CLOSED = {
    "q5": f"window_start + INTERVAL 10 SECOND <= {_LAST_END}",
    "q7": f"t < {_LAST_END}",
    "q8": f"window_start < {_LAST_END}",
    "q11": f"window_end <= {_LAST_END}",
}


class Nexmark:
    engines = (*OURS, "spark")

    def inputs(self, engine):
        return [_EVENTS]

    def measure(self, home, engine):
        folder = home.cached_input(_EVENTS)
        with new_order(home, engine, "queries", input=str(folder), files_per_batch=1, batches=events.BATCHES) as order:
            figures = carry_out(home, order, package="benchmarks.nexmark")
            with one_shot.connect() as database:
                for stream in events.STREAMS:
                    database.read_parquet(f"{folder}/{stream}/*").create_view(stream)
                for name, times in figures["queries"].items():
                    try:
                        require_batches(order, times)
                        closed = _CLOSED.get(name, "true") if engine == "spark" else "true"
                        check(database, name, f"{order.out}/{name}", closed)
                    except RunFailed as failure:
                        raise RunFailed(f"{name}: {failure}") from None
        return figures


def check(database, name, folder, closed="true"):
    """Fail unless the files that a query wrote hold the one-shot answer, among the rows that are `closed`."""
    rows = output(database, folder)
    if name in UPDATING:
        newest = f"row_number() OVER (PARTITION BY {UPDATING[name]} ORDER BY _batch DESC, _deleted) = 1"
        rows = rows.query("log", f"SELECT * EXCLUDE (_batch, _deleted) FROM log QUALIFY {newest} AND NOT _deleted")
    require_same(one_shot.comparable(name, rows).filter(closed), one_shot.answer(database, name).filter(closed))
