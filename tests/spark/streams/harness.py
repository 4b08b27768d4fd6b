"""What the cases are given, on PySpark and on dstream alike. It imports neither."""

import datetime
import decimal
import importlib
import json
import os
import time
from pathlib import Path


class Kit:
    """A session, its `functions` as `F`, a folder, and `printed()` for what has been printed since the last call."""

    def __init__(self, spark, functions, streaming, root, printed):
        self.spark, self.F, self.streaming, self.root, self.printed = spark, functions, streaming, Path(root), printed
        self.datasource = importlib.import_module(functions.__name__.replace("functions", "datasource"))
        self.dropped, self.batches = 0, []

    def path(self, name):
        return str(self.root / name)

    def folder(self, name="in"):
        (self.root / name).mkdir(parents=True, exist_ok=True)
        return self.path(name)

    def drop(self, content, folder="in"):
        """Each file is newer than the last, and has an earlier name."""
        self.dropped += 1
        if isinstance(content, list):
            content = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in content)
        draft = self.root / "draft"
        draft.write_bytes(content if isinstance(content, bytes) else content.encode())
        os.utime(draft, (int(time.time()) - 1000 + self.dropped,) * 2)
        draft.rename(Path(self.folder(folder), f"f{999 - self.dropped}.data"))

    def keep(self, frame, number):
        self.batches.append([number, sorted(rows(frame), key=json.dumps)])

    def feed(self, query, *contents):
        for content in contents:
            self.drop(content)
            query.processAllAvailable()
        query.stop()
        return self.batches

    def writer(self, frame, mode):
        return frame.writeStream.outputMode(mode).option("checkpointLocation", self.path("state"))

    def restarted(self, frame, mode, *contents):
        """Each batch's id and rows, with a restart before the last two files."""
        for part in (contents[:-2], contents[-2:]):
            self.feed(self.writer(frame, mode).foreachBatch(self.keep).start(), *part)
        return self.batches

    def drained(self, frame, mode="append"):
        self.writer(frame, mode).foreachBatch(self.keep).trigger(availableNow=True).start().awaitTermination()
        return self.batches

    def written(self, name="out"):
        """The lines of each folder's files."""
        found = {}
        for file in (self.root / name).rglob("part-*"):
            folder = str(file.parent.relative_to(self.root / name))
            found[folder] = sorted({*found.get(folder, []), *file.read_text().splitlines()})
        return dict(sorted(found.items()))


def rows(frame):
    return [plain(row) for row in frame.collect()]


def plain(value):
    if hasattr(value, "asDict"):
        value = value.asDict()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, datetime.date | decimal.Decimal | bytes | bytearray | float):
        return repr(bytes(value) if isinstance(value, bytearray) else value)
    return value


def refusal(action):
    """The class of the error that `action` raises."""
    try:
        action()
    except Exception as error:
        return type(error).__name__
    return None
