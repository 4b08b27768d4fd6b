"""Streaming queries whose results `record.py` takes from PySpark. Each public function is a case."""

import json
import threading
from pathlib import Path

from tests.spark.streams.harness import refusal, rows


def _events(kit, **options):
    return kit.spark.readStream.options(**options).schema("k string, t timestamp, n int").json(kit.folder())


def _at(*events):
    return [{"k": k, "t": f"2024-05-01T10:{minute:02}:00Z", "n": n} for k, minute, n in events]


FILES = (
    _at(("a", 1, 5), ("b", 2, 1), ("a", 12, 2)),
    _at(("a", 3, 1), ("c", 13, 7)),
    _at(("b", 31, 4), ("a", 14, 2)),
    _at(("a", 4, 9), ("b", 32, 4)),
    _at(("c", 58, 1)),
)


def _windows(kit, **options):
    timed = _events(kit, **options).withWatermark("t", "5 minutes")
    return timed.groupBy(kit.F.window("t", "10 minutes"), "k").agg(kit.F.sum("n").alias("n"))


def plain_append(kit):
    return kit.restarted(_events(kit).where("n > 4"), "append", *FILES)


def plain_update(kit):
    return kit.restarted(_events(kit).withWatermark("t", "1 minute").select("k"), "update", *FILES[:3])


def totals_update(kit):
    return kit.restarted(_events(kit).groupBy("k").max("n"), "update", *FILES)


def totals_complete(kit):
    return kit.restarted(_events(kit).groupBy("k").count().where("count < 3"), "complete", *FILES)


def one_total_update(kit):
    return kit.restarted(_events(kit).where("n > 6").groupBy().count(), "update", *FILES[:3])


def windows_append(kit):
    return kit.restarted(_windows(kit), "append", *FILES)


def windows_update(kit):
    return kit.restarted(_windows(kit), "update", *FILES)


def windows_complete(kit):
    return kit.restarted(_windows(kit), "complete", *FILES)


def duplicates_with_a_watermark(kit):
    return kit.restarted(_events(kit).withWatermark("t", "5 minutes").dropDuplicates(["k", "t"]), "append", *FILES)


def backlog_append(kit):
    for content in FILES:
        kit.drop(content)
    return kit.drained(_windows(kit, maxFilesPerTrigger=1))


def backlog_update(kit):
    for content in (FILES[0], FILES[2], FILES[3], FILES[1]):
        kit.drop(content)
    return kit.drained(_windows(kit, maxFilesPerTrigger=1), "update")


def once_takes_everything(kit):
    frame = _windows(kit, maxFilesPerTrigger=1)
    for contents in (FILES[:3], (), FILES[3:]):
        for content in contents:
            kit.drop(content)
        kit.writer(frame, "append").foreachBatch(kit.keep).trigger(once=True).start().awaitTermination()
    return kit.batches


def latest_first_and_equal_files(kit):
    for content in (["x"], ["x"], ["y"], "z"):
        kit.drop(content)
    reader = kit.spark.readStream.option("latestFirst", True).option("maxFilesPerTrigger", 1)
    return kit.drained(reader.text(kit.folder()))


def text_lines(kit):
    kit.drop(b"a\r\n\nb\rc\n\xffd\ne")
    return kit.drained(kit.spark.readStream.text(kit.folder()))


def partition_folders(kit):
    kit.drop([{"n": 1}], "in/k=a")
    kit.drop([{"n": 2}], "in/k=b")
    return kit.drained(kit.spark.readStream.schema("n int, k string").json(kit.folder()))


JSON = [
    '{"i": 1, "s": "x", "d": 1.5, "b": true}',
    '{"i": "2", "s": 3, "d": "4", "b": "true"}',
    '{"i": 2.5, "s": {"a": [1, 2]}, "d": 2, "b": 1}',
    '{"I": 4, "s": null, "d": "NaN"}',
    '{"i": 3000000000, "s": 1.50, "b": false}',
    "{'i': 6, 's': 'single'}",
    '[{"i": 7}, {"i": 8}]',
    '{"i": 9, "s": ',
    "",
    "not json",
    "{}",
    "12",
]


def _json(kit, schema="i int, s string, d double, b boolean", **options):
    kit.drop(JSON)
    return kit.drained(kit.spark.readStream.options(**options).json(kit.folder(), schema))


