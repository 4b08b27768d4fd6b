"""Count words with SQL, where PySpark would make a DataFrame inside `foreachRDD`. Each batch prints what changed.

Usage: python sql_word_count.py HOST PORT
"""

import sys

from dstream import StreamingContext

host, port = sys.argv[1:]

ssc = StreamingContext(batchDuration="1s")
words = ssc.socketTextStream(host, int(port)).flatMap(str.split).toTable("word varchar")
words.groupBy("word").agg("count(*) AS total").pprint()
ssc.start()
ssc.awaitTermination()
