"""However files grow and are cut into batches and tasks, each record gives one row or one rejection."""

import csv
import gzip
import io
import json
import random

import pyarrow as pa
import pytest

from dstream import Checkpoint
from dstream.formats.csv_records import Dialect
from tests.files.test_growing import parquet
from tests.oracle import slow_after

SEEDS = slow_after(2, range(4))


def random_text(rng):
    return "".join(rng.choices(["a", "é", ",", '"', "\n", "\r\n", " ", "{", "\\", "xyz" * 9], k=rng.randrange(1, 6)))


def line_of(format, number, text):
    if format == "json":
        return json.dumps({"n": number, "s": text}, ensure_ascii=False).encode() + b"\n"
    sink = io.StringIO()
    csv.writer(sink).writerow([number, text])
    return sink.getvalue().encode()


def random_file(rng, format, first):
    """Its bytes, its rows, and how many of its records are malformed."""
    data, rows, bad = (b"n,s\n" if format == "csv" else b"") + line_of(format, first, "first"), [(first, "first")], 0
    for number in range(first + 1, first + rng.randrange(30)):
        if rng.random() < 0.15:
            data += rng.choice([line_of(format, 1.5, random_text(rng)), b"\xff,a\n", b"1,2,3\n", b'7" disk\n'])
            bad += 1
        else:
            rows.append((number, random_text(rng)))
            data += line_of(format, *rows[-1])
    return data, rows, bad


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("format", ["csv", "json"])
def test_growing_files_cuts_and_restarts_change_nothing(bench, format, seed):
    def restart():
        settings = {"first_batch_size": rng.choice([100, 400, 10**6]), "task_size": rng.choice([20, 150, 10**6])}
        settings["partitions"] = rng.randint(1, 3)
        max_files = rng.choice([None, None, 1, 2])
        return bench.start(format, "n int, s varchar", maxFilesPerBatch=max_files, settings=settings)

    rng, unwritten, rows, bad = random.Random(seed), {}, [], 0
    for index, name in enumerate(["a", "d/b", "c.gz"]):
        data, own, malformed = random_file(rng, format, 100 * index)
        unwritten[name], rows, bad = gzip.compress(data) if ".gz" in name else data, rows + own, bad + malformed
        # Once a record has been read, any more is seen as growth, so no unended line is taken.
        begun = 1 if ".gz" in name else data.index(b"\n", data.index(b"first")) + 1
        bench.append(name, unwritten[name][:begun])
        unwritten[name] = unwritten[name][begun:]
    ssc = restart()
    ssc.processAllAvailable()
    while any(unwritten.values()):
        name, size = rng.choice([name for name, rest in unwritten.items() if rest]), rng.randrange(1, 600)
        bench.append(name, unwritten[name][:size])
        unwritten[name] = unwritten[name][size:]
        ssc = restart() if rng.random() < 0.3 else ssc
        ssc.step()
    ssc.processAllAvailable()
    assert sorted(bench.rows()) == rows
    assert len(bench.rejected()) == bad
    assert Checkpoint(bench.checkpoint).batches()["rows_in"].sum() == len(rows) + bad


@pytest.mark.parametrize("seed", SEEDS)
def test_parquet_row_groups_are_split_without_loss(bench, seed):
    rng, values = random.Random(seed), []
    for name in range(3):
        own = [rng.choice([None, rng.randrange(10**9)]) for _ in range(rng.randrange(200))]
        bench.write(str(name), parquet(pa.table({"n": pa.array(own, pa.int64())}), row_group_size=rng.randint(10, 50)))
        values += own
    batches = 0
    while bench.start("parquet", settings={"first_batch_size": 1500, "task_size": 400, "partitions": 1}).step():
        batches += 1
    assert bench.values() == values
    assert batches > 1


@pytest.mark.parametrize("seed", SEEDS)
def test_csv_records_are_the_same_from_any_of_their_boundaries(seed):
    rng, dialect = random.Random(seed), Dialect(",", 2)
    for _ in range(30):
        data = b"".join(rng.choices([b"a", b",", b'"', b"\n", b',"', b'"\n'], k=40)) + b"\n"
        bounds = dialect.bounds(data)[0].tolist()
        low, high = sorted(rng.sample(range(len(bounds)), 2))
        start, stop = bounds[low], bounds[high]
        assert (dialect.bounds(data[start:stop])[0] + start).tolist() == bounds[low : high + 1]
        stop = data.index(b"\n", rng.randrange(start, len(data))) + 1
        unclosed = dialect.bounds(data[start:stop])[1]
        assert (stop if unclosed is None else start + unclosed) in bounds
