"""What the cases are given, on PySpark and on dstream alike. It imports neither."""

import contextlib
import datetime
import decimal
import io
import json
import os
import time
from pathlib import Path

from tests.spark.frames import cases_batch, cases_files, cases_streams

CASES = {**cases_batch.CASES, **cases_files.CASES, **cases_streams.CASES}


class Kit:
    """A session, the package `sql` with its `functions`, and a folder."""

    def __init__(self, spark, sql, root):
        self.root, self._dropped = Path(root), 0
        self.names = {"spark": spark, "F": sql.functions, "Row": sql.Row, "Window": sql.Window, "kit": self}
        self.names |= {"sql": spark.sql, "col": sql.functions.col, "datetime": datetime, "Decimal": decimal.Decimal}

    def outcome(self, name):
        """What a case gives, as JSON holds it. Rows are sorted unless its name ends in "in order"."""
        try:
            result = eval(CASES[name], self.names)
            if hasattr(result, "printSchema"):
                rows = list(map(plain, result.collect()))
                result = [result.schema.toDDL(), rows if name.endswith("in order") else sorted(rows, key=json.dumps)]
            return plain(result)
        except Exception as error:
            if not name.startswith("refuses"):
                raise
            return "refused" if "AnalysisException" in str(type(error).__mro__) else "failed"

    def define(self, *modules):
        for module in modules:
            exec(module.SETUP, self.names)

    def path(self, name="out"):
        return str(self.root / name)

    def file(self, text, name="in/a"):
        """Write a file, newer than the last, and give the folder that its name starts with."""
        self._dropped += 1
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (draft := self.root / "draft").write_text(text)
        os.utime(draft, (int(time.time()) - 1000 + self._dropped,) * 2)
        draft.rename(self.root / name)
        return self.path(name.partition("/")[0])

    def written(self, name="out"):
        """The lines of the files in each folder."""
        found = {}
        for file in (self.root / name).rglob("part-*"):
            found.setdefault(str(file.parent.relative_to(self.root / name)), []).extend(file.read_text().splitlines())
        return {folder: sorted(found[folder]) for folder in sorted(found)}

    def printed(self, action):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            action()
        return text.getvalue()

    def events(self, folder="a"):
        """A stream of a key `k`, a number `v`, and a time `t` that files give in seconds."""
        (self.root / folder).mkdir(exist_ok=True)
        rows = self.names["spark"].readStream.schema("k string, s long, v int").json(self.path(folder))
        return rows.select("k", (rows.s + 1_700_000_040).cast("timestamp").alias("t"), "v")

    def run(self, frame, mode, *files):
        """The schema, and each batch's id and rows. A file is like "b: x10 y25", and the last comes after a restart."""
        batches = []

        def keep(batch, number):
            rows = list(map(plain, batch.collect()))
            batches.append([number, rows if "in order" in mode else sorted(rows, key=json.dumps)])

        writer = frame.writeStream.outputMode(mode.split()[0]).option("checkpointLocation", self.path("state"))
        for part in filter(None, (files[:-1], files[-1:])):
            query = writer.foreachBatch(keep).start()
            try:
                for text in part:
                    folder, _, words = text.rpartition(":")
                    rows = ({"k": w[0], "s": int(w[1:]) if w[1:] else None, "v": len(w)} for w in words.split())
                    self.file("\n".join(map(json.dumps, rows)), f"{folder or 'a'}/{self._dropped}.json")
                    query.processAllAvailable()
            finally:
                query.stop()
        return [frame.schema.simpleString(), batches]


def plain(value):
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes | bytearray):
        return value.hex()
    return value if isinstance(value, int | str | None) else str(value)
