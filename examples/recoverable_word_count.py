"""Write each word's running count whenever it changes, exactly once, however often the job is killed.

Usage: python recoverable_word_count.py HOST PORT CHECKPOINT OUTPUT_FOLDER
"""

import sys

from dstream import StreamingContext


def count(word, ones, total):
    total = len(ones) + (total or 0)
    return f"{word}\t{total}", total


def set_up(host, port, output):
    print("setting up")  # Given only paths and an IP address, a restart loads the job and does not come here.
    ssc = StreamingContext(batchDuration="1s")
    dull = ssc.sparkContext.broadcast({"a", "an", "the"})
    skipped = ssc.sparkContext.accumulator(0)

    def is_wanted(word):
        skipped.add(int(word in dull.value))
        return word not in dull.value

    def report(rdd):
        if not rdd.isEmpty():
            print(f"{rdd.count()} counts changed; {skipped.value} words skipped so far", flush=True)

    words = ssc.socketTextStream(host, port).flatMap(str.split).filter(is_wanted)
    changes = words.map(lambda word: (word, 1)).mapWithState(count, ttl="1 day")
    changes.saveAsTextFiles(f"{output}/counts")
    changes.foreachRDD(report)
    return ssc


host, port, checkpoint, output = sys.argv[1:]

ssc = StreamingContext.getOrCreate(checkpoint, lambda: set_up(host, int(port), output))
ssc.start()
ssc.awaitTermination()
