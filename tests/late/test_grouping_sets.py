import pyarrow as pa
import pytest

from tests import oracle


@pytest.mark.parametrize("window", ["tumble(s, t, '1s')", "hop(s, t, '1s', '500ms')"])
def test_a_late_row_is_rejected_once_and_whole(tmp_path, window):
    times = pa.array([0, 10**7, 0], pa.timestamp("us"))
    rows = pa.table({"id": [1, 2, 3], "k": ["a", "b", "c"], "j": [1, 1, 2], "t": times})
    query = f"SELECT window_start, k, j, count(*) AS n FROM {window} GROUP BY window_start, CUBE (k, j)"
    with oracle.context(tmp_path) as ssc:
        view = ssc.sql(query, s=ssc.tableStream([rows[:2], rows[2:]]).withWatermark("t", 0)).toMemory()
        ssc.processAllAvailable(finish=True)
    result = oracle.Result([view.toArrow()], {"s": rows}, oracle.Checkpoint(tmp_path))
    assert [row["record"] for row in result.rejected] == [{"id": 3, "k": "c", "j": 2, "t": "1970-01-01 00:00:00"}]
    result.check(query)
