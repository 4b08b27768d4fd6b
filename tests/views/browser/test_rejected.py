"""The samples of rejected rows."""

import shutil

import pytest

from tests.views.browser.support import await_text, table

pytestmark = pytest.mark.slow

NOON = "2024-01-01 12:00:00"


@pytest.fixture
def deliver(ssc, tmp_path):
    """Runs one batch, of a file for each list of lines."""
    (folder := tmp_path / "in").mkdir()
    ssc.fileStream(folder, "csv", schema="t timestamp, n int").toMemory()

    def deliver(*files):
        for lines in files:
            (folder / f"{len(list(folder.iterdir())):03}.csv").write_text("\n".join(["t,n", f"{NOON},1", *lines, ""]))
        ssc.step()

    return deliver


def records(tab, reason="malformed"):
    return [row[-1] for row in table(tab, "#rejected") if row[1] == reason]


def test_the_newest_come_first_across_files_and_batches(tab, page, deliver):
    deliver([f"{NOON},a{n}" for n in range(500)], [f"{NOON},b{n}" for n in range(2)])
    tab.goto(page.url)
    await_text(tab, "#rejected code", NOON)
    assert records(tab) == [f"{NOON},{n}" for n in ("b1", "b0", "a499", "a498")]
    deliver([f"{NOON},c"])
    await_text(tab, "#rejected code", ",c")
    assert records(tab) == [f"{NOON},{n}" for n in ("c", "b1", "b0", "a499")]


def test_a_rare_reason_has_its_sample_among_many_files_of_others(tab, ssc, page):
    def check(frame):
        if (frame["n"] == 0).any():
            raise ValueError("unlucky")
        return frame

    given = [row for n in range(20) for row in ("no row", (n, None), (n + 100, None))]
    rows = ssc.queueStream([ssc.sparkContext.parallelize(given, 20)]).toTable("n int, t timestamp")
    rows.mapPandas(check, "n int, t timestamp", onError="reject").withWatermark("t", "1s").toMemory()
    assert ssc.step().rejected == {"malformed": 20, "error": 1, "no time": 39}
    tab.goto(page.url)
    await_text(tab, "#rejected td", "malformed")
    assert [len(records(tab, reason)) for reason in ("malformed", "error", "no time")] == [4, 1, 4]
    assert records(tab, "error") == ['{"n":0,"t":null}']


@pytest.mark.parametrize("harm", ["deleted", "damaged"])
def test_files_that_are_lost_are_passed_over(tab, page, deliver, tmp_path, harm):
    deliver([f"{NOON},first"])
    if harm == "deleted":
        shutil.rmtree(tmp_path / "checkpoint" / "rejected")
    else:
        [file] = (tmp_path / "checkpoint" / "rejected").iterdir()
        file.write_bytes(file.read_bytes()[:50])
    tab.goto(page.url)
    await_text(tab, "#rejected", "have been deleted, or cannot be read")
    deliver([f"{NOON},second"])
    await_text(tab, "#rejected code", "second")
    assert records(tab) == [f"{NOON},second"]


def test_a_record_keeps_its_whitespace_and_shows_its_control_characters(tab, page, deliver):
    deliver(["  soon,1   2\t3 \x1b[0m\x00  "])
    tab.goto(page.url)
    await_text(tab, "#rejected code", "soon")
    assert records(tab) == ["  soon,1   2\t3 \\x1b[0m\\x00  "]
