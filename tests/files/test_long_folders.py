"""Many files, and long ones: the ledger's two parts, rounds of tasks, and pieces that are read together."""

import json

from dstream.connectors.files import ledger
from dstream.connectors.files.line_reader import LineReader
from dstream.testing import driverOf


def test_a_growing_file_is_followed_while_its_entry_moves_into_the_store(bench, monkeypatch):
    monkeypatch.setattr(ledger, "_MOST_RECENT", 3)
    written = []
    for turn in range(14):
        if turn % 5 == 0:
            bench.start("text")
        for name in (f"{turn}.txt", f"{turn // 3}.txt"):
            written.append(f"line {len(written)}")
            bench.append(name, f"{written[-1]}\n")
        bench.ssc.processAllAvailable()
        assert sorted(bench.values()) == sorted(written)


def test_no_task_holds_much_of_a_large_batch(bench):
    bench.write("a.json", "".join(f"{json.dumps({'n': n})}\n" for n in range(1000, 6000)))
    sizes = bench.read(
        "json",
        "n bigint",
        settings={"task_size": 600},
        then=lambda rows: rows.mapArrow(lambda t: t[:1].set_column(0, "n", [[len(t)]]), "n bigint"),
    )
    assert sum(size for (size,) in sizes) == 5000 and max(sizes) <= (9 * 600 // 12,)
    assert len(driverOf(bench.ssc).writer.log.numbers("commits")) == 1


def test_pieces_of_json_are_read_together_but_never_with_an_oversize_record(bench, monkeypatch):
    for module in ("line_reader", "json_reader"):
        monkeypatch.setattr(f"dstream.connectors.files.{module}.MAX_RECORD_BYTES", 100)
    read, pieces = LineReader.read, []
    monkeypatch.setattr(LineReader, "read", lambda *given: pieces.append(given[2].size) or read(*given))
    lines = [json.dumps({"n": n, **({"pad": "x" * 100} if n == 25 else {})}) for n in range(10, 40)]
    bench.write("a.json", "".join(f"{line}\n" for line in lines))
    assert bench.read("json", "n int", settings={"task_size": 20, "partitions": 1}) == [
        (n,) for n in range(10, 40) if n != 25
    ]
    assert pieces[1:] == [100, 50, len(lines[15]) + 1, 100, 40]  # The first is the driver's look at first input.
