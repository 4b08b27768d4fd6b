import pytest

from tests.cli.support import finish, write
from tests.views.browser.support import await_text
from tests.views.support import HOSTILE, PASSWORD, eventually

pytestmark = pytest.mark.slow

JOB = f"""
    from dstream import DaskContext, StreamingContext

    HOSTILE = {HOSTILE!r}

    def check(frame, batch):
        if (frame[HOSTILE] == "poison").any():
            raise ValueError(HOSTILE, "postgresql://me:{PASSWORD}@db/shop")

    ssc = StreamingContext(DaskContext("local[2]", HOSTILE), "100ms", checkpoint="checkpoint")
    rows = ssc.fileStream("in", "csv", schema=f'"{{HOSTILE}}" varchar, n int').where(f"\\"{{HOSTILE}}\\" != ''")
    view = rows.groupBy(HOSTILE).agg("sum(n) AS n").toMemory()
    rows.foreachBatch(check)
    ssc.start()
"""


def deliver(folder, number, *lines):
    write(folder / "in" / f"{number}.csv", "\n".join([f"{HOSTILE},n", *lines, ""]))


@pytest.fixture
def served(run, tmp_path):
    (tmp_path / "in").mkdir()
    return run(JOB)


def assert_inert(tab):
    assert tab.evaluate("window.pwned") is None and tab.locator("body script, body img").count() == 0
    assert PASSWORD not in tab.content()


def test_the_page_follows_a_job_to_its_failure_and_obeys_nothing_in_it(tab, served, tmp_path):
    (process, url), requests, complaints = served, [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", lambda error: complaints.append(error))
    tab.on("console", lambda message: "Content Security Policy" in message.text and complaints.append(message.text))
    tab.goto(url)
    await_text(tab, "#heading .ds-badge", "idle")

    deliver(tmp_path, 1, "tea,1", f"{HOSTILE},redis://:{PASSWORD}@cache")
    await_text(tab, "#rejected td", HOSTILE)
    await_text(tab, "#heading b", HOSTILE)
    await_text(tab, "#graph text", "Stage 2")
    assert "<script>" in tab.locator("#graph").text_content()
    await_text(tab, "#times b", "1")
    await_text(tab, "#workers", "2 threads")
    charted = "Bokeh.documents.map(chart => chart.get_model_by_name('batches').data.rows_in[0]).join()"
    eventually(lambda: tab.evaluate(charted) == "2,2,2,2")

    deliver(tmp_path, 2, "poison,1")
    output, messages = finish(process, status=1)
    await_text(tab, "#ended", "The job has failed")
    assert tab.locator("#heading .ds-badge").inner_text() == "failed" and tab.title().startswith("failed")
    failure = tab.locator(".ds-failure").inner_text()
    assert HOSTILE in failure and 'raise ValueError(HOSTILE, "postgresql://me:***@db/shop")' in failure
    assert_inert(tab)
    assert not complaints and all(request.startswith((url, "data:")) for request in requests)
    assert "me:***@db" in messages and PASSWORD not in output + messages


def test_a_notebooks_outputs_are_inert_with_no_policy_to_help(tab, notebook, jupyter_home):
    deliver(jupyter_home, 1, f"{HOSTILE},1")
    notebook.run("job", JOB.replace("\n    ", "\n") + "display(rows, view)")
    notebook.shows("job", "after batch", "text/html")
    tab.set_content(notebook.text("job", "text/html"))
    for selector in (".ds-head b", ".ds-columns b", "th", "td"):
        assert HOSTILE in tab.locator(selector).all_text_contents()
    assert_inert(tab)

    deliver(jupyter_home, 2, "poison,1")
    tab.set_content(notebook.shows("job", "BatchFailed", "text/html"))
    assert HOSTILE in tab.locator(".ds-failure").first.inner_text()
    assert_inert(tab)
