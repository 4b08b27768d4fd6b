"""Each query as a job that writes Parquet. Its files arrive batch by batch, so windows close as it goes."""

import dataclasses
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.engines.on_dstream import dask_context, deliver, time_batches
from benchmarks.engines.order import obey
from benchmarks.nexmark.events import STREAMS, side_input
from benchmarks.nexmark.queries import DELAY, PARTITIONED, QUERIES, UPDATING
from dstream import StreamingContext


def count_char(text, letter):
    return text.count(letter)


def build(ssc, name, streams):
    ssc.registerFunction("count_char", count_char, "bigint")
    timed = {stream: rows.withWatermark("t", DELAY) for stream, rows in streams.items()}
    return ssc.sql(QUERIES[name], side=side_input(), **timed)


def write(result, name, folder):
    (result.changes() if name in UPDATING else result).toFiles(folder, partitionBy=PARTITIONED.get(name))


def queries(order):
    with dask_context(order) as sc:
        order.answer(queries={name: _time_query(sc, name, order) for name in QUERIES})


def _time_query(sc, name, order):
    files = {stream: dataclasses.replace(order, input=f"{order.input}/{stream}").batched_files() for stream in STREAMS}
    folders = {stream: Path(order.scratch, name, stream) for stream in STREAMS}

    def arrive(batch):
        for stream in STREAMS:
            deliver(files[stream][batch], folders[stream])

    with StreamingContext(sc, checkpoint=f"{order.checkpoint}/{name}") as ssc:
        streams = {
            stream: ssc.fileStream(folders[stream], "parquet", pq.read_schema(files[stream][0][0]), maxFilesPerBatch=1)
            for stream in STREAMS
        }
        write(build(ssc, name, streams), name, f"{order.out}/{name}")
        return time_batches(ssc, order.batches, arrive)


if __name__ == "__main__":
    obey(queries)
