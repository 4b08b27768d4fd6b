import numpy as np
import pyarrow as pa
import pytest

from benchmarks.nexmark import events, one_shot, part
from benchmarks.nexmark.on_dstream import build, write
from benchmarks.nexmark.queries import QUERIES, UPDATING
from dstream import Checkpoint, DaskContext, StreamingContext

BATCHES = 5


def check(name, master, folder, seed, partitions, files=False):
    streams = events.generate(np.random.default_rng(seed), BATCHES, 1500)
    with StreamingContext(DaskContext(master), "4s", checkpoint=folder / "job", partitions=partitions) as ssc:
        rows = build(ssc, name, {stream: ssc.tableStream(tables) for stream, tables in streams.items()})
        assert repr(rows).startswith("<updating") == (name in UPDATING)
        view = rows.toMemory()
        if files:
            write(rows, name, folder / "out")
        for _ in range(BATCHES):
            ssc.step()
        assert len(view.toArrow()), "nothing came out until the end"
        ssc.processAllAvailable(finish=True)
        result = view.toArrow()
    with one_shot.connect() as database:
        for stream, tables in streams.items():
            database.register(stream, pa.concat_tables(tables))
        wanted = sorted(one_shot.answer(database, name).fetchall())
        assert sorted(one_shot.comparable(name, database.from_arrow(result)).fetchall()) == wanted
        if files:
            part.check(database, name, folder / "out")
    assert len(wanted) >= (2 if name == "q15" else BATCHES)  # It has a row for each day.
    assert Checkpoint(folder / "job").rejected().empty


@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.slow
def test_a_query_gives_the_one_shot_answer(name, tmp_path):
    check(name, "local[2]", tmp_path, seed=0, partitions=None)


def test_the_suite_is_whole():
    assert list(QUERIES) == [f"q{number}" for number in range(23)]


def test_q10_writes_a_folder_for_each_minute(tmp_path):
    check("q10", "local[2]", tmp_path, seed=2, partitions=None, files=True)
    folders = sorted(path.relative_to(tmp_path / "out").as_posix() for path in tmp_path.glob("out/day=*/*"))
    assert folders == ["day=2023-11-14/minute=23h59", "day=2023-11-15/minute=00h00"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["q4", "q5", "q6", "q8", "q11", "q14", "q16", "q19"])
def test_so_it_does_in_partitions_on_a_cluster(name, client, tmp_path):
    check(name, client, tmp_path, seed=1, partitions=2, files=True)