def json_permissive(kit):
    return _json(kit)


def json_corrupt_record(kit):
    return _json(kit, "i int, s string, _corrupt_record string")


def json_drop_malformed(kit):
    return _json(kit, mode="DROPMALFORMED")


def json_fail_fast(kit):
    return refusal(lambda: _json(kit, mode="FAILFAST"))


def json_nested_and_times(kit):
    kit.drop(
        [
            {"a": [1, 2], "m": {"x": 1}, "o": {"p": "q"}, "t": "2024-05-01T10:00:00+02:00", "day": "2024-05-01"},
            {"a": [], "o": {}, "t": 1714557600, "price": 1.255},
            {"t": "2024-05-01 10:00:00.25", "price": "7"},
            {"t": "soon", "day": "2024-05-02"},
        ]
    )
    schema = "a array<int>, m map<string,int>, o struct<p:string>, t timestamp, day date, price decimal(5,2)"
    return kit.drained(kit.spark.readStream.schema(schema).json(kit.folder()))


def json_of_one_shape(kit):
    schema = "i int, s string, d double, b boolean, t timestamp"
    kit.drop([{"i": 1, "s": 'a"\\é\n', "d": 2, "b": True, "t": "2024-05-01 10:00:00"}, {"s": "", "t": "x", "I": 2}])
    for line in ('{"i": 1.0}', '{"b": 1}', '{"d": "1"}', '{"i": 1,}', '{"s": 1e3}', '{"i": 3} x'):
        kit.drop([line])
    return kit.drained(kit.spark.readStream.option("maxFilesPerTrigger", 1).json(kit.folder(), schema))


def json_values_as_text(kit):
    kit.drop(['{"o": {"p": [1,  2], "q": 1.10}, "m": {"a": {"b": 1}, "c": 2.0}, "z": {"p": 1}}'])
    return kit.drained(kit.spark.readStream.json(kit.folder(), "o struct<p:string,q:string>, m map<string,string>"))


def json_documents(kit):
    kit.drop('[\n {"i": 1},\n {"i": 2}\n]')
    kit.drop('{\n "i": 3\n}\n')
    return kit.drained(kit.spark.readStream.schema("i int").option("multiLine", True).json(kit.folder()))


CSV = ["1,x,1.5,true", '2,"a,""b",2e1,FALSE', '3,"q\\"r",,', "4, y ,z,true", "5", "6,a,1,true,extra", "", ' 7,"",1,1']


def _csv(kit, lines=CSV, schema="i int, s string, d double, b boolean", **options):
    kit.drop(lines)
    return kit.drained(kit.spark.readStream.options(**options).csv(kit.folder(), schema))


def csv_permissive(kit):
    return _csv(kit)


def csv_drop_malformed(kit):
    return _csv(kit, mode="DROPMALFORMED")


def csv_options(kit):
    lines = ["# note", "B;A;t;day", "1; NA ;01/05/2024 10:00;01.05.2024", "NA;'x;y';;", "2;z;2024-05-01;"]
    options = {"sep": ";", "quote": "'", "comment": "#", "nullValue": "NA", "header": True, "dateFormat": "dd.MM.yyyy"}
    trimming = {"ignoreLeadingWhiteSpace": True, "ignoreTrailingWhiteSpace": True}
    schema = "a int, b string, t timestamp, day date"
    return _csv(kit, lines, schema, timestampFormat="dd/MM/yyyy HH:mm", **options, **trimming)


def csv_records_of_several_lines(kit):
    lines = ["n,s", '1,"a', 'b"', '2,"say ""hi"", twice"']
    return _csv(kit, lines, "n int, s string", multiLine=True, escape='"', header=True)


def csv_headers_of_each_file(kit):
    kit.drop(["n,t", "1,2024-05-01 10:00:00"])
    return _csv(kit, ["n,t", "2,2024-05-01T10:00:00Z", "3,2024-05-01"], "n int, t timestamp", header="true")


def console(kit):
    counts = _events(kit).groupBy("k").count().orderBy("k")
    kit.printed()
    kit.feed(counts.writeStream.outputMode("complete").format("console").option("numRows", 2).start(), *FILES[:2])
    wide = _events(kit).selectExpr("repeat(k, 25) AS k", "t").where("k > 'c'")
    wide.writeStream.format("console").option("truncate", False).trigger(once=True).start().awaitTermination()
    return kit.printed().splitlines()


