import http.client
import json
import threading

import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dstream import DaskContext, StreamingContext
from dstream.ui import watch
from dstream.ui.page.server import Page
from tests.errors import raises
from tests.views.support import HOSTILE, PASSWORD, details, eventually, fetch


def sell(ssc, folder, *lines):
    (folder / "in").mkdir()
    (folder / "in" / "1.csv").write_text("\n".join(["item,n", *lines, ""]))
    sales = ssc.fileStream(folder / "in", "csv", schema="item varchar, n int").named("sales")
    sales.groupBy("item").agg("sum(n) AS n").named("sold").toMemory()
    ssc.processAllAvailable()


def test_json_and_metrics_say_what_the_job_did(ssc, page, tmp_path):
    sell(ssc, tmp_path, "tea,1", "tea,2", "jam,3", *(f"bun,many {n}" for n in range(50)))
    [job] = eventually(lambda: (jobs := details(page))[0]["rejected_samples"] and jobs[0]["stages"] and jobs)
    assert (job["name"], job["status"], job["threads"], job["totals"]["rejected"]) == (
        "shop",
        "idle",
        2,
        {"malformed": 50},
    )
    assert [row["record"] for row in job["rejected_samples"]] == [f"bun,many {n}" for n in (49, 48, 47, 46)]
    assert job["stages"][0]["steps"][0].startswith("fileStream") and job["stages"][1]["inputs"] == [1]
    assert job["stage_ms"] and job["batches"][0]["rows_in"] == 53

    families = text_string_to_metric_families(fetch(page, "/metrics").text)
    found = {
        (s.name, *(v for k, v in s.labels.items() if k not in ("app", "context"))): s.value
        for f in families
        for s in f.samples
    }
    assert found["dstream_rows_in_total", "sales"] == 53 and found["dstream_rows_rejected_total", "malformed"] == 50
    assert found["dstream_status", "idle"] == 1 and found["dstream_status", "failed"] == 0
    assert found["dstream_state_bytes", "sold"] > 0
    assert found["dstream_batch_duration_seconds_count",] == found["dstream_last_batch",] + 1 == len(job["batches"])


@pytest.mark.slow
def test_workers_and_the_dashboard_of_a_cluster(client):
    with StreamingContext(DaskContext(client)) as ssc, ssc.serveUI(0) as page:
        ssc.queueStream([[1, 2]]).foreachRDD(lambda rdd: rdd.count())
        ssc.step()
        [job] = eventually(lambda: len((jobs := details(page))[0]["workers"]) == 2 and jobs)
        assert {worker["address"] for worker in job["workers"]} == set(client.nthreads())
        assert job["dashboard"] == client.dashboard_link


def test_health_fails_with_the_job_or_as_the_caller_chooses(ssc, page):
    ssc.queueStream([[1], [0]]).map(lambda n: 1 / n).pprint()
    ssc.step()
    assert [fetch(page, f"/health{query}").status for query in ("", "?ok=idle", "?ok=running", "?ok=fine")] == [
        200,
        200,
        503,
        400,
    ]
    with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
        ssc.step()
    answer = fetch(page, "/health")
    assert (answer.status, json.loads(answer.text)["status"]) == (503, "failed")


def test_storage_that_hangs_holds_up_neither_the_page_nor_the_job(ssc, page, tmp_path, monkeypatch):
    release, calls = threading.Event(), []
    monkeypatch.setattr(watch, "_tail", lambda *_: (calls.append(1), release.wait(), [])[-1])
    monkeypatch.setattr(watch, "_TIMEOUT_SECONDS", 0)
    sell(ssc, tmp_path, "bun,many", "jam,1")
    try:
        eventually(lambda: details(page) and calls)
        (tmp_path / "in" / "2.csv").write_text("item,n\ntea,1\n")
        ssc.processAllAvailable()
        assert details(page)[0]["totals"]["rows_in"] == {"sales": 3} and len(calls) == 1
    finally:
        release.set()


