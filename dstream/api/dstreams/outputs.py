"""The methods of `DStream` that end a job, and the one that turns its rows into a table."""

import functools
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from dstream.api.dstreams.base import DStreamBase, Function, describe
from dstream.api.dstreams.calls import call, takes_time
from dstream.api.table import TableStream
from dstream.connectors.text_batches import TextBatchSink
from dstream.core.settings import whole
from dstream.core.storage import Location
from dstream.execution.dataset import Dataset, from_partitions
from dstream.execution.formats import TABLES
from dstream.expr.schemas import SchemaLike, format_schema, parse_schema
from dstream.graph.batch import Batch
from dstream.graph.nodes import Transform
from dstream.graph.sink import Callback, SinkNode
from dstream.operators.python.tabulate import tabulate

_RULE = "-" * 43


class Outputs(DStreamBase):
    """A stream is computed only if an output reads it."""

    def foreachRDD(self, func: Function) -> None:
        """Call `func(rdd)` or `func(time, rdd)` on the driver at each batch, before its commit.

        After a failure it may see a batch again, with the same time and input.

        >>> ssc.queueStream([[1, 2], [3]]).foreachRDD(lambda rdd: print(rdd.sum()))
        >>> ssc.processAllAvailable()
        3
        3
        """
        label, _ = describe("foreachRDD", [func])
        self._call_back(label, func, takes_time("foreachRDD", func, 1))

    def pprint(self, num: int = 10) -> None:
        """Print each batch's time and its first `num` rows.

        >>> ssc.queueStream([["a", "b"]]).pprint()
        >>> ssc.processAllAvailable()
        -------------------------------------------
        Time: ...
        -------------------------------------------
        a
        b
        """
        self._call_back("pprint", functools.partial(_print, whole(num, "num", 0)), timed=True)

    def saveAsTextFiles(
        self,
        prefix: Location,
        suffix: str | None = None,
        *,
        ifExists: str = "fail",
        storageOptions: Mapping[str, Any] | None = None,
    ) -> None:
        """Write each batch, exactly once and a row to a line, in a folder named `prefix-TIME_IN_MS[.suffix]`.

        >>> ssc.queueStream([["a"]]).saveAsTextFiles(folder / "words")
        >>> ssc.processAllAvailable()
        >>> [file.read_text() for file in folder.glob("words-*/part-*")]
        ['a\\n']
        """
        sink = TextBatchSink(prefix, suffix, storageOptions, ifExists)
        self._ssc._job.add_output(SinkNode("saveAsTextFiles", self._node, sink))

    def toTable(self, schema: SchemaLike) -> TableStream:
        """A table stream of these rows: tuples, dicts, named tuples, dataclasses, or the values of a single column.

        A row that does not fit the schema is rejected as malformed; no value is cast to make it fit.

        >>> rows(ssc.queueStream([[("a", 1), {"word": "b", "n": 2}]]).toTable("word varchar, n bigint"))
        [{'word': 'a', 'n': 1}, {'word': 'b', 'n': 2}]
        """
        columns = parse_schema(schema)
        label, convert = f"toTable({format_schema(columns)})", functools.partial(tabulate, columns)

        def compute(batch: Batch, dataset: Dataset | None) -> Dataset:
            if dataset is None or not dataset.num_partitions:
                return from_partitions("toTable", TABLES, [columns.empty_table()])
            return dataset.map("toTable", convert, TABLES)

        return self._ssc._table(Transform(label, [self._node], compute), columns)

    def _call_back(self, label: str, fn: Function, timed: bool) -> None:
        sc = self._sc

        def run(batch: Batch, dataset: Dataset) -> None:
            call(fn, timed, sc, batch, dataset)

        self._ssc._job.add_output(Callback(label, self._node, run))


def _print(num: int, time: datetime, rdd: Any) -> None:
    rows = rdd.take(num + 1)
    more = ["..."] if len(rows) > num else []
    print(_RULE, f"Time: {time}", _RULE, *rows[:num], *more, "", sep="\n", flush=True)
