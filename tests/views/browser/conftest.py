"""One real browser for all of these tests, and jobs for it to look at. Everything is on loopback."""

import contextlib
import re

import pytest

from tests.cli.support import launch, write
from tests.conftest import require_program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="package")
def browser():
    """Playwright runs an event loop on this thread, so it must be gone before other packages' tests."""
    from playwright.sync_api import sync_playwright

    program = require_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET, timeout=120_000)
        yield browser
        browser.close()


@pytest.fixture
def tab(browser):
    """A tab in a window of its own, whose time zone is far from UTC."""
    with browser.new_context(timezone_id="Asia/Kathmandu", viewport={"width": 1240, "height": 900}) as window:
        window.set_default_timeout(120_000)
        yield window.new_page()


@pytest.fixture
def run(tmp_path):
    """Starts a script with `dstream run --ui`, and returns its process and its page's URL."""
    with contextlib.ExitStack() as stack:

        def run(script, port=0):
            write(tmp_path / "job.py", script)
            process = stack.enter_context(launch(tmp_path, "run", "job.py", "--ui", port))
            stack.callback(process.kill)
            return process, re.search(r"http://127\.0\.0\.1:\d+/", process.stderr.readline())[0]

        yield run