def memory_in_each_mode(kit):
    events, tables = _events(kit), {}
    frames = {"append": events.select("k"), "update": events.groupBy("k").count()}
    frames["complete"] = frames["update"]
    queries = [f.writeStream.outputMode(m).format("memory").queryName(f"in_{m}").start() for m, f in frames.items()]
    tables["at first"] = rows(kit.spark.table("in_append"))
    tables["active"] = sorted(query.name for query in kit.spark.streams.active)
    early = kit.spark.sql("SELECT count(*) FROM in_append")
    for content in FILES[:2]:
        kit.drop(content)
        for query in queries:
            query.processAllAvailable()
    for query in queries:
        query.stop()
        tables[query.name] = sorted(rows(kit.spark.table(query.name)), key=json.dumps)
    return {**tables, "early": rows(early)}


def _to_files(kit, format, frame, partitions=(), **options):
    kit.drop([*FILES[0], {"k": 'x,"y', "n": None}, {"k": "", "n": 3}, {"k": " z ", "n": 4}])
    writer = kit.writer(frame, "append").format(format).options(**options).trigger(availableNow=True)
    (writer.partitionBy(*partitions) if partitions else writer).start(kit.path("out")).awaitTermination()
    return kit.written()


def to_json_files(kit):
    return _to_files(kit, "json", _events(kit).selectExpr("*", "n / 2 AS half", "array(n) AS a"), ["n"])


def to_csv_files(kit):
    return _to_files(kit, "csv", _events(kit).selectExpr("*", "n / 1 AS d", "n > 2 AS b"))


def to_csv_files_with_options(kit):
    return _to_files(kit, "csv", _events(kit), header=True, sep="|", nullValue="-", timestampFormat="HH:mm")


def to_text_files(kit):
    return _to_files(kit, "text", _events(kit).where("n > 0").select("k"))


def parquet_to_another_query(kit):
    writer = _events(kit).writeStream.partitionBy("k").option("checkpointLocation", kit.path("first"))
    kit.feed(writer.start(kit.path("out")), *FILES[:2])
    return kit.drained(kit.spark.readStream.schema("t timestamp, n int, other int, k string").parquet(kit.path("out")))


def foreach_function_and_writer(kit):
    log = Path(kit.path("log"))

    def note(*parts):
        with log.open("a") as file:
            print(*parts, file=file)

    class Writer:
        def open(self, partition, epoch):
            note("open", partition, epoch)
            return epoch != 1

        def process(self, row):
            note(row.k, row.n)

        def close(self, error):
            note("close", error)

    kit.feed(_events(kit).writeStream.foreach(Writer()).start(), *FILES[:2])
    query = _events(kit).where("n = 7").writeStream.foreach(lambda row: note(row)).trigger(once=True).start()
    query.awaitTermination()
    return log.read_text().splitlines()


def rate_micro_batch(kit):
    options = {"rowsPerBatch": 2, "startTimestamp": 5000, "advanceMillisPerBatch": 250}
    frame = kit.spark.readStream.format("rate-micro-batch").options(**options).load()
    for _ in range(2):
        kit.writer(frame, "append").foreachBatch(kit.keep).trigger(once=True).start().awaitTermination()
    return kit.batches


def a_source_in_python(kit):
    base = kit.datasource

    class Reader(base.DataSourceStreamReader):
        def __init__(self, end):
            self.end = end

        def initialOffset(self):
            return {"n": 1}

        def latestOffset(self):
            return {"n": self.end}

        def partitions(self, start, end):
            return [base.InputPartition(n) for n in range(start["n"], end["n"])]

        def read(self, partition):
            yield partition.value, "x" * partition.value

    class Counting(base.DataSource):
        def schema(self):
            return "n int, s string"

        def streamReader(self, schema):
            return Reader(int(self.options["END"]))

    kit.spark.dataSource.register(Counting)
    for end in (3, 4):
        kit.drained(kit.spark.readStream.format("Counting").option("end", end).load())
    return kit.batches


def equal_files_with_numbers_for_names(kit):
    query = kit.spark.readStream.text(kit.folder()).writeStream.foreachBatch(kit.keep).start()
    for name, text in {"001": "a\n", "002": "a\n", "003": "a\nb\n", "log.1": "c\n", "log.2": "c\n"}.items():
        Path(kit.path("draft")).write_text(text)
        Path(kit.path("draft")).rename(kit.path(f"in/{name}"))
        query.processAllAvailable()
    return kit.feed(query)


