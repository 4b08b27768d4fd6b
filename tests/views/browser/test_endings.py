"""What the page says when its program fails, goes silent, or is started again."""

import re
import signal
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from tests.cli.support import finish, write
from tests.conftest import free_port
from tests.views.browser.support import await_status, await_text, charted
from tests.views.support import PASSWORD

pytestmark = pytest.mark.slow

JOB = """
    import os, sys, time
    from dstream import StreamingContext

    ssc = StreamingContext(batchDuration="200ms")
    ssc.rateStream(100).toMemory()
    ssc.start()
    {serve}
    while not os.path.exists("go"):
        time.sleep(0.02)
    {then}
"""
RAISE = f'raise KeyError("no shop at redis://:{PASSWORD}@cache")'


def job(then="", serve=""):
    return JOB.format(then=then, serve=serve)


@pytest.mark.parametrize(("then", "shown", "status"), [(RAISE, "KeyError", 1), ("sys.exit(3)", "SystemExit: 3", 3)])
def test_a_script_that_fails_outside_a_step_has_failed(tab, run, tmp_path, then, shown, status):
    process, url = run(job(then))
    tab.goto(url)
    await_status(tab, "running")
    (tmp_path / "go").touch()
    finish(process, status)
    await_text(tab, "#ended", "no longer served")
    assert tab.inner_text("#heading .ds-badge") == "failed" and "The job has failed" in tab.inner_text("#ended")
    assert shown in tab.inner_text(".ds-failure") and 'job.py", line 11' in tab.inner_text(".ds-failure")
    assert PASSWORD not in tab.content()


@pytest.mark.parametrize("command", [(), ("-m", "dstream", "run")], ids=["python", "dstream"])
def test_so_has_one_that_serves_its_own_page(tab, tmp_path, command):
    write(tmp_path / "job.py", job(RAISE, serve="print(ssc.serveUI(0).url, flush=True)"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *command, "job.py"], cwd=tmp_path, **pipes) as process:
        try:
            tab.goto(process.stdout.readline())
            await_status(tab, "running")
        finally:
            (tmp_path / "go").touch()
            finish(process, 1)
    await_text(tab, "#ended", "no longer served")
    assert tab.inner_text("#heading .ds-badge") == "failed" and "KeyError" in tab.inner_text(".ds-failure")


def test_the_shortest_restart_replaces_all_of_the_run_before(tab, run, tmp_path):
    port = free_port()
    process, url = run(job(RAISE), port)
    tab.goto(url)
    await_text(tab, "#graph", "rateStream")
    charted(tab, "rows_in")
    (tmp_path / "go").touch()
    finish(process, 1)
    await_text(tab, "#ended", "no longer served")

    finish(run("def broken(:", port)[0], 1)
    await_text(tab, ".ds-failure", "SyntaxError")
    await_text(tab, "#ended", "The program has failed")
    assert not re.search("KeyError|rateStream|Rows in|Recent batches", tab.inner_text("main"))

    finish(run(job("ssc.stop(); sys.exit(0)"), port)[0])
    await_text(tab, "#ended", "The job has stopped")
    assert tab.locator(".ds-failure").count() == 0


def test_a_suspended_or_killed_process_is_not_shown_as_running(tab, run):
    process, url = run(job())
    tab.goto(url)
    await_status(tab, "running")
    process.send_signal(signal.SIGSTOP)
    await_text(tab, "#ended", "does not answer")
    assert tab.inner_text("#heading .ds-badge") == "was running" and tab.title().startswith("no answer")

    process.send_signal(signal.SIGCONT)
    await_status(tab, "running")
    assert tab.is_hidden("#ended") and tab.title().startswith("running")

    process.kill()
    await_status(tab, "was running")
    assert "does not answer" in tab.inner_text("#ended")


def test_a_closed_page_gives_its_last_state_in_the_past_tense_and_in_utc(tab, ssc, page):
    ssc.queueStream([[1]]).pprint()
    ssc.step()
    before = datetime.now(UTC).replace(microsecond=0)
    tab.goto(page.url)
    await_status(tab, "idle")
    page.close()
    await_text(tab, "#ended", "may go on")
    as_of = re.search(r"as of (.*) UTC", tab.inner_text("#ended"))
    assert as_of and before <= datetime.fromisoformat(f"{as_of[1]}Z") <= datetime.now(UTC)
    assert tab.inner_text("#heading .ds-badge") == "was idle"
