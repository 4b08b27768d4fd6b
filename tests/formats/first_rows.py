"""A job that keeps the first row of each key, which release 0.2.0 saved as a top of one.

That release wrote the sample, by running this file.
"""

import contextlib
from datetime import datetime, timedelta

import pyarrow as pa

from dstream import StreamingContext
from tests.formats.archives import ROOT, contents, empty_folder, pack

SAMPLE, COMMITTED = "format-2-first-rows.tar.xz", 2

# Later batches bring earlier rows for keys that have been written, some of them from before the watermark.
BATCHES = [
    pa.table({"k": list(keys), "second": seconds, "t": [datetime(2024, 1, 1) + timedelta(seconds=s) for s in seconds]})
    for keys, seconds in [("aab", [5, 4, 6]), ("bcd", [7, 20, 19]), ("ade", [1, 18, 21]), ("ecf", [22, 23, 24])]
]
FIRST = "SELECT k, second FROM s QUALIFY row_number() OVER (PARTITION BY k ORDER BY t) = 1"
DISTINCT_ON = "SELECT DISTINCT ON (k) k, t FROM s ORDER BY k, t"
TOTAL = "SELECT sum(second)::bigint AS total FROM first"


@contextlib.contextmanager
def running():
    with StreamingContext(checkpoint=ROOT / "ckpt") as ssc:
        rows = ssc.tableStream(BATCHES).withWatermark("t", "2s")
        first = ssc.sql(FIRST, s=rows)
        first.toDatabase(ROOT / "shop.db", "first")
        first.changes().toFiles(ROOT / "log")
        yield ssc, [stream.toMemory() for stream in (ssc.sql(DISTINCT_ON, s=rows), ssc.sql(TOTAL, first=first))]


if __name__ == "__main__":
    with empty_folder():
        with running() as (ssc, _):
            for _ in range(COMMITTED):
                ssc.step()
        pack(SAMPLE, contents())
