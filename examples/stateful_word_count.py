"""Count the words that a TCP server has ever sent. Stop the job and run it again, and the counts go on.

Usage: python stateful_word_count.py HOST PORT CHECKPOINT
"""

import sys

from dstream import StreamingContext


def add_up(counts, total):
    return sum(counts) + (total or 0)


host, port, checkpoint = sys.argv[1:]

ssc = StreamingContext(batchDuration="1s", checkpoint=checkpoint)
counts = ssc.socketTextStream(host, int(port)).flatMap(str.split).countByValue()
counts.updateStateByKey(add_up).named("totals").pprint()
ssc.start()
ssc.awaitTermination()
