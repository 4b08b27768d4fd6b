"""A `Sink` that rejects rows."""

import json

import pyarrow as pa
import pytest

from dstream import Checkpoint, Sink
from dstream.testing import checkSink
from tests.errors import raises
from tests.stores.places import run


class Picky(Sink):
    """Its destination is the driver's `stored`, which cannot hold the text "bad"."""

    name, upserts = "picky", True

    def __init__(self, stored, markers):
        self.stored, self.markers = stored, markers

    def validateRows(self, rows):
        assert rows.column_names == ["id", "text"]
        return ("it is bad" if text == "bad" else None for text in rows["text"].to_pylist())

    def publish(self, writer, batch, receipts):
        if batch > self.markers.get(writer, -1):
            self.markers[writer] = batch
            for row in pa.concat_tables(receipts).to_pylist():
                self.stored.pop(row["id"], None)
                if not row.get("_deleted") and row["text"] != "bad":
                    self.stored[row["id"]] = row


def check_picky(kind, **options):
    stored, markers = {}, {}
    checkSink(lambda rows: rows.toSink(kind(stored, markers)), lambda: [*stored.values()], badText="bad", **options)


@pytest.mark.slow
@pytest.mark.parametrize("upserts", [False, True])
def test_a_sink_that_rejects_rows_passes(master, upserts):
    check_picky(Picky, upserts=upserts, master=master)


def test_a_sink_that_drops_rows_in_silence_is_caught():
    with pytest.raises(AssertionError, match="has rejected 0 rows, and should have 1"):
        check_picky(type("Silent", (Picky,), {"validateRows": Sink.validateRows}))


def test_a_rejected_update_deletes_its_key(tmp_path):
    def job(rows):
        rows.groupBy("id").agg("last(text) AS text").toSink(Recording({}, {}))

    class Recording(Picky):
        def publish(self, writer, batch, receipts):
            published.extend(tuple(row.values()) for row in pa.concat_tables(receipts).to_pylist())

    published = []
    run(tmp_path, [{"id": [1], "text": ["a"]}, {"id": [1], "text": ["bad"]}], job)
    assert published == [(1, "a", False), (1, None, True)]
    [rejected] = Checkpoint(tmp_path / "ckpt").rejected().to_dict("records")
    assert (json.loads(rejected["record"]), rejected["detail"]) == ({"id": 1, "text": "bad"}, "it is bad")


def test_a_sink_must_answer_for_each_row(tmp_path):
    sink = type("Terse", (Picky,), {"validateRows": lambda self, rows: [None]})({}, {})
    with raises("INVALID_CONNECTOR", "1 answer for 2 rows"):
        run(tmp_path, [{"id": [1, 2], "text": ["a", "b"]}], lambda rows: rows.toSink(sink), partitions=1)
