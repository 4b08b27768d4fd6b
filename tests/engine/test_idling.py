"""An idle job at a short interval looks for input less often, and is back at its pace as soon as some comes."""

import itertools

import pyarrow as pa
import pytest

from dstream import DaskContext, Source, StreamingContext
from dstream.testing import ManualClock, setClock
from tests.engine.support import START_MS


class Late(Source):
    """A row at each look, from two seconds on."""

    name, schema = "late", "n bigint"

    def __init__(self, clock):
        self.clock, self.looks = clock, []

    def latest(self):
        self.looks.append(self.clock.now_ms() - START_MS)
        return sum(ms >= 2000 for ms in self.looks)

    def read(self, start, end):
        return pa.table({"n": range(start, end)})


@pytest.mark.parametrize(("interval_ms", "gaps"), [(20, [20, 100, 20]), (30, [30, 90, 30]), (250, [250])])
def test_the_gaps_between_looks(interval_ms, gaps, tmp_path):
    source, times = Late(clock := ManualClock(START_MS)), []

    def note(frame, batch):
        times.append(clock.now_ms() - frame["ms"][0])
        if batch == 3:
            ssc.stop()

    with DaskContext("local[1]") as sc, StreamingContext(sc, interval_ms / 1000, checkpoint=tmp_path) as ssc:
        setClock(ssc, clock)
        ssc.sourceStream(source).select("epoch_ms(now()) AS ms").foreachBatch(note)
        ssc.start()
        assert ssc.awaitTerminationOrTimeout(200)
    between = [later - earlier for earlier, later in itertools.pairwise(sorted(set(source.looks))[1:])]
    assert [gap for gap, _ in itertools.groupby(between)] == gaps
    assert times == [0] * 4