def test_only_its_own_host_names_and_only_reading(page):
    assert page.address[0] == "127.0.0.1"
    for path in ("/", "/api/jobs", "/events", "/metrics", "/health", "/charts", "/bokeh/bokeh.min.js"):
        assert fetch(page, path, Host="rebound.example").status == 403
        assert fetch(page, path, "POST").status == 405
    answer = fetch(page, "/", Host="localhost:9", Origin="http://other.example")
    assert answer.status == 200 and "script-src 'self';" in answer.headers["Content-Security-Policy"]
    assert "Access-Control-Allow-Origin" not in answer.headers
    assert {fetch(page, path).status for path in ("/static/../html.py", "/static/parts.html", "/bokeh/x.js")} == {404}


def test_the_last_event_has_the_failure_escaped_and_without_the_password(ssc, page, tmp_path):
    def save(frame, batch):
        raise OSError(HOSTILE + " at postgresql://me:correct-horse-9@db/shop")

    ssc.tableStream([pd.DataFrame({"n": [1]})]).foreachBatch(save)
    connection = http.client.HTTPConnection(*page.address, timeout=120)
    connection.request("GET", "/events")
    events = connection.getresponse()
    assert "starting" in events.readline().decode()
    with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
        ssc.step()
    others = [fetch(page, path).text for path in ("/api/jobs", "/health", "/metrics")]
    page.close()
    rest = events.read().decode()
    connection.close()
    assert "The job has failed" in rest and "raise OSError" in rest and "me:***@db" in rest
    assert "&lt;script&gt;" in rest and "<script>" not in rest
    saved = [file.read_bytes().decode("latin-1") for file in tmp_path.rglob("*") if file.is_file()]
    assert saved and not any(PASSWORD in text for text in [rest, *others, *saved])


def test_a_storage_key_is_masked_in_a_row_and_in_a_librarys_error(tmp_path):
    sc = DaskContext("local[1]", conf={"dstream.retries": 0})
    keyed = {"checkpoint": f"memory://{tmp_path.name}", "storageOptions": {"key": "AKIAPAGE77"}}
    with sc, StreamingContext(sc, **keyed) as ssc, ssc.serveUI(0) as page:
        ssc.queueStream([["AKIAPAGE77"], ["AKIAPAGE77"]]).toTable("n int").toMemory()
        ssc.queueStream([[], ["AKIAPAGE77"]]).map(float).pprint()
        with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
            ssc.processAllAvailable()
        [job] = eventually(lambda: (jobs := details(page))[0]["rejected_samples"] and jobs)
        assert "***" in job["failure"] and "***" in job["rejected_samples"][0]["record"]
        assert "AKIAPAGE77" not in json.dumps(job)


def test_contexts_share_a_port_and_replace_those_that_have_ended(ssc, page):
    with StreamingContext(DaskContext("local[1]", "second")) as second:
        assert second.serveUI(page.address[1]) is page
        assert [job["name"] for job in details(page)] == ["shop", "second"]
    with StreamingContext(DaskContext("local[1]", "third")) as third:
        third.serveUI(page.address[1])
        assert [job["name"] for job in details(page)] == ["shop", "third"]


def test_a_port_that_is_taken_is_refused_until_it_is_closed(page):
    with raises("CANNOT_SERVE_UI", "Give another port"):
        Page(page.address[1], list)
    page.close()
    with Page(page.address[1], list) as empty:
        assert json.loads(fetch(empty, "/health").text) == {"status": "starting", "jobs": []}
        empty.report(SyntaxError("before any context"))
        assert fetch(empty, "/health").status == 503


@pytest.mark.parametrize("address", ["", "localhost", "70000", "-1", "http://localhost:80", "::1:80"])
def test_a_wrong_address_is_refused(ssc, address):
    with raises("CANNOT_SERVE_UI", "PORT or HOST:PORT"):
        ssc.serveUI(address)
