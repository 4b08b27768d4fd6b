"""The `tick` job as a script, to time the start of `dstream run`. Its arguments are the input and output folders."""

import sys

from dstream import StreamingContext

ssc = StreamingContext()
rows = ssc.fileStream(sys.argv[1], "parquet", "k bigint, v bigint", maxFilesPerBatch=1)
rows.groupBy("k").agg("sum(v) AS n").changes().toFiles(sys.argv[2])
ssc.start()
ssc.awaitTermination()
