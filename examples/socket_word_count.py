"""Count the words in each second of text from a TCP server.

Start a server with `nc -lk 127.0.0.1 9999`, run `python socket_word_count.py 127.0.0.1 9999`, and type to the server.
"""

import sys

from dstream import StreamingContext

host, port = sys.argv[1:]

ssc = StreamingContext(batchDuration="1s")
ssc.socketTextStream(host, int(port)).flatMap(str.split).countByValue().pprint()
ssc.start()
ssc.awaitTermination()