def schemas_of_sources(kit):
    socket = kit.spark.readStream.format("socket").options(host="127.0.0.1", port=9, includeTimestamp=True)
    frames = socket.load(), kit.spark.readStream.format("rate").load(), kit.spark.readStream.text(kit.folder())
    return [frame.schema.json() for frame in frames]


def a_query_and_its_progress(kit):
    writer = kit.writer(_windows(kit), "update").format("noop").queryName("totals")
    query = writer.start()
    seen = {"before": [query.isActive, query.lastProgress, query.awaitTermination(1), query.name]}
    seen["found"] = kit.spark.streams.get(query.id).runId == query.runId
    seen["again"] = refusal(writer.start)
    kit.feed(query, *FILES[:2])
    seen["after"] = [query.isActive, query.awaitTermination(1), query.exception(), query.status]
    seen["batches"] = [
        [p["batchId"], p["numInputRows"], p.name, p["sources"][0]["numInputRows"], p.sink.numOutputRows]
        for p in query.recentProgress
        if "addBatch" in p["durationMs"]
    ]
    last = next(p for p in reversed(query.recentProgress) if "addBatch" in p["durationMs"])
    seen["watermark"] = last["eventTime"]["watermark"]
    seen["types"] = {name: type(last[name]).__name__ for name in ("id", "runId", "timestamp", "batchDuration")}
    seen["json"] = {"batchId", "durationMs", "sources", "sink", "stateOperators"} <= set(json.loads(last.json))
    later = writer.start()
    seen["restart"] = [later.id == query.id, later.runId == query.runId]
    later.stop()
    return seen


def a_failing_query(kit):
    def fail(frame, number):
        raise KeyError("no such thing")

    kit.drop(FILES[0])
    kit.spark.streams.resetTerminated()
    query = _events(kit).writeStream.foreachBatch(fail).start()
    waits = query.awaitTermination, query.processAllAvailable, kit.spark.streams.awaitAnyTermination
    seen = [*map(refusal, waits), query.isActive, "no such thing" in str(query.exception())]
    kit.spark.streams.resetTerminated()
    return [*seen, kit.spark.streams.awaitAnyTermination(1)]


def listeners(kit):
    heard, ended = [], threading.Event()

    class Listener(kit.streaming.StreamingQueryListener):
        def onQueryStarted(self, event):
            heard.append(["started", event.name, type(event.id).__name__])

        def onQueryProgress(self, event):
            heard.append([event.progress.batchId, event.progress.numInputRows, type(event.progress.id).__name__])

        def onQueryTerminated(self, event):
            heard.append(["terminated", event.exception])
            ended.set()

    kit.drop(FILES[0])
    kit.spark.streams.addListener(listener := Listener())
    _events(kit).writeStream.format("noop").queryName("heard").trigger(availableNow=True).start()
    ended.wait(60)
    kit.spark.streams.removeListener(listener)
    return heard


def refusals(kit):
    events, read = _events(kit), lambda: kit.spark.readStream
    totals = events.groupBy("k").count()
    sessions = events.groupBy(kit.F.session_window("t", "10 seconds"), "k").count()
    actions = {
        "no schema": lambda: read().json(kit.folder()),
        "no folder": lambda: read().text(kit.path("missing")),
        "complete without totals": lambda: events.writeStream.outputMode("complete").format("noop").start(),
        "append of totals": lambda: totals.writeStream.format("noop").start(),
        "sessions in update mode": lambda: sessions.writeStream.outputMode("update").format("noop").start(),
        "unknown mode": lambda: events.writeStream.outputMode("upsert"),
        "files without checkpoint": lambda: events.writeStream.start(kit.path("out")),
        "files in update mode": lambda: kit.writer(totals, "update").start(kit.path("out")),
        "memory without name": lambda: events.writeStream.format("memory").start(),
        "two triggers": lambda: events.writeStream.trigger(once=True, availableNow=True),
        "bad interval": lambda: events.writeStream.trigger(processingTime="often"),
        "socket without host": lambda: read().format("socket").load(),
    }
    return {name: refusal(action) for name, action in actions.items()}
