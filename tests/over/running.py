"""Seeded rows with nulls, ties and stragglers, and a job that is looked at after every batch."""

import random
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from dstream import Checkpoint
from tests import oracle

START = datetime(2024, 2, 29, 23, 59)
DELAY_S = 3


def events(seed, count=70, *, late=True):
    """Rows come up to the delay out of order, and with `late` a few come far later."""
    rng, seconds = random.Random(seed), [0]
    for _ in range(count - 1):
        seconds.append(seconds[-1] + rng.choice([0, 0, 0, 1, 1, 2, 4]))
    seconds.sort(key=lambda second: second + rng.uniform(0, 30 if late and rng.random() < 0.08 else DELAY_S))

    def column(values, kind):
        return pa.array([rng.choice([*values, None]) for _ in seconds], kind)

    return pa.table(
        {
            "id": rng.sample(range(count), count),
            "k": column(["a", "a", "b", "c"], pa.string()),
            "g": column([0, 1], pa.int32()),
            "v": column([-1, 0, 2, 3, None], pa.int64()),
            "x": column([-0.7, 0.1, 1.3, 2.25], pa.float64()),
            "d": column([Decimal("1.50"), Decimal(2)], pa.decimal128(6, 2)),
            "tags": column([[], [1], [2, None]], pa.list_(pa.int64())),
            "t": pa.array([START + timedelta(seconds=second) for second in seconds], pa.timestamp("us")),
        }
    )


@dataclass
class Seen:
    """After one batch. `watermark` is `None` once the job has finished."""

    outputs: list
    accepted: pa.Table
    watermark: datetime | None


def each_batch(build, table, seed, folder, *, batches=6, restarts=0.3):
    """Run `build(ssc, stream)`, which gives streams, through restarts with other partition counts, and finish it."""
    rng = random.Random(seed)
    frames, done = oracle.cut(table, batches, rng), 0
    while done <= batches:
        with oracle.context(folder, partitions=rng.choice([1, 2, 3]), now_ms=oracle.NOW_MS + done * 1000) as ssc:
            views = [stream.toMemory() for stream in build(ssc, ssc.tableStream(frames, table.schema))]
            while done <= batches:
                if done < batches:
                    mark = ssc.step().watermark_us
                    mark = datetime.min if mark is None else datetime(1970, 1, 1) + timedelta(microseconds=mark)
                else:
                    ssc.processAllAvailable(finish=True)
                    mark = None
                done += 1
                read = pa.concat_tables(frames[:done])
                yield Seen([view.toArrow() for view in views], _without_rejected(read, folder), mark)
                if rng.random() < restarts:
                    break


def _without_rejected(rows, folder):
    rejected = oracle.Result([], {}, Checkpoint(folder)).rejected
    assert {row["reason"] for row in rejected} <= {"late"}
    return rows.filter(~pc.field("id").isin([row["record"]["id"] for row in rejected])) if rejected else rows
