"""Every two seconds, show the commonest words of the last thirty.

Usage: python windowed_word_count.py HOST PORT
"""

import sys

from dstream import StreamingContext

host, port = sys.argv[1:]

ssc = StreamingContext(batchDuration="1s")
counts = ssc.socketTextStream(host, int(port)).flatMap(str.split).countByValueAndWindow("30s", "2s")
counts.transform(lambda rdd: rdd.sortBy(lambda pair: (-pair[1], pair[0]))).pprint(5)
ssc.start()
ssc.awaitTermination()
