import numpy as np
import pyarrow as pa
import pytest

from benchmarks.nexmark import events, one_shot
from benchmarks.nexmark.on_dstream import build
from benchmarks.nexmark.queries import QUERIES
from dstream import Checkpoint, DaskContext, StreamingContext

BATCHES = 5


def check(name, master, folder, seed, partitions):
    streams = events.generate(np.random.default_rng(seed), BATCHES, 1500)
    with StreamingContext(DaskContext(master), "4s", checkpoint=folder, partitions=partitions) as ssc:
        view = build(ssc, name, {stream: ssc.tableStream(tables) for stream, tables in streams.items()}).toMemory()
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
    assert len(wanted) >= BATCHES
    assert Checkpoint(folder).rejected().empty


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_gives_the_one_shot_answer(name, tmp_path):
    check(name, "local[2]", tmp_path, seed=0, partitions=None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["q4", "q5", "q8", "q11"])
def test_so_it_does_in_partitions_on_a_cluster(name, client, tmp_path):
    check(name, client, tmp_path, seed=1, partitions=2)
