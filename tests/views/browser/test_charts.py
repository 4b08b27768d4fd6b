"""Charts and rates, in any number of tabs."""

import pandas as pd
import pytest

from dstream.testing import ManualClock, setClock
from tests.views.browser.support import await_status, await_text, charted

pytestmark = pytest.mark.slow


def count_rows(ssc, *sizes):
    ssc.tableStream([pd.DataFrame({"n": range(size)}) for size in sizes]).toMemory()


def test_lines_break_where_the_job_was_idle(tab, ssc, page):
    clock = setClock(ssc, ManualClock(1_700_000_000_000))
    count_rows(ssc, 5, 6, 7, 8, 9)
    for rest_ms in (1000, 600_000, 3000, 1000, 0):
        ssc.step()
        clock.time_ms += rest_ms
    tab.goto(page.url)
    assert charted(tab, "rows_in") == [5, 6, None, 7, None, 8, 9]


def test_an_ended_job_has_no_rate(tab, ssc, page):
    count_rows(ssc, 5000)
    ssc.step()
    tab.goto(page.url)
    await_text(tab, "#tiles", "a second")
    ssc.stop()
    await_status(tab, "stopped")
    assert "5,000" in tab.inner_text("#tiles") and "a second" not in tab.inner_text("#tiles")
    assert ssc.status()["rates"] == {"rows_in": 0, "rows_out": 0}


def test_every_tab_has_charts_follows_the_job_and_hears_its_end(tab, ssc, page):
    count_rows(ssc, 5, 6)
    ssc.step()
    tabs = [tab, *(tab.context.new_page() for _ in range(6))]
    for each in tabs:
        each.goto(page.url)
        assert charted(each, "rows_in") == [5]
    ssc.step()
    for each in tabs:
        await_text(each, "#tiles .ds-value", "11")
    ssc.stop()
    page.close()
    for each in tabs:
        await_text(each, "#ended", "The job has stopped")
